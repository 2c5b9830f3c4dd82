"""Check that a chat template rendered every field of a conversation."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from burnish.data.chat import Chat
from burnish.data.errors import DataError
from burnish.data.formats import Message
from burnish.data.messages import REASONING_FIELDS, get_reasoning, has_image_part
from burnish.data.template_profile import PROBE_TOOL_NAME, ReasoningTags, TemplateProfile
from burnish.data.tool_calls import call

_CONTENT, _REASONING, _TOOL_CALLS, _NAME, _TOOLS = "content", "reasoning_content", "tool_calls", "name", "tools"
_INLINE_REASONING = "inline reasoning"
_WORD = re.compile(r"\w+")
_UNICODE_ESCAPE = re.compile(r"(?:\\u[0-9a-f]{4})+")
_ESCAPE = re.compile(r"\\+(?:[nrtbf]|x[0-9a-f]{2})")
_PROBE_VALUE = re.compile(r"zq\d+x")
_ADVICE = {
    _TOOL_CALLS: "Use a template that supports such calls (`chat_template_path`), or write them in `content`",
    _TOOLS: "Use a template that supports tools (`chat_template_path`), or describe them in the system message",
    _REASONING: "Use a template that supports reasoning (`chat_template_path`), or move it into `content`",
    _NAME: "The names tell speakers apart, so write them in `content`",
}


class MissingField(NamedTuple):
    name: str
    message_index: int = -1
    role: str = ""

    @property
    def is_reasoning(self) -> bool:
        return self.name in (_REASONING, _INLINE_REASONING)

    def to_error(self) -> DataError:
        name = "the reasoning in `content`" if self.name == _INLINE_REASONING else f"`{self.name}`"
        location = f" of message {self.message_index} ({self.role})" if self.role else ""
        advice = _ADVICE.get(self.name, "Change the message, or use another template (`chat_template_path`)")
        return DataError(f"the chat template does not render {name}{location}. {advice}")


# The role; the reasoning tags in the content, and for the text between them whether there is any; whether there is a
# reasoning field; and the number of tool calls.
_MessageShape = tuple[str, tuple[str | bool, ...], bool, int]


def find_missing_field(
    chat: Chat,
    messages: list[Message],
    text: str,
    *,
    start: int = 0,
    answer_start: int | None = None,
    is_sampled: bool = False,
) -> MissingField | None:
    """Find a field of `messages[start:]`, or a tool, that `text` lacks.

    Args:
        chat: The template that rendered `text`.
        messages: The adapted messages.
        text: Their text.
        start: The first message to check.
        answer_start: The first message that is scored. Earlier assistant messages are history, whose reasoning a
            template may drop as it does at inference. With None, all are history, and `text` is a generation prompt.
        is_sampled: Whether this is a running episode. Only its structure is checked, and the text of its assistant
            messages may be dropped.
    """
    profile, tools = chat.profile, chat.renderer.options["tools"]
    history_end = len(messages) if answer_start is None else answer_start

    def is_required(name: str, index: int) -> bool:
        if name == _TOOLS:
            return (answer_start is None or not start) and not _are_tools_described(tools, messages)
        message = messages[index]
        if index >= history_end or message["role"] != "assistant" or name == _TOOL_CALLS:
            return index >= start
        if name != _CONTENT or is_sampled:
            return False
        # gpt-oss takes the content beside a call for reasoning.
        return index >= start and not (_TOOL_CALLS in message and profile.renders_content_beside_calls)

    # A short value may occur in `text` by chance, so the structure is checked on a probe with unique values.
    tags = profile.reasoning_tags
    shapes = tuple([_get_shape(message, tags) for message in messages])
    for name, index in _find_dropped_fields(profile, shapes, answer_start is None):
        if is_required(name, index):
            return MissingField(name, index, messages[index]["role"] if index >= 0 else "")

    if is_sampled:
        return None

    # A template may also drop text because of what it says.
    position, text_words = 0, Counter[str]()
    for index in range(start, len(messages)):
        message = messages[index]
        is_usual = len(message) == 2 and isinstance(message["content"], str)
        if is_usual and (match := text.find(message["content"].strip(), position)) >= 0:
            position = match
            continue
        has_speakers = _NAME in message and message["role"] != "tool" and _has_other_speaker(messages, message)
        for name, value in _iterate_values(message, shapes[index], has_speakers):
            if is_required(name, index):
                if (match := text.find(value, position)) >= 0:
                    position = match
                    continue
                # Templates may escape a value, sort its keys, change its spacing, and remove directives that they name.
                text_words = text_words or _count_words(text)
                counts = [(word, count) for word, count in _count_words(value).items() if text_words[word] < count]
                if any(text.count(word) < count and word not in chat.renderer.source for word, count in counts):
                    return MissingField(name, index, message["role"])
    return None


def require_fields(chat: Chat, messages: list[Message], text: str, **options: Any) -> None:
    """As `find_missing_field`, but raises `DataError` for the field."""
    if missing := find_missing_field(chat, messages, text, **options):
        raise missing.to_error()


def _has_other_speaker(messages: list[Message], message: Message) -> bool:
    names = (other.get(_NAME, message[_NAME]) for other in messages if other["role"] == message["role"])
    return any(name != message[_NAME] for name in names)


def _are_tools_described(tools: list[Any], messages: list[Message]) -> bool:
    text = "".join(
        str(message["content"]) for message in messages if message["role"] in ("system", "developer", "user")
    )
    functions = (tool.get("function", tool) if isinstance(tool, dict) else {"name": tool.__name__} for tool in tools)
    return all(str(function.get("name")) in text for function in functions)


def _get_shape(message: Message, tags: ReasoningTags | None) -> _MessageShape:
    role, content = message["role"], message["content"]
    content_shape: tuple[str | bool, ...] = (bool(content),)
    if tags and role == "assistant" and isinstance(content, str) and tags.closing in content:
        parts = re.split(f"({re.escape(tags.opening.strip())}|{re.escape(tags.closing)})", content)
        content_shape = tuple(part if index % 2 else bool(part.strip()) for index, part in enumerate(parts))
    return role, content_shape, bool(message.get(_REASONING)), len(message.get(_TOOL_CALLS, ()))


@lru_cache(128)
def _find_dropped_fields(
    profile: TemplateProfile, shapes: tuple[_MessageShape, ...], add_generation_prompt: bool
) -> list[tuple[str, int]]:
    """The name and message index of each field that the template drops from conversations of this shape."""
    fields: dict[str, tuple[str, int]] = {}

    def create_value(name: str, index: int) -> str:
        fields[value := f"zq{len(fields)}x"] = name, index
        return value

    messages: list[Message] = []
    calls: list[dict[str, Any]] = []
    for index, (role, content_shape, has_reasoning, call_count) in enumerate(shapes):
        names = [_INLINE_REASONING] * (len(content_shape) - 1) + [_CONTENT]
        parts = zip(content_shape, names, strict=True)
        content = "".join(create_value(name, index) if part is True else part or "" for part, name in parts)
        message: Message = {"role": role, "content": content}
        if has_reasoning:
            message |= dict.fromkeys(REASONING_FIELDS, create_value(_REASONING, index))
        if call_count:
            values = (create_value(_TOOL_CALLS, index) for _ in range(call_count))
            calls = [call("zqname", {"zqkey": value}) | {"id": f"call{len(fields):05}"} for value in values]
            message = profile.tool_call_format.apply(message | {_TOOL_CALLS: calls}, len(fields))
            calls = list(message[_TOOL_CALLS])
        elif role == "tool":
            message |= {"name": "zqname", "tool_call_id": calls.pop(0)["id"] if calls else "call00000"}
        messages.append(message)

    text = profile.renderer.try_render(messages, add_generation_prompt)
    if not text:  # the template rejects the probe's values, so only the row's own can be checked
        return []
    rendered = set(_PROBE_VALUE.findall(text))
    dropped = [field for value, field in fields.items() if value not in rendered]
    has_tools = not profile.renderer.options["tools"] or PROBE_TOOL_NAME in text
    return dropped if has_tools else [*dropped, (_TOOLS, -1)]


def _iterate_values(message: Message, shape: _MessageShape, has_speakers: bool) -> Iterator[tuple[str, str]]:
    """Each field's name with each str in it, in the order in which templates usually write them."""
    _, content_shape, has_reasoning, _ = shape
    if has_speakers:
        yield _NAME, str(message[_NAME])
    if has_reasoning:
        yield _REASONING, get_reasoning(message).strip()
    content = message["content"]
    if len(content_shape) > 1:
        reasoning, _, content = content.rpartition(content_shape[-2])
        yield _INLINE_REASONING, reasoning.strip().removeprefix(content_shape[1]).strip()
    if isinstance(content, str):
        yield _CONTENT, content.strip()
    elif has_image_part(content):
        yield from ((_CONTENT, part["text"].strip()) for part in content if "text" in part)
    else:
        yield _CONTENT, " ".join(_iterate_strings(content))
    for item in message.get(_TOOL_CALLS, ()):
        yield _TOOL_CALLS, item["function"]["name"]
        yield _TOOL_CALLS, " ".join(_iterate_strings(item["function"]["arguments"]))


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _count_words(text: str) -> Counter[str]:
    """The escapes of JSON and of `repr` are not a part of the word that follows them."""
    text = _UNICODE_ESCAPE.sub(lambda match: json.loads(f'"{match[0]}"'), text)
    return Counter(_WORD.findall(_ESCAPE.sub(" ", text)))

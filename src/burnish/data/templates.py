"""TRL's helpers for chat templates. Each works from what a template renders, so none is known by name."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from transformers.utils import get_json_schema

from burnish.data.chat import Chat, tokenizer_of
from burnish.data.formats import Message
from burnish.data.replies import Replies
from burnish.data.rows import DataError
from burnish.data.tool_calls import KEY, NAME, call
from burnish.declare import check

T = TypeVar("T")

_MARKER = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_SAID = _QUESTION, _ANSWER, _RESPONSE, _CONCLUSION = "zqquestion", "zqanswer", "zqresponse", "zqconclusion"
_THINKER = {"role": "assistant", "content": "", "reasoning_content": "zqthought", "thinking": "zqthought"}
_TALK: list[Message] = [
    {"role": "user", "content": _QUESTION},
    _THINKER | {"content": _ANSWER},
    {"role": "user", "content": _RESPONSE},
    _THINKER | {"content": _CONCLUSION},
]
_TOOL_USE: list[Message] = [
    _TALK[0],
    {**_THINKER, "tool_calls": [call(NAME, {KEY: _ANSWER})]},
    {"role": "tool", "name": NAME, "content": _RESPONSE},
    _TALK[3],
]

# Calls the model's template on each start of the conversation, so each turn is written as it was when it was the last.
# Where the template has since rewritten the earlier text, `burnish_after` finds its place by counting ends of turns.
_TURN_BY_TURN = """\
{%- macro burnish_after(text, written) -%}
  {%- if text.startswith(written) -%}
    {{- text[written | length:] -}}
  {%- elif burnish_end and burnish_end in written -%}
    {{- text.split(burnish_end, written.count(burnish_end))[-1][written.split(burnish_end)[-1] | length:] -}}
  {%- else -%}
    {{- raise_exception("The template rewrites earlier turns, and nothing marks their end") -}}
  {%- endif -%}
{%- endmacro -%}
{%- set burnish = namespace(written="", start=0) -%}
{%- for burnish_message in messages -%}
  {%- if burnish_message.role == "assistant" and not loop.first -%}
    {%- set context = burnish_render(messages[:loop.index0], true) -%}
    {%- set whole = burnish_render(messages[:loop.index], false) -%}
    {%- set burnish.start = none -%}
    {%- for unwritten in range(256) if whole.startswith(context[:context | length - unwritten]) -%}
      {%- set burnish.start = context | length - unwritten -%}
      {%- break -%}
    {%- endfor -%}
    {%- if burnish.start is none -%}
      {{- raise_exception("The template rewrites a prompt once it is answered") -}}
    {%- endif -%}
    {%- set goes_on = add_generation_prompt or not loop.last -%}
    {%- if whole.endswith(burnish_last) and (goes_on or burnish_last.startswith(burnish_usual)) -%}
      {%- set whole = whole[:whole | length - burnish_last | length] + burnish_usual -%}
    {%- endif -%}
    {{- burnish_after(whole[:burnish.start], burnish.written) -}}
    {%- generation -%}{{- whole[burnish.start:] -}}{%- endgeneration -%}
    {%- set burnish.written = whole -%}
  {%- endif -%}
{%- endfor -%}
{{- burnish_after(burnish_render(messages, add_generation_prompt), burnish.written) -}}
"""


def supports_tool_calling(processing_class: Any) -> bool:
    """Whether the chat template shows a tool call's name and arguments, and the tool's result."""
    try:
        Replies(processing_class, [], {}).check_template()
    except ValueError:
        return False
    return True


def add_response_schema(processing_class: T) -> T:
    """Make the tokenizer's `parse_response` read reasoning and tool calls as the chat template writes them.

    A tokenizer that has a `response_template` keeps it. The reader is code, so `save_pretrained` leaves it out.
    """
    tokenizer = tokenizer_of(processing_class)
    if getattr(tokenizer, "response_template", None) is None:
        tokenizer.parse_response = _ResponseReader(processing_class)
    return processing_class


class _ResponseReader:
    def __init__(self, processing_class: Any) -> None:
        self._processing_class, self._tokenizer = processing_class, tokenizer_of(processing_class)
        Replies(processing_class, [], {}, reads_only=True)  # fails now if it ever would

    def __call__(
        self, response: Any, *, prefix: Any = None, tools: Sequence[dict[str, Any] | Callable[..., Any]] | None = None
    ) -> Any:
        """`response` and its prompt, `prefix`, are each text or ids, or a batch of either."""
        schemas = [get_json_schema(each) if callable(each) else each for each in tools or ()]
        replies = Replies(self._processing_class, schemas, {}, reads_only=True)
        (responses, batched), (prompts, several) = self._ids(response), self._ids("" if prefix is None else prefix)
        check(not several or len(prompts) == len(responses), "Pass one `prefix`, or one for each response.")
        parsed = [replies.parse(prompts[at if several else 0], ids) for at, ids in enumerate(responses)]
        return parsed if batched else parsed[0]

    def _ids(self, given: Any) -> tuple[list[list[int]], bool]:
        given = given.tolist() if hasattr(given, "tolist") else given
        batched = not isinstance(given, str) and len(given) > 0 and not isinstance(given[0], int)
        return [
            self._tokenizer.encode(each, add_special_tokens=False) if isinstance(each, str) else list(map(int, each))
            for each in (given if batched else [given])
        ], batched


def get_training_chat_template(
    processing_class: Any = None, tokenizer: Any = None, require_prefix_preservation: bool = True
) -> str | None:
    """A template that marks the assistant's turns and never rewrites earlier ones, or None if the model's does so.

    Burnish's trainers need none. It is for `return_assistant_tokens_mask`, and other libraries.
    """
    check((processing_class is None) != (tokenizer is None), "Pass `processing_class`, or its old name `tokenizer`.")
    processing_class = tokenizer if processing_class is None else processing_class
    own = processing_class.chat_template
    own = own.get("default", "") if isinstance(own, dict) else own
    check(bool(own), "The tokenizer has no chat template.")
    chat = Chat(processing_class)
    original = chat.for_row({"chat_template_kwargs": {"chat_template": own}})
    try:
        conversations = [_TALK, _TOOL_USE] if _shows(original, _TOOL_USE) else [_TALK]
        if _MARKER.search(own) and (not require_prefix_preservation or _only_grow(original, conversations)):
            return None
        # Markers do not work inside a macro, so the template's own give way to conditions that keep their spacing.
        body = _MARKER.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", own.removesuffix("\n"))
        template = "{% macro burnish_render(messages, add_generation_prompt) %}\n" + body + "{% endmacro %}\n"
        for name, text in _closings(original, tokenizer_of(processing_class)).items():
            template += f"{{%- set burnish_{name} = {json.dumps(text, ensure_ascii=False)} -%}}\n"
        template += _TURN_BY_TURN
        derived = chat.for_row({"chat_template_kwargs": {"chat_template": template}})
        starts = [(_TALK[:1], True), (_TALK[:2], False)]
        if all(derived.render(*each) == original.render(*each) for each in starts) and _only_grow(
            derived, conversations
        ):
            return template
        cause = "It would not write the same text"
    except DataError as error:
        cause = str(error.__cause__ or error)
    raise ValueError(f"No training template can be made from this one. {cause}. Burnish's trainers do not need one.")


def _closings(chat: Chat, tokenizer: Any) -> dict[str, str]:
    """What follows the `last` answer; the token that `end`s any other; and that with its spacing, as is `usual`."""
    last, following = (chat.render(_TALK[:size]).rpartition(_ANSWER)[2] for size in (2, 3))
    tokens = [token for token in tokenizer.get_added_vocab() if token.strip() and following.lstrip().startswith(token)]
    if not (tokens and last.strip()):
        return {"last": "", "end": "", "usual": ""}
    end = max(tokens, key=len)
    return {"last": last, "end": end, "usual": following.removesuffix(following.partition(end)[2].lstrip())}


def _shows(chat: Chat, conversation: list[Message]) -> bool:
    try:
        return all(each in chat.render(conversation) for each in _SAID)
    except DataError:
        return False


def _only_grow(chat: Chat, conversations: Sequence[list[Message]]) -> bool:
    """Whether the text of each, up to the end of its first answer, stays as more is said, and has each message once."""
    texts = [(chat.render(each[:2]).partition(_ANSWER)[0] + _ANSWER, chat.render(each)) for each in conversations]
    return all(whole.startswith(first) and {*map(whole.count, _SAID)} == {1} for first, whole in texts)


def prepare_multimodal_messages_vllm(messages: list[Message]) -> list[Message]:
    """A copy whose image parts are those that vLLM's `chat` takes."""
    messages = copy.deepcopy(messages)
    for part in (part for message in messages if isinstance(message["content"], list) for part in message["content"]):
        if part["type"] == "image":
            part |= {"type": "image_pil", "image_pil": part.pop("image")}
    return messages

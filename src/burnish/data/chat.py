"""A chat template, and the conversion of messages to the form that it takes."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.data.control_tokens import TokenEscaper
from burnish.data.errors import DataError
from burnish.data.formats import Message
from burnish.data.messages import REASONING_FIELDS, get_reasoning, has_image_part, remove_reasoning
from burnish.data.renderer import TemplateRenderer
from burnish.data.renderer import tokenizer_of as tokenizer_of
from burnish.data.rows import OTHER_ROLES, ROLES
from burnish.data.template_profile import ReasoningTags, TemplateProfile

_COMMON_ROLES = ("system", "user", "assistant")
_TOOL_ROLES = ("tool", "ipython", "function", "observation", "environment")


class Piece(NamedTuple):
    text: str
    trained: bool


# One sequence for the model to read.
Passage = list[Piece]


def known_roles(processing_class: Any) -> tuple[str, ...]:
    """The standard roles, and less common ones that the chat template names."""
    template = str(processing_class.chat_template)
    return (*ROLES, *(role for role in OTHER_ROLES if re.search(f"""== *['"]{role}['"]""", template)))


def get_turn_stop_ids(processing_class: Any) -> list[int]:
    """The IDs of the tokens with which the chat template ends assistant turns, or none without a template."""
    if not processing_class.chat_template:
        return []
    vocabulary = tokenizer_of(processing_class).get_added_vocab()
    tokens = Chat(processing_class).profile.stop_tokens
    return [vocabulary[token] for token in tokens if token in vocabulary]


class Chat:
    """A tokenizer's chat template."""

    def __init__(self, processing_class: Any) -> None:
        self.renderer = TemplateRenderer(processing_class)
        self.profile = TemplateProfile(self.renderer)
        self._has_images = False
        self._profiles: dict[tuple[Any, ...], TemplateProfile] = {}

    def for_row(self, row: Mapping[str, Any]) -> "Chat":
        """The template with the `tools`, `chat_template_kwargs` and `images` of `row`."""
        if not self.renderer.processing_class.chat_template:
            raise DataError(
                "it is a conversation, but the tokenizer has no chat template. "
                "Use an instruction-tuned model, or set `chat_template_path`"
            )
        if not (row.get("tools") or row.get("chat_template_kwargs") or row.get("images")):
            return self
        options = {"tools": row.get("tools") or None, **(row.get("chat_template_kwargs") or {})}
        chat = copy.copy(self)
        chat._has_images = bool(row.get("images"))
        renderer = self.renderer.with_options(options, takes_parts=chat._has_images)
        # Switches change how turns are written. Other values differ from row to row, and are only copied to the text.
        switches = tuple((name, value if isinstance(value, bool) else not value) for name, value in options.items())
        key = (renderer.source, chat._has_images, switches)
        if key not in self._profiles:
            self._profiles[key] = TemplateProfile(renderer)
        chat.profile = self._profiles[key]
        chat.renderer = renderer.with_options({"tools": chat.profile.data_escaper.escape(options["tools"])})
        return chat

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """The text of `messages`, which `adapt` has returned."""
        return self.renderer.render(messages, add_generation_prompt)

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Convert normalized messages to the form that the template takes, and escape control tokens in their text."""
        adapted, call_count = [], 0
        pending_ids: dict[Any, str] = {}  # for calls without a result so far, by their ID in `messages`
        for message in messages:
            role, content = message["role"], message["content"]
            if len(message) == 2 and role in _COMMON_ROLES and self.profile.is_plain_text(content):
                adapted.append(message)
                continue
            if role == "assistant":
                message = self._adapt_assistant_message(message)
            elif role in _TOOL_ROLES:
                if not (isinstance(content, str) or has_image_part(content) or self.profile.renders_json_results):
                    content = json.dumps(content, ensure_ascii=False)
                # The marker of an image is a control token too.
                escaper = self.profile.delimiter_escaper if self._has_images else self.profile.data_escaper
                message = _escape_fields(escaper, message | {"content": content})
            else:
                role = "system" if role == "developer" and not self.profile.renders_developer_role else role
                message = _escape_fields(self.profile.delimiter_escaper, message | {"role": role})

            if "tool_calls" in message:
                calls = self.profile.data_escaper.escape(message["tool_calls"])
                message = self.profile.tool_call_format.apply(message | {"tool_calls": calls}, call_count)
                call_count += len(calls)
                if self.profile.tool_call_format.has_short_ids:
                    pairs = enumerate(zip(calls, message["tool_calls"], strict=True))
                    pending_ids = {old.get("id") or index: new["id"] for index, (old, new) in pairs}
            elif role == "tool" and pending_ids:
                old_id = message.get("tool_call_id")
                message["tool_call_id"] = pending_ids.pop(old_id if old_id in pending_ids else next(iter(pending_ids)))
            adapted.append(message)
        return adapted

    def has_reasoning(self, message: Message) -> bool:
        tags = self.profile.reasoning_tags
        return bool(get_reasoning(message) or (tags and tags.closing in str(message["content"])))

    def _adapt_assistant_message(self, message: Message) -> Message:
        profile, content, reasoning = self.profile, message["content"], get_reasoning(message)
        if isinstance(content, str):
            if (stripped := content.rstrip()).endswith(profile.stop_tokens):  # the template ends the turn itself
                content = stripped.removesuffix(next(filter(stripped.endswith, profile.stop_tokens)))
            if profile.reasoning_tags and profile.reasoning_tags.closing in content:
                message = remove_reasoning(message)  # an empty field would hide the block from the template
                reasoning, content = self._extract_inline_reasoning(profile.reasoning_tags, reasoning, content)
        fields = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
        message = message | fields | {"content": content}
        escaped = _escape_fields(profile.delimiter_escaper, message)
        if escaped["content"] != content:  # gpt-oss rejects content in which its own markup was written out
            self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": content}])
        return escaped

    def _extract_inline_reasoning(self, tags: ReasoningTags, reasoning: str, content: str) -> tuple[str, str]:
        """The reasoning field and the content, such that the template writes a block in `content` once."""
        before, _, answer = content.partition(tags.closing)
        thought = before.lstrip().removeprefix(tags.opening.strip()).lstrip()
        if reasoning:
            return (reasoning, answer.lstrip()) if thought.rstrip() == reasoning.strip() else (reasoning, content)
        if self.profile.accepts_inline_reasoning or tags.opening.strip() in thought:
            return "", content
        # A template that renders the field writes the whitespace around the tags itself.
        return (thought.rstrip(), answer.lstrip()) if self.profile.renders_reasoning_field else (thought, answer)


def _escape_fields(escaper: TokenEscaper, message: Message) -> Message:
    return {name: value if name in ("role", "tool_calls") else escaper.escape(value) for name, value in message.items()}

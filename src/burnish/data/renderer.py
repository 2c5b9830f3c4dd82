"""Call a chat template, with no change to the messages."""

import copy
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import jinja2
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from burnish.data.control_tokens import ASCII_TOKEN_BREAK, PLACEHOLDER, SPAN_DELIMITER, TOKEN_BREAK
from burnish.data.errors import DataError
from burnish.data.formats import Message

_GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


def tokenizer_of(processing_class: Any) -> Any:
    return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class


def wrap_content_in_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


@lru_cache
def _insert_span_delimiters(source: str) -> str:
    """A template that writes `SPAN_DELIMITER` at each generation tag, and keeps the tag's whitespace control."""

    def replace_tag(tag: re.Match[str]) -> str:
        before, is_end, after = tag.groups()
        if is_end:
            return f"{{%{before} if true %}}{SPAN_DELIMITER}{{% endif %}}{{% endgeneration {after}%}}"
        return f"{{%{before} generation %}}{{% if true %}}{SPAN_DELIMITER}{{% endif {after}%}}"

    return _GENERATION_TAG.sub(replace_tag, source)


class TemplateRenderer:
    """A chat template with the `options` that it is called with, such as `tools`."""

    def __init__(self, processing_class: Any) -> None:
        self.processing_class, self.tokenizer = processing_class, tokenizer_of(processing_class)
        self.options: dict[str, Any] = {"tools": None}
        method = getattr(processing_class.apply_chat_template, "__func__", None)
        self._has_default_method = method is PreTrainedTokenizerBase.apply_chat_template
        # A multimodal template may take content only as typed parts, and silently drop a str.
        self.takes_parts = False
        parts = [{"type": "text", "text": PLACEHOLDER}]
        self.takes_parts = not self._renders_content(PLACEHOLDER) and self._renders_content(parts)

    def with_options(self, options: Mapping[str, Any], takes_parts: bool = False) -> "TemplateRenderer":
        renderer = copy.copy(self)
        renderer.options, renderer.takes_parts = self.options | dict(options), self.takes_parts or takes_parts
        for name in ("source", "_template_variables", "span_renderer"):
            vars(renderer).pop(name, None)
        return renderer

    @cached_property
    def source(self) -> str:
        """The Jinja text. A tokenizer may have another for conversations with tools."""
        name, templates = self.options.get("chat_template"), self.processing_class.chat_template
        if self.processing_class is self.tokenizer:
            return self.tokenizer.get_chat_template(name, self.options["tools"])
        return str(templates.get(name or "default", name) if isinstance(templates, dict) else name or templates)

    @cached_property
    def _template_variables(self) -> dict[str, Any]:
        """Each is copied on each call, so special tokens that the template does not name are left out."""
        tokens = {name: token for name, token in self.tokenizer.special_tokens_map.items() if name in self.source}
        return tokens | self.options | {"chat_template": self.source}

    @cached_property
    def span_renderer(self) -> "TemplateRenderer | None":
        """Writes `SPAN_DELIMITER` around each `{% generation %}` block. None if the template has no such block."""
        source = _insert_span_delimiters(self.source)
        return self.with_options({"chat_template": source}) if source != self.source else None

    def render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Raises `DataError` if the template rejects `messages`."""
        if self.takes_parts:
            messages = list(map(wrap_content_in_parts, messages))
        try:
            if self._has_default_method:
                # The method would drop a `content` of None, which some templates require beside tool calls.
                variables = self._template_variables
                text = render_jinja_template([messages], add_generation_prompt=add_generation_prompt, **variables)[0][0]
            else:
                options = self.options | {"add_generation_prompt": add_generation_prompt}
                text = self.processing_class.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, RecursionError) as error:
            raise DataError(f"the chat template rejects it: {error}") from error
        return text.replace(ASCII_TOKEN_BREAK, TOKEN_BREAK)

    def try_render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """The text, which is empty if the template rejects `messages` or does not exist."""
        try:
            return self.render(messages, add_generation_prompt)
        except ValueError:
            return ""

    def _renders_content(self, content: Any) -> bool:
        return PLACEHOLDER in self.try_render([{"role": "user", "content": content}])

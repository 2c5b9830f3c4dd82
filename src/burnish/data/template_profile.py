"""Find out how a chat template writes turns, by rendering probe conversations. No template is known by name."""

import re
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from burnish.data.control_tokens import TokenEscaper, compile_alternatives, get_marker_tokens
from burnish.data.formats import Message
from burnish.data.messages import REASONING_FIELDS
from burnish.data.renderer import TemplateRenderer
from burnish.data.tool_calls import KEY, NAME, OTHER_NAME, VALUE, call, format_tool_calls

_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP, _THOUGHT, _RESULT = (
    f"zq{name}" for name in ("system", "question", "answer", "followup", "thought", "result")
)
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_NEXT_USER = {"role": "user", "content": _FOLLOW_UP}
_REASONING: dict[str, Any] = dict.fromkeys(REASONING_FIELDS, _THOUGHT)
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": KEY}}, "required": [KEY]}
PROBE_TOOL_NAME = "zqtool"
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": PROBE_TOOL_NAME, "description": KEY, "parameters": _PARAMETERS}}
]

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_OPENING_TAG = re.compile(rf"({_TAG})\w*\s*\Z")
_EMPTY_THOUGHT_BLOCK = re.compile(rf"((?:{_TAG})(?:thought|thinking)\s*)({_TAG})\s*\Z")
_REASONING_TAG_NAME = re.compile(r"</?((?:\w+:)?(?:think(?:ing)?|thought|reasoning))>")


class ReasoningTags(NamedTuple):
    opening: str
    closing: str


class _TurnEnding(NamedTuple):
    stop_token: str = ""
    missing_text: str = ""  # up to and including `stop_token`, if the template does not write that after a last turn


class ToolCallFormat(NamedTuple):
    """The form in which a template takes an assistant message with tool calls."""

    has_text_arguments: bool = False
    has_null_content: bool = False
    has_short_ids: bool = False

    def apply(self, message: Message, first_id: int = 0) -> Message:
        calls = format_tool_calls(message["tool_calls"], self.has_text_arguments)
        if self.has_short_ids:
            calls = [item | {"id": f"call{index:05}"} for index, item in enumerate(calls, first_id)]
        content = None if self.has_null_content and not message["content"] else message["content"]
        return message | {"content": content, "tool_calls": calls}


class TemplateProfile:
    """The behavior of one template under one set of options. Each property is probed on first use."""

    def __init__(self, renderer: TemplateRenderer) -> None:
        self.renderer = renderer.with_options({"tools": _PROBE_TOOLS if renderer.options["tools"] else None})
        self._render = self.renderer.try_render
        self._eos_token: str = renderer.tokenizer.eos_token or ""

    @cached_property
    def _markers(self) -> dict[str, bool]:
        return get_marker_tokens(self.renderer.tokenizer)

    @cached_property
    def control_token_pattern(self) -> re.Pattern[str]:
        """Matches special tokens, and other added tokens that the template writes."""
        return compile_alternatives(self._control_tokens)

    @cached_property
    def _control_tokens(self) -> list[str]:
        return [token for token, is_special in self._markers.items() if is_special or token in self.renderer.source]

    @cached_property
    def data_escaper(self) -> TokenEscaper:
        """For tool results, arguments and schemas, where no control token is intended."""
        return TokenEscaper(self._control_tokens)

    @cached_property
    def delimiter_escaper(self) -> TokenEscaper:
        """For other messages, where tags such as `<think>` and `<tool_call>` are the author's to write."""
        return TokenEscaper(self.delimiters)

    @cached_property
    def delimiters(self) -> tuple[str, ...]:
        """The tokens that begin or end a message."""
        render = self.renderer.with_options({"tools": None}).try_render
        conversation = [_USER, _ASSISTANT, _NEXT_USER]
        frames = render([{"role": "system", "content": _SYSTEM}, *conversation], True) or render(conversation, True)
        result_frame = _get_suffix(self._render_calls(result=_RESULT), VALUE)
        tokenizer = self.renderer.tokenizer
        tokens = {*self._find_tokens(frames), *self.stop_tokens, tokenizer.bos_token, tokenizer.eos_token}
        result_tokens = set(self._find_tokens(result_frame)) - set(self._find_tokens(self._call_endings[0]))
        tokens |= {token for token in result_tokens if self._markers[token]}
        tags = "".join(self.reasoning_tags or ())
        return tuple(sorted(token for token in tokens if token in self._markers and token not in tags))

    def is_plain_text(self, content: Any) -> bool:
        """Whether `content` is a str with no delimiter and no reasoning block."""
        if not isinstance(content, str) or self.delimiter_escaper.is_needed(content):
            return False
        return not (self.reasoning_tags and self.reasoning_tags.closing in content)

    # Reasoning

    @cached_property
    def _reasoning_turn(self) -> str:
        """A turn with reasoning. Some templates render that only before a tool call."""
        texts = self._render([_USER, _ASSISTANT | _REASONING]), self._render_calls(**_REASONING)
        return _get_suffix(next((text for text in texts if _THOUGHT in text), ""), _QUESTION)

    @cached_property
    def _reasoning_separator(self) -> str:
        """What follows the reasoning, up to the answer or the name of a tool."""
        return re.split(f"{_ANSWER}|{NAME}", _get_suffix(self._reasoning_turn, _THOUGHT))[0]

    @cached_property
    def reasoning_tags(self) -> ReasoningTags | None:
        """None if the template has no reasoning, or writes it as a message of its own."""
        if name := _REASONING_TAG_NAME.search(self.renderer.source):
            return ReasoningTags(f"<{name[1]}>", f"</{name[1]}>")
        if block := _EMPTY_THOUGHT_BLOCK.search(self._prompt):
            return ReasoningTags(block[1], block[2])
        opening = _OPENING_TAG.search(self._reasoning_turn.partition(_THOUGHT)[0])
        closing = re.match(rf"\s*({_TAG})", self._reasoning_separator)
        if not (opening and closing):
            return None
        user_message = self._render([_USER])
        return (
            None if opening[1] in user_message or closing[1] in user_message else ReasoningTags(opening[0], closing[1])
        )

    @cached_property
    def accepts_inline_reasoning(self) -> bool:
        """Whether a reasoning block in `content` comes out as one block, and is neither dropped nor doubled."""
        assert self.reasoning_tags
        opening, closing = self.reasoning_tags
        text = self._render([_USER, _ASSISTANT | {"content": f"{opening}{_THOUGHT}{closing}{_ANSWER}"}])
        return _THOUGHT in text and _get_suffix(text, _QUESTION).count(closing) == 1

    @cached_property
    def prompt_disables_reasoning(self) -> bool:
        return self.reasoning_tags is not None and self._prompt.rstrip().endswith(self.reasoning_tags.closing)

    @cached_property
    def renders_reasoning_field(self) -> bool:
        return bool(self._reasoning_turn)

    # The end of a turn

    @cached_property
    def _prompt(self) -> str:
        return self._render([_USER], True)

    @cached_property
    def _last_ending(self) -> str:
        return _get_suffix(self._render([_USER, _ASSISTANT]), _ANSWER)

    @cached_property
    def _history_ending(self) -> str:
        """From the end of an earlier answer to the content of the next message."""
        return _get_suffix(self._render([_USER, _ASSISTANT, _NEXT_USER]), _ANSWER).partition(_FOLLOW_UP)[0]

    @cached_property
    def _call_endings(self) -> tuple[str, str]:
        """What follows the arguments of a call, in the last turn and before a result."""
        last, answered = (_get_suffix(self._render_calls(result=result), VALUE) for result in (None, _RESULT))
        return last, answered.partition(_RESULT)[0]

    @cached_property
    def _call_separator(self) -> str:
        text = _get_suffix(self._render_calls(call_count=2), VALUE)
        return text.partition(OTHER_NAME)[0] if OTHER_NAME in text else ""

    @cached_property
    def _inner_tokens(self) -> list[str]:
        """Tokens that stand inside a turn, where generation must go on."""
        return self._find_tokens(self._reasoning_separator)

    @cached_property
    def _history_stop_token(self) -> str:
        tokens = self._find_tokens(self._history_ending)
        return tokens[0] if tokens and tokens[0] not in self._inner_tokens else ""

    @cached_property
    def _answer_ending(self) -> _TurnEnding:
        if tokens := [token for token in self._find_tokens(self._last_ending) if token not in self._inner_tokens]:
            return _TurnEnding(tokens[0])
        # Nothing ends the turn, so the model stops by writing the token that begins the next.
        return self._get_ending_from_next_message(self._last_ending, self._history_ending)

    @cached_property
    def _call_ending(self) -> _TurnEnding:
        last, answered = self._call_endings
        tokens = self._find_tokens(last)
        if not last or {self._answer_ending.stop_token, self._history_stop_token, self._eos_token} & set(tokens):
            return _TurnEnding()
        inner_tokens = self._inner_tokens + self._find_tokens(self._call_separator)
        if tokens and tokens[-1] not in inner_tokens and last.rstrip().endswith(tokens[-1]):
            return _TurnEnding(tokens[-1])
        return self._get_ending_from_next_message(last, answered)

    def _get_ending_from_next_message(self, last_ending: str, history_ending: str) -> _TurnEnding:
        match = self.control_token_pattern.search(history_ending, len(last_ending))
        if match and history_ending.startswith(last_ending) and match[0] not in self._inner_tokens:
            return _TurnEnding(match[0], history_ending[len(last_ending) : match.end()])
        return _TurnEnding(self._eos_token, self._eos_token)

    @cached_property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens at which an assistant turn ends, and so generation must stop."""
        tokens = self._answer_ending.stop_token, self._history_stop_token, self._call_ending.stop_token
        return tuple(dict.fromkeys(filter(None, [*tokens, self._eos_token])))

    @cached_property
    def history_has_stop_token(self) -> bool:
        """Whether an answer still ends with a stop token once more messages follow it."""
        return not self.stop_tokens or any(token in self._history_ending for token in self.stop_tokens)

    @cached_property
    def turn_end_pattern(self) -> re.Pattern[str]:
        """Matches the end of an earlier assistant turn, with the whitespace after it."""
        tokens = [*self.stop_tokens, *self._find_tokens(self._history_ending)[:1]]
        endings = self._history_ending + self._call_endings[1]
        return re.compile(rf"(?:{compile_alternatives(token for token in tokens if token in endings).pattern})\s*")

    @cached_property
    def stop_pattern(self) -> re.Pattern[str]:
        """Matches a stop token, with the whitespace after it."""
        return re.compile(rf"(?:{compile_alternatives(self.stop_tokens).pattern})\s*")

    @cached_property
    def forced_header(self) -> str:
        """The header of the next turn, if the template writes it even without `add_generation_prompt`."""
        header = _get_suffix(self._last_ending, self._answer_ending.stop_token or _ANSWER).lstrip()
        is_header = self._prompt.endswith(header) and not self._history_ending.startswith(self._last_ending)
        return header if is_header else ""

    def get_missing_ending(self, text: str, message: Message) -> str:
        """What must follow `text`, which ends with the turn of `message`, so that it ends with a stop token."""
        if self.ends_with_stop_token(text):
            return ""
        ending = self._call_ending if "tool_calls" in message else self._answer_ending
        # Options may select an ending that no probe showed, as `builtin_tools` does in Llama 3.1.
        is_closed = text.rstrip().endswith(tuple(token for token, is_special in self._markers.items() if is_special))
        return ending.missing_text or ("" if is_closed else self._eos_token)

    def ends_with_stop_token(self, text: str) -> bool:
        """The rest of the template's ending may follow it."""
        return text.rstrip().endswith(self._stop_endings)

    @cached_property
    def _stop_endings(self) -> tuple[str, ...]:
        stop = self.stop_pattern.search(self._last_ending)
        return (*self.stop_tokens, self._last_ending[stop.start() :].rstrip()) if stop else self.stop_tokens

    @cached_property
    def prompt_is_prefix(self) -> bool:
        """Whether the text of an answered prompt begins with the prompt as inference writes it."""
        return self._render([_USER, _ASSISTANT]).startswith(self._prompt)

    # Tool calls and roles

    @cached_property
    def tool_call_format(self) -> ToolCallFormat:
        """The first form in which the template renders a call, or the standard one if there is none."""
        formats = [ToolCallFormat(*flags) for flags in sorted(product((False, True), repeat=3), key=sum)]
        return next((form for form in formats if VALUE in self._render_calls(form=form)), formats[0])

    @cached_property
    def renders_json_results(self) -> bool:
        """Whether the content of a tool message may be a JSON value other than a str."""
        return all(_RESULT in self._render_calls(result=result) for result in ({KEY: _RESULT}, [{KEY: _RESULT}]))

    @cached_property
    def renders_content_beside_calls(self) -> bool:
        return _ANSWER in self._render_calls(content=_ANSWER)

    @cached_property
    def renders_content_after_result(self) -> bool:
        return _ANSWER in _get_suffix(self._render_calls(result=_RESULT, content=_ANSWER), _RESULT)

    @cached_property
    def renders_developer_role(self) -> bool:
        return _SYSTEM in self._render([{"role": "developer", "content": _SYSTEM}, _USER], True)

    def _render_calls(
        self, call_count: int = 1, result: Any = None, form: ToolCallFormat | None = None, **fields: Any
    ) -> str:
        calls = [call(name, {KEY: VALUE}) for name in (NAME, OTHER_NAME)[:call_count]]
        message = (form or self.tool_call_format).apply(_ASSISTANT | {"content": "", "tool_calls": calls} | fields)
        if result is None:
            return self._render([_USER, message])
        link = {"tool_call_id": message["tool_calls"][0]["id"]} if "id" in message["tool_calls"][0] else {}
        return self._render([_USER, message, {"role": "tool", "name": NAME, "content": result} | link])

    def _find_tokens(self, text: str) -> list[str]:
        return self.control_token_pattern.findall(text)


def _get_suffix(text: str, separator: str) -> str:
    return text.partition(separator)[2]

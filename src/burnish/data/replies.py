"""Read what a model sampled as a message, and continue its conversation without tokenising it again."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from burnish.data.answers import split_answer
from burnish.data.chat import Chat, Piece, tokenizer_of
from burnish.data.formats import Message
from burnish.data.rows import DataError
from burnish.data.tokens import PassageTokenizer
from burnish.data.tool_calls import (
    KEY,
    NAME,
    OTHER_KEY,
    OTHER_NAME,
    VALUE,
    Call,
    CallSyntax,
    atoms,
    call,
    is_call,
    pattern,
    shared_atoms,
    without_stop,
)

_QUESTION, _ANSWER, _THOUGHT, _RESULT = "zqquestion", "zqanswer", "zqthought", "zqresult"
_ASKED = {"role": "user", "content": _QUESTION}
_EMPTY_ANSWER = {"role": "assistant", "content": ""}
_THINKING = {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}
_AWKWARD_ARGUMENTS = {KEY: "a \"b\" 'c'\n  <d> & {e}, \\é", OTHER_KEY: [1.5, True, {"f": "g"}]}
_LONGEST_MARKUP = 32  # in tokens


class Replies:
    """A model's replies under one list of tools and one set of template options.

    One that `reads_only` reads calls even with no tools, and does not mind if the template would not list them.
    """

    def __init__(
        self,
        processing_class: Any,
        tools: list[dict[str, Any]],
        template_options: Mapping[str, Any],
        reads_only: bool = False,
    ) -> None:
        self._processing_class, self._tokenizer = processing_class, tokenizer_of(processing_class)
        self._tools, self._template_options = tools, template_options
        has_own = getattr(self._tokenizer, "response_template", None) is not None
        self._reader: Callable[[list[int], list[int]], Message] = self._read_own if has_own else self._read_plain
        if not (tools or reads_only):
            return
        self.check_template([] if reads_only else tools)
        if has_own and self._reads_back():
            return
        with suppress(ValueError):
            self._syntax = CallSyntax(lambda calls: self._turn(tool_calls=calls), *self._frame, tools)
            self._reasoning = _Reasoning.of(self._turn, self._frame[0])
            self._reader = self._read_derived
            if self._reads_back():
                return
        raise ValueError(
            "Tools cannot be used: the syntax in which the chat template writes tool calls cannot be read back. "
            "Give the tokenizer a `response_template` that describes it."
        )

    def parse(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> Message:
        """The assistant's message. Whatever is not a well-formed call stays in its content."""
        return self._reader(list(prompt_ids), list(ids))

    def after(
        self, reply: Message, ids: Sequence[int], messages: list[Message], max_token_count: float = math.inf
    ) -> list[int]:
        """The ids that follow the sampled `ids` to show `messages` and prompt the next reply.

        If there are far more than `max_token_count`, only the first are returned, which are still too many.
        """
        # A stand-in for the reply is rendered, so it does not matter how the template would rewrite the real one.
        names = [each["function"]["name"] for each in reply.get("tool_calls") or []]
        calls = [call(name, {KEY: VALUE}) | {"id": f"call{at:05}"} for at, name in enumerate(names)]
        call_ids = iter([each["id"] for each in calls])  # by which some templates look up the name of a result
        following = [
            ({"tool_call_id": next(call_ids, None)} if message["role"] == "tool" else {}) | message
            for message in messages
        ]
        if calls:
            try:
                alone = self._turn(tool_calls=calls)
            except DataError:  # the template takes one call per turn
                calls = calls[:1]
                alone = self._turn(tool_calls=calls)
            written = without_stop(alone.rpartition(VALUE)[2], self._frame[1])
            rest = self._turn(following, tool_calls=calls).split(VALUE, alone.count(VALUE))[-1].removeprefix(written)
        else:
            rest = self._turn(following, content=_ANSWER).partition(_ANSWER)[2]

        rest = self._encode.shorten(rest, max_token_count).encode(errors="replace").decode()
        ((_, added),) = self._encode([[Piece("\n", False), Piece(rest, False)]])
        # The model may have written the end of its turn already, with or without the space before it.
        blank = next((at for at, token in enumerate(added) if self._tokenizer.decode([token]).strip()), 0)
        sizes = range(min(len(ids), _LONGEST_MARKUP), 0, -1)
        return added[next((blank + size for size in sizes if list(ids[-size:]) == added[blank : blank + size]), 0) :]

    @cached_property
    def _chat(self) -> Chat:
        row = {"tools": self._tools, "chat_template_kwargs": self._template_options}
        return Chat(self._processing_class).for_row(row)

    @cached_property
    def _encode(self) -> PassageTokenizer:
        return PassageTokenizer(self._processing_class)

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template puts before and after an answer."""
        start, _, end = self._turn(content=_ANSWER).partition(_ANSWER)
        return start, end

    @cached_property
    def _special(self) -> str:
        """A pattern for the tokens that decoding can skip."""
        added = self._tokenizer.added_tokens_decoder.values()
        return "|".join(re.escape(each.content) for each in added if each.special) or "(?!)"

    def _turn(self, following: Sequence[Message] | None = None, **fields: Any) -> str:
        """What is rendered after a question that an assistant's message with these fields answers."""
        messages = self._chat.adapt([_ASKED, _EMPTY_ANSWER | fields, *(following or [])])
        return self._chat.render(messages, add_generation_prompt=following is not None).partition(_QUESTION)[2]

    def check_template(self, tools: Sequence[Mapping[str, Any]] = ()) -> None:
        """Fail unless the template shows calls, results and these tools."""
        calls = [call(NAME, {KEY: VALUE})]
        try:
            text = self._turn([{"role": "tool", "name": NAME, "content": _RESULT}], tool_calls=calls)
            prompt = self._chat.render([_ASKED], add_generation_prompt=True)
        except DataError as error:
            raise ValueError(f"Tools cannot be used: a tool call was tried, and {error}") from error
        shown = {
            "tool calls": all(part in text for part in (NAME, KEY, VALUE)),
            "tool results": _RESULT in text,
            "the list of tools": all(tool.get("function", tool)["name"] in prompt for tool in tools),
        }
        if missing := [what for what, is_shown in shown.items() if not is_shown]:
            raise ValueError(f"Tools cannot be used: the chat template does not show {' or '.join(missing)}.")

    def _reads_back(self) -> bool:
        calls = [call(OTHER_NAME, _AWKWARD_ARGUMENTS)]
        answer = self._chat.adapt([_EMPTY_ANSWER | {"tool_calls": calls, **_THINKING}])
        texts = split_answer(self._chat, [_ASKED], answer, self._chat.render([_ASKED], True))[:2]
        (pieces,) = self._encode([[Piece(text, False) for text in texts]])
        return self.parse(*pieces).get("tool_calls") == calls

    def _read_plain(self, prompt_ids: list[int], ids: list[int]) -> Message:
        return {"role": "assistant", "content": self._tokenizer.decode(ids, skip_special_tokens=True)}

    def _read_own(self, prompt_ids: list[int], ids: list[int]) -> Message:
        options = {"tools": self._tools} if self._tools else {}
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            message = self._tokenizer.parse_response(ids, prefix=prompt_ids, **options)
            functions = [each.get("function", each) for each in message.pop("tool_calls", None) or []]
            calls = [call(each["name"], each.get("arguments") or {}) for each in functions]
            if all(map(is_call, calls)):
                content = (message.get("content") or "").removesuffix(self._tokenizer.eos_token or "")
                return _with_calls({**message, "role": "assistant", "content": content}, calls)
        return self._read_plain(prompt_ids, ids)

    def _read_derived(self, prompt_ids: list[int], ids: list[int]) -> Message:
        before, text = (
            self._tokenizer.decode(each, clean_up_tokenization_spaces=False)
            for each in (prompt_ids[-_LONGEST_MARKUP:], ids)
        )
        thought, text = self._reasoning.split(before, text) if self._reasoning else ("", text)
        text, calls = self._syntax.extract(text)
        thought, text = (re.sub(self._special, "", each).strip() for each in (thought, text))
        reasoning = {"reasoning_content": thought} if thought else {}
        return _with_calls({"role": "assistant", "content": text, **reasoning}, calls)


def _with_calls(message: Message, calls: list[Call]) -> Message:
    return {**message, "tool_calls": calls} if calls else message


class _Reasoning:
    """How a template sets reasoning apart from the rest of a reply."""

    def __init__(self, opening: str, closing: str, bridge: list[str]) -> None:
        self._opening, self._closing = pattern(opening), closing
        # Some formats start a second message for the answer, with more or less of its header.
        self._bridge = re.compile("".join(rf"(?:\s*{pattern(atom)})?" for atom in bridge))

    @classmethod
    def of(cls, turn: Callable[..., str], turn_start: str) -> "_Reasoning | None":
        # Some templates show reasoning only before a call.
        texts = turn(content=_ANSWER, **_THINKING), turn(tool_calls=[call(NAME, {})], **_THINKING)
        before, found, after = next((text for text in texts if _THOUGHT in text), "").partition(_THOUGHT)
        if not found:
            return None
        parts = atoms(before)
        differs = min(shared_atoms(parts, atoms(turn_start)), len(parts) - 1)
        start = next(
            (at for at in range(differs, 0, -1) if len(parts[at].strip()) > 1 and parts[at][-1] in ">]"), differs
        )
        closing, *bridge = atoms(after.partition(_ANSWER)[0])
        return cls("".join(parts[start:]), closing.strip(), bridge if _ANSWER in after else [])

    def split(self, prompt: str, reply: str) -> tuple[str, str]:
        """The reasoning, which the prompt may have opened, and the rest."""
        thought, opened = "", re.match(rf"\s*{self._opening}", reply)
        if opened or re.search(rf"{self._opening}\s*\Z", prompt):
            thought, _, reply = reply[opened.end() if opened else 0 :].partition(self._closing)
        return thought, self._bridge.sub("", reply, count=1)

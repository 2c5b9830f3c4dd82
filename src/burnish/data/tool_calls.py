"""Learn how a chat template writes tool calls by rendering made-up ones, and read calls written that way."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from burnish.data.formats import common_prefix_length
from burnish.data.literals import read_literal, typed

Call = dict[str, Any]

# In alphabetical order, as some templates sort keys.
NAME, OTHER_NAME, KEY, OTHER_KEY, VALUE, OTHER_VALUE = "zqname", "zqother", "zqkeya", "zqkeyb", "zqvala", "zqvalb"
_NUMBER = 7305918
_UNSAFE_VALUE = "a'b\"c\\<\n"
_CDATA_START, _CDATA_END = "<![CDATA[", "]]>"
_ATOM = re.compile(r"\s*(?:<[^<>]+>|\[/?[A-Z_]+\]|\w+|\S)")
_WORD = r"([\w.-]+)"
_JSON = json.JSONDecoder(strict=False)
# A malformed call can cost a pass over the whole reply, so only so many are tried.
_MOST_MALFORMED = 16


def call(name: str, arguments: Any) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def format_tool_calls(calls: list[Call], has_text_arguments: bool) -> list[Call]:
    """With `has_text_arguments`, the arguments of each call become JSON text."""
    if not has_text_arguments:
        return calls
    functions = (item["function"] for item in calls)
    return [
        item | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for item, function in zip(calls, functions, strict=True)
    ]


def atoms(text: str) -> list[str]:
    """Markers, words and signs, each with the space before it. Texts are compared by these, to cut no marker."""
    return _ATOM.findall(text)


def shared_atoms(first: list[str], second: list[str]) -> int:
    return common_prefix_length([atom.strip() for atom in first], [atom.strip() for atom in second])


def pattern(text: str) -> str:
    """Matches `text` however it is spaced."""
    return r"\s*".join(re.escape(atom.strip()) for atom in atoms(text))


def without_stop(text: str, turn_end: str) -> str:
    """Drop what ends a turn, or the stop token that stands in its place after a call."""
    parts, ending = atoms(text), atoms(turn_end)
    dropped = shared_atoms(parts[::-1], ending[::-1]) or bool(ending)
    return "".join(parts[: len(parts) - dropped])


def _spaced(text: str) -> str:
    """Also matches the space after `text`. Never two runs of space in a row, which would take quadratic time."""
    return rf"{pattern(text)}\s*" if text.strip() else ""


def _between(text: str, left: str, right: str) -> str:
    return text[text.index(left) + len(left) : text.index(right)]


class CallSyntax:
    """`write` renders a turn with some calls. `turn_start` and `turn_end` are what it puts around plain content."""

    _read: Callable[[str, int], tuple[Call, int]]  # the call at a position, and where it ends
    _link: str  # what stands between a name and its arguments
    _wraps_in_cdata = False
    _has_verbatim_quotes = False  # it puts a str in quotes, and escapes nothing in it

    def __init__(
        self, write: Callable[[list[Call]], str], turn_start: str, turn_end: str, tools: list[dict[str, Any]]
    ) -> None:
        functions = [tool.get("function", tool) for tool in tools]
        self._parameters = {each["name"]: each.get("parameters", {}).get("properties", {}) for each in functions}
        probe = call(NAME, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})
        text = write([probe])
        start = self._learn(text, write([call(NAME, {KEY: _NUMBER})]), probe["function"]["arguments"])
        self._name = re.compile(rf"{_WORD}\s*{_spaced(self._link)}")
        end = self._read(text, start)[1]
        before = atoms(text[:start])
        opening = "".join(before[shared_atoms(before, atoms(turn_start)) :])
        self._marked = bool(opening)
        self._opening = re.compile(_spaced(opening) + self._ahead)
        self._closing = re.compile(rf"\s*{pattern(without_stop(text[end:], turn_end))}")
        self._separator: re.Pattern[str] | None = None  # stays so if a turn holds one call at most
        with suppress(ValueError):
            both = write([probe, call(OTHER_NAME, probe["function"]["arguments"])])
            second = both.index(OTHER_NAME) - (text.index(NAME) - start)
            self._separator = re.compile(rf"\s*{_spaced(both[end:second])}{self._ahead}")
        awkward = write([call(NAME, {KEY: _UNSAFE_VALUE})])
        self._wraps_in_cdata = f"{_CDATA_START}{_UNSAFE_VALUE}{_CDATA_END}" in awkward
        self._has_verbatim_quotes = any(f"={quote}{_UNSAFE_VALUE}{quote}" in awkward for quote in "'\"")

    def _learn(self, text: str, numeric: str, arguments: Mapping[str, str]) -> int:
        """Choose how to read one call, and return where the one in `text` starts."""
        self._ahead, self._marked, self._link = r"(?=\w)", True, ""
        name_at, key_at = text.index(NAME), text.index(KEY)
        for brace in re.finditer("{", text[:key_at]):
            with suppress(ValueError):
                value = _JSON.raw_decode(text, brace.start())[0]
                if value == arguments:
                    self._read, self._link = self._read_json, text[name_at + len(NAME) : brace.start()]
                    return name_at
                self._keys = [list(value)[list(value.values()).index(each)] for each in (NAME, arguments)]
                self._read, self._ahead = self._read_object, rf'(?=\{{\s*"(?:{"|".join(map(re.escape, self._keys))})")'
                return brace.start()

        first, later = _between(text, NAME, KEY), _between(text, VALUE, OTHER_KEY)
        self._assign, numeric_assign = _between(text, KEY, VALUE), _between(numeric, KEY, str(_NUMBER))
        if first.endswith(("(", "{")):
            self._read, self._link = self._read_brackets, first[:-1]
            quote = self._assign.removeprefix(numeric_assign)
            self._quote = "" if quote in ("'", '"') else quote
            return name_at
        shared = shared_atoms(atoms(first)[::-1], atoms(later)[::-1])
        key_opening = "".join(atoms(first)[len(atoms(first)) - shared :])
        self._read, self._link = self._read_markup, first.rstrip().removesuffix(key_opening)
        self._value_end = "".join(atoms(later)[: len(atoms(later)) - shared])
        assign = f"(?:{pattern(self._assign)}|{pattern(numeric_assign)})"
        self._key = re.compile(rf"\s*{pattern(key_opening)}\s*{_WORD}\s*{assign}")
        return name_at

    def _read_object(self, text: str, at: int) -> tuple[Call, int]:
        value, end = _JSON.raw_decode(text, at)
        # With no marker before it, an object that only has a name is an answer.
        return call(value.get(self._keys[0]), value.get(self._keys[1], {} if self._marked else None)), end

    def _read_name(self, text: str, at: int) -> tuple[str, int]:
        if name := self._name.match(text, at):
            return name[1], name.end()
        raise ValueError("the call has no name")

    def _read_json(self, text: str, at: int) -> tuple[Call, int]:
        name, at = self._read_name(text, at)
        arguments, end = _JSON.raw_decode(text, at)
        return call(name, arguments), end

    def _read_brackets(self, text: str, at: int) -> tuple[Call, int]:
        name, at = self._read_name(text, at)
        verbatim_string = self._compile_verbatim_string(name) if self._has_verbatim_quotes else None
        arguments, end = read_literal(text, at, self._quote, verbatim_string)
        return call(name, arguments), end

    def _compile_verbatim_string(self, name: str) -> re.Pattern[str]:
        """The closing quote is the first one that another parameter, another call or the end of the calls follows."""
        keys = "|".join(map(re.escape, self._parameters.get(name, ()))) or _WORD
        names = "|".join(map(re.escape, self._parameters)) or _WORD
        next_call = rf"|{self._separator.pattern}(?:{names})\(" if self._separator else ""
        terminator = rf",\s*(?:{keys})\s*=|\)(?:{self._closing.pattern}{next_call})"
        return re.compile(rf"""\s*(?P<quote>['"])(?P<value>.*?)(?P=quote)(?={terminator})""", re.DOTALL)

    def _read_markup(self, text: str, at: int) -> tuple[Call, int]:
        name, at = self._read_name(text, at)
        arguments, closing = {}, self._value_end.lstrip()
        while key := self._key.match(text, at):
            if self._wraps_in_cdata and text.startswith(_CDATA_START, key.end()):
                end = text.index(_CDATA_END + closing, key.end())
                arguments[key[1]], at = text[key.end() + len(_CDATA_START) : end], end + len(_CDATA_END + closing)
                continue
            end = text.index(closing, key.end())
            # Only the template's own padding goes: a value may be indented code.
            value = text[key.end() : end].removeprefix(self._assign[len(self._assign.rstrip()) :])
            value = value.removesuffix(self._value_end.removesuffix(closing))
            arguments[key[1]] = typed(value, self._parameters.get(name, {}).get(key[1], {}))
            at = end + len(closing)
        return call(name, arguments), at

    def _read_run(self, text: str, at: int) -> tuple[list[Call], int]:
        """The longest series of well-formed calls that is properly closed, and where it ends."""
        calls: list[Call] = []
        count = end = 0
        with suppress(ValueError, RecursionError):
            while True:
                found, at = self._read(text, at)
                if not is_call(found):
                    break
                calls.append(found)
                if closed := self._closing.match(text, at):
                    count, end = len(calls), closed.end()
                if not (more := self._separator and self._separator.match(text, at)):
                    break
                at = more.end()
        return calls[:count], end

    def extract(self, text: str) -> tuple[str, list[Call]]:
        """The text without its well-formed calls, and those calls."""
        kept: list[str] = []
        calls: list[Call] = []
        read = at = malformed = 0
        while malformed < _MOST_MALFORMED and (opening := self._opening.search(text, at)):
            run, at = self._read_run(text, opening.end())
            if not run:
                malformed, at = malformed + 1, opening.end() + 1
                continue
            kept.append(text[read : opening.start()])
            calls += run
            read = at
            if self._separator is None:
                break
        return "".join(kept) + text[read:], calls


def is_call(found: Any) -> bool:
    function = found.get("function") if isinstance(found, dict) else None
    return isinstance(function, dict) and [type(function.get(key)) for key in ("name", "arguments")] == [str, dict]

"""Read JSON Lines and JSON incrementally, so that memory depends on the largest row and not on the file."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from burnish.data.rows import DataError
from burnish.data.text_files import (
    MAX_ROW_SIZE,
    MAX_ROW_VALUES,
    NOT_UTF8,
    RowTooLargeError,
    Unreadable,
    count_json_values,
    get_format,
    has_invalid_bytes,
    validate_value_count,
)

TOO_DEEP = "the JSON is nested too deeply"

_MIN_READ_SIZE = 2**16  # characters; a JSON error takes time in proportion to the buffer
_MAX_READ_SIZE = 2**22
_MAX_TOKEN_SIZE = 16  # of a keyword or an escape, which the end of the buffer may cut
_WRAPPER_KEY = "data"
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files have a byte-order mark for each
_END_OF_LINE, _END_OF_BLOCK = re.compile(r"\n"), re.compile(r"\n(?=[^\s\]}])")
_END_OF_ITEM = re.compile(r"\s*,\s*")
_ROW_LIST_START = re.compile(rf'(\{{\s*"{_WRAPPER_KEY}"\s*:\s*)?\[\s*\{{')

_Records = Iterator[tuple[str, Any, str]]


class _SyntaxError(Exception):
    def __init__(self, cause: str, line_number: int) -> None:
        self.cause, self.line_number = cause, line_number


class _Buffer:
    """The part of a JSON file that is being read."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._offset, self._decode = file, "", 0, json.JSONDecoder().raw_decode
        self.line_number = 1

    def _read_more(self, max_size: int = MAX_ROW_SIZE) -> bool:
        """All unconsumed text belongs to one incomplete row, so the limits are checked here, before it is parsed."""
        pending = self._text[self._offset :]
        if len(pending) > max_size:
            raise RowTooLargeError(self.line_number)
        chunks, size, value_count = [pending], len(pending), count_json_values(pending)
        validate_value_count(value_count, self.line_number)
        # Geometric growth keeps the time linear. It stops early on dense text, which would take much memory to parse.
        target_size = min(size + max(_MIN_READ_SIZE, 3 * size), max_size + 1)
        while chunk := self._file.read(min(target_size - size, _MAX_READ_SIZE)):
            chunks.append(chunk)
            size += len(chunk)
            if size == target_size or (value_count := value_count + count_json_values(chunk)) > MAX_ROW_VALUES:
                break
        if len(chunks) > 1:
            self._text, self._offset = "".join(chunks), 0
        return len(chunks) > 1

    def consume(self, length: int) -> str:
        text = self._text[self._offset : self._offset + length]
        self._offset += len(text)
        self.line_number += text.count("\n")
        return text

    def consume_until(self, pattern: re.Pattern[str]) -> str:
        while not (match := pattern.search(self._text, self._offset)) and self._read_more():
            pass
        return self.consume((match.start() if match else len(self._text)) - self._offset)

    def expect(self, characters: str) -> str:
        if not (actual := self.peek()) or actual not in characters:
            expected = " or ".join(map(repr, characters))
            raise _SyntaxError(f"this is not valid JSON (Expecting {expected})", self.line_number)
        return self.consume(1)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self._text, self._offset)

    def peek(self) -> str:
        """The next character after any whitespace, or an empty string at the end of the file."""
        while True:
            self.consume(self.match(_WHITESPACE).end() - self._offset)  # type: ignore[union-attr]
            if self._offset < len(self._text) or not self._read_more():
                return self._text[self._offset : self._offset + 1]

    def read_value(self) -> tuple[Any, str]:
        """The next value and its text. After an error, nothing has been consumed."""
        self.peek()
        value, length = self.peek_value(MAX_ROW_SIZE)
        return value, self.consume(length)

    def peek_value(self, max_size: int) -> tuple[Any, int]:
        """The next value and the length of its text."""
        while True:
            try:
                value, end = self._decode(self._text, self._offset)
            except json.JSONDecodeError as error:
                message, position = error.msg, error.pos
            except RecursionError:
                raise _SyntaxError(TOO_DEEP, self.line_number) from None
            except ValueError:
                raise _SyntaxError("a number has more digits than Python reads", self.line_number) from None
            else:
                if end < len(self._text) or not self._read_more(max_size):  # a number may continue
                    return value, end - self._offset
                continue
            is_at_end = message.startswith("Unterminated") or position + _MAX_TOKEN_SIZE > len(self._text)
            if not (is_at_end and self._text.find("\n", position) < 0 and self._read_more(max_size)):
                actual = self._text[position : position + 20].partition("\n")[0]
                detail = f", but found {actual!a}" if actual and message.startswith("Expecting") else ""
                line_number = self.line_number + self._text.count("\n", self._offset, position)
                raise _SyntaxError(f"this is not valid JSON ({message}{detail})", line_number)

    def read_objects(self, terminator: re.Pattern[str]) -> Iterator[tuple[dict[str, Any], str]]:
        """The fast path: buffered rows that are each followed by `terminator`. It stops before anything else."""
        self.peek()
        text, decode, match_terminator = self._text, self._decode, terminator.match
        while True:
            try:
                row, end = decode(text, start := self._offset)
            except (ValueError, RecursionError):
                return
            if type(row) is not dict or not (match := match_terminator(text, end)) or _is_wrapper(row):
                return
            yield row, text[start:end]
            self._offset = match.end()
            self.line_number += text.count("\n", start, self._offset)


def read_json_rows(file: TextIO, path: Path, field: str | None) -> _Records:
    """Each value's location, the value or `Unreadable`, and its text. With `field`, rows are under that key."""
    buffer = _Buffer(file)
    try:
        if field:
            yield from _read_wrapper(buffer, field, skips_other_keys=True)
        elif buffer.peek() == "[" and get_format(path) == ".json":
            yield from _read_list(buffer)
        elif match := _match_large_list(buffer):
            yield from _read_wrapper(buffer, _WRAPPER_KEY, skips_other_keys=False) if match[1] else _read_list(buffer)
        while buffer.peek():
            yield from _read_next_value(buffer)
            for row, text in buffer.read_objects(_END_OF_LINE):
                yield f"line {buffer.line_number}", row, text
    except _SyntaxError as error:
        raise DataError(f"{path}, line {error.line_number}: {error.cause}.") from None


def _match_large_list(buffer: _Buffer) -> re.Match[str] | None:
    """Matches if the next value starts like a list of rows and is too large to parse at once."""
    if match := buffer.match(_ROW_LIST_START):
        try:
            buffer.peek_value(_MAX_READ_SIZE)
        except RowTooLargeError:
            return match
        except _SyntaxError:
            pass  # reported when the value is read
    return None


def _is_wrapper(value: dict[str, Any]) -> bool:
    return len(value) == 1 and isinstance(value.get(_WRAPPER_KEY), list)


def _read_next_value(buffer: _Buffer) -> _Records:
    line_number = buffer.line_number
    try:
        value, text = buffer.read_value()
    except _SyntaxError as error:
        text = buffer.consume_until(_END_OF_LINE)
        if text.strip() in ("{", "["):  # it is indented over several lines
            line_number, text = error.line_number, text + buffer.consume_until(_END_OF_BLOCK)
        yield f"line {line_number}", Unreadable(error.cause, text), text
        return
    rows = value[_WRAPPER_KEY] if isinstance(value, dict) and _is_wrapper(value) else value
    if isinstance(rows, list) and any(isinstance(row, dict) for row in rows):
        if has_invalid_bytes(text):
            raise _SyntaxError(NOT_UTF8, line_number)
        for index, row in enumerate(rows):
            yield f"line {line_number} " * (line_number > 1) + f"row {index}", row, json.dumps(row)
    else:
        yield f"line {line_number}", rows, text if isinstance(rows, dict) else text + buffer.consume_until(_END_OF_LINE)


def _read_list(buffer: _Buffer) -> _Records:
    buffer.expect("[")
    if buffer.peek() == "]":
        buffer.consume(1)
        return
    indices = count()
    while True:
        for row, text in buffer.read_objects(_END_OF_ITEM):
            yield f"row {next(indices)}", row, text
        yield f"row {next(indices)}", *buffer.read_value()
        if buffer.expect(",]") == "]":
            return


def _read_wrapper(buffer: _Buffer, field: str, skips_other_keys: bool) -> _Records:
    delimiter = buffer.expect("{")
    while delimiter != "}":
        key, _ = buffer.read_value()
        buffer.expect(":")
        if key == field:
            yield from _read_list(buffer)
        elif skips_other_keys:
            buffer.read_value()
        else:
            raise _SyntaxError(f"the key `{key!s:.80}` is outside the list of rows in `{field}`", buffer.line_number)
        delimiter = buffer.expect(",}")

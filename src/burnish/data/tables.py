"""Read the rows of a CSV or TSV file, as spreadsheets, pandas and `datasets` write them.

Every line that is not blank is the header, or part of a row, or reported as `Unreadable`.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from datasets import Value

from burnish.data import cells
from burnish.data.columns import LIST_COLUMNS, make_name_normalizer
from burnish.data.formats import Row
from burnish.data.rows import MESSAGE_COLUMNS, OTHER_ROLES, PROVENANCE, ROLES, DataError
from burnish.data.table_header import MAX_TITLE_LINES, SEPARATOR_DIRECTIVE, find_header
from burnish.data.text_files import (
    MAX_ROW_SIZE,
    NOT_UTF8,
    ReadOptions,
    RowTooLargeError,
    Unreadable,
    count_json_values,
    get_format,
    has_invalid_bytes,
    read_lines,
    validate_value_count,
)

_SAMPLE_LINES, _SAMPLE_SIZE = 2 * MAX_TITLE_LINES + 2, 2**20  # in which the header is found
_MAX_RECORD_LINES = 2**20
_MAX_REREADS = 20  # of each line on average, which keeps the time linear however many quotes are unclosed
_STRING_COLUMNS = ("text", "instruction", "input", "output", "system")
_OBJECT_LIST_COLUMNS = ("messages", "conversations", "functions")
_SPEAKERS = (*ROLES, *OTHER_ROLES, "human", "gpt", "chatgpt", "bot")
_OBJECT_LIST = re.compile(r"\s*\[\s*\{")
_SPEAKER_FIELD = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_SPEAKERS)})["']""", re.IGNORECASE)


class _LineBuffer:
    """Feeds `csv.reader`, and retains the lines of the current record so that they can be read again."""

    def __init__(self, file: TextIO) -> None:
        self._file, self.queue = file, deque[str]()
        self.record: list[str] = []
        self.line_number = 1  # of the record's first line
        self._record_size = self._reread_count = sample_size = 0
        for line in read_lines(file):
            self.queue.append(line)
            if len(self.queue) == _SAMPLE_LINES or (sample_size := sample_size + len(line)) > _SAMPLE_SIZE:
                break

    def start_record(self) -> None:
        self.line_number += len(self.record)
        self._record_size = 0
        self.record.clear()

    def feed_lines(self, delimiter: str) -> Iterator[str]:
        queue, record, readline = self.queue, self.record, self._file.readline
        while line := queue.popleft() if queue else readline(MAX_ROW_SIZE + 1):
            record.append(line)
            self._record_size += len(line)
            if self._record_size > _MAX_RECORD_LINES:  # the smallest limit
                self._validate_record_size(line, delimiter)
            yield line

    def _validate_record_size(self, line: str, delimiter: str) -> None:
        line_number = self.line_number + len(self.record) - 1
        if len(line) > MAX_ROW_SIZE:
            raise RowTooLargeError(line_number)
        validate_value_count(max(line.count(delimiter), count_json_values(line)), line_number)
        if self._record_size > MAX_ROW_SIZE or len(self.record) > _MAX_RECORD_LINES:
            raise csv.Error(f"a quote is not closed within {MAX_ROW_SIZE:,} characters or {_MAX_RECORD_LINES:,} lines")

    def get_text(self) -> str:
        return "".join(self.record).removesuffix("\n")

    def keep_first_line(self) -> None:
        """A quote that is never closed must not take the following rows with it."""
        self._reread_count += len(self.record) - 1
        if self._reread_count <= _MAX_REREADS * (self.line_number + len(self.record)):
            self.queue.extendleft(reversed(self.record[1:]))
            del self.record[1:]


class _Header:
    def __init__(self, names: list[str], delimiter: str, options: ReadOptions) -> None:
        self.names, self.delimiter = [name.strip() for name in names], delimiter
        self.width = max((index + 1 for index, name in enumerate(self.names) if name), default=0)
        # pandas gives the same names to columns without one, such as its index.
        self._columns = [name or f"Unnamed: {index}" for index, name in enumerate(self.names[: self.width])]
        self._unnamed = [column for column, name in zip(self._columns, self.names, strict=False) if not name]
        normalized_names = make_name_normalizer(options.own_columns)(self._columns)
        self._parsed_columns = [
            (column, name)
            for column, name in zip(self._columns, normalized_names, strict=True)
            if name not in _STRING_COLUMNS and not isinstance(options.features.get(column), Value)
        ]

    def fits(self, values: list[str]) -> bool:
        return len(values) == self.width or (len(values) > self.width and not "".join(values[self.width :]).strip())

    def is_repeated(self, values: list[str]) -> bool:
        """As in concatenated files. In a file of one column, such a line is an ordinary value."""
        if self.width < 2 or self.names[0] not in values[0]:
            return False
        return [value.strip("\ufeff \t") for value in values] == self.names

    def make_row(self, values: list[str]) -> Row:
        if not self.fits(values):
            columns, advice = ", ".join(self._columns), f"text with {self.delimiter!r} or a line break needs quotes"
            raise DataError(f"{len(values)} cells for {self.width} columns ({columns:.80}); {advice}")
        row: Row = {column: value or None for column, value in zip(self._columns, values, strict=False)}
        for column in self._unnamed:
            if row[column] is None:
                del row[column]
        if row.get(PROVENANCE):
            return cells.decode_row(row)
        for column, name in self._parsed_columns:
            if (value := row.get(column)) and ("[" in value or name in LIST_COLUMNS):
                row[column] = _parse_cell(value, name)
        return row

    def has_merged_rows(self, lines: list[str]) -> bool:
        """Whether the lines of one TSV record are also valid as separate rows, with their quotes as plain text."""
        if self.width < 2 or len(lines) < 2 or not all(self.fits(lines[index].split("\t")) for index in (-1, 0)):
            return False
        rows = (line.split("\t") for line in lines[1:])
        return any(row[0].strip() and self.fits(row) for row in rows)  # an empty first cell is more likely indentation


def read_table_rows(file: TextIO, path: Path, options: ReadOptions) -> Iterator[tuple[str, Any, str]]:
    """Each record's location, its row or `Unreadable`, and its text."""
    csv.field_size_limit(2**31 - 1)
    lines = _LineBuffer(file)
    if lines.queue and has_invalid_bytes(lines.queue[0]):
        raise DataError(f"{path}, line 1: {NOT_UTF8}.")
    default_delimiter = "\t" if get_format(path) == ".tsv" else ","
    header_index, delimiter = find_header(list(lines.queue), options.own_columns, options.delimiter, default_delimiter)
    for line in islice(lines.feed_lines(delimiter), header_index):
        text = line.removesuffix("\n")
        if text.strip(f'{delimiter} \t"') and not SEPARATOR_DIRECTIVE.fullmatch(text):
            cause = f"it is above the header, which is line {header_index + 1}"
            yield f"line {lines.line_number}", Unreadable(cause, text, is_header=True), text
        lines.start_record()
    if lines.queue:
        yield from _TableReader(lines, path, delimiter, options).read_rows()


class _TableReader:
    def __init__(self, lines: _LineBuffer, path: Path, delimiter: str, options: ReadOptions) -> None:
        self._lines, self._delimiter = lines, delimiter
        self._skips_spaces = f"{delimiter} " in lines.queue[0]
        # Many programs write TSV without quoting. One that quotes the header does quote.
        self._may_be_unquoted = delimiter == "\t" and not lines.queue[0].startswith('"')
        self._reader = self._make_reader()
        try:
            names = next(self._reader)
            if has_invalid_bytes("".join(names)):
                raise DataError(NOT_UTF8)
            self._header = _Header(names, delimiter, options)
        except (csv.Error, DataError) as error:
            raise DataError(f"{path}, line {lines.line_number}: {error}.") from None

    def _make_reader(self) -> Iterator[list[str]]:
        lines = self._lines.feed_lines(self._delimiter)
        return csv.reader(lines, delimiter=self._delimiter, skipinitialspace=self._skips_spaces, strict=True)

    def read_rows(self) -> Iterator[tuple[str, Any, str]]:
        lines, header = self._lines, self._header
        while True:
            lines.start_record()
            row: Row | Unreadable
            try:
                if (values := self._read_values()) is None:
                    return
                if self._may_be_unquoted and header.has_merged_rows(lines.record):
                    yield from self._report_merged_rows()
                    continue
                if not any(map(str.strip, values)):
                    continue
                if header.is_repeated(values):
                    row = Unreadable("it repeats the header", lines.get_text(), is_header=True)
                else:
                    row = header.make_row(values)
            except DataError as error:
                row = Unreadable(str(error), lines.get_text())
            yield f"line {lines.line_number}", row, lines.get_text()

    def _read_values(self) -> list[str] | None:
        """None at the end of the file."""
        lines, header = self._lines, self._header
        try:
            values = next(self._reader, None)
            if not (self._may_be_unquoted and values and not header.fits(values)):
                return values
            cause = None
        except csv.Error as error:
            self._reader, cause = self._make_reader(), str(error)
        literal_values = lines.record[0].removesuffix("\n").split(self._delimiter)
        is_literal = self._may_be_unquoted and header.fits(literal_values)
        if is_literal or cause:
            lines.keep_first_line()
        if is_literal and len(lines.record) == 1:
            return literal_values
        if cause:
            raise DataError(f"{cause}; a quote inside a quoted cell is written twice")
        return values

    def _report_merged_rows(self) -> Iterator[tuple[str, Any, str]]:
        start, record = self._lines.line_number, self._lines.record
        cause = (
            f"lines {start} to {start + len(record) - 1} are either one row with a quoted cell, or several rows with "
            "stray quotes. Remove the stray quotes, or quote the column names to confirm that the file uses quoting"
        )
        for line_number, line in enumerate(record, start):
            if line.strip():
                yield f"line {line_number}", Unreadable(cause, line.removesuffix("\n")), line


def _parse_cell(cell: str, column: str) -> Any:
    """A cell is a string, unless it holds messages, or a list in a column of lists."""
    is_list = column in LIST_COLUMNS and (cell.lstrip()[:1] in ("[", "(") or column == "input_ids")
    is_required = is_list or (column in _OBJECT_LIST_COLUMNS and bool(_OBJECT_LIST.match(cell)))
    if not (is_required or (_OBJECT_LIST.match(cell) and _SPEAKER_FIELD.search(cell))):
        return cell
    try:
        value = cells.parse_literal(cell)
    except ValueError as error:
        # Text that continues after the list, as an answer that quotes messages may, is not a damaged list.
        if is_required or (column in MESSAGE_COLUMNS and (cell.rstrip().endswith("]") or "}]" not in cell)):
            raise DataError(f"`{column}` looks like a list, but {error}") from None
        return cell
    return value if is_required or any(map(_is_message, value)) else cell


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    speaker, content_keys = (
        (item["role"], {"content", "tool_calls"}) if "role" in item else (item.get("from"), {"value"})
    )
    return str(speaker).lower() in _SPEAKERS and not content_keys.isdisjoint(item)

"""Read the rows of a text file one at a time, continuing after those that are invalid."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from datasets import ClassLabel, Value

from burnish.data.columns import make_name_normalizer
from burnish.data.formats import Row
from burnish.data.json_reader import TOO_DEEP, read_json_rows
from burnish.data.rows import SOURCE, DataError, truth
from burnish.data.tables import read_table_rows
from burnish.data.text_files import (
    JSON_SUFFIXES,
    NOT_UTF8,
    TABLE_SUFFIXES,
    ReadOptions,
    Unreadable,
    has_invalid_bytes,
    open_text,
    read_lines,
    require_format,
)

_MAX_DEPTH = 100
_ESCAPED_SURROGATE = re.compile(r"\\u[dD]")


def read_records(path: Path, options: ReadOptions) -> Iterator[tuple[str, Row | Unreadable, int]]:
    """Each row with its location and its size in characters. Raises `DataError` only if reading cannot continue."""
    suffix, validator = require_format(path), _RowValidator(options)
    with open_text(path, options.encoding) as file:
        if suffix in JSON_SUFFIXES:
            records = read_json_rows(file, path, options.json_field)
        else:
            records = read_table_rows(file, path, options) if suffix in TABLE_SUFFIXES else _read_text_rows(file)
        for location, row, text in records:
            yield location, validator.validate(row, text), len(text)


def _read_text_rows(file: TextIO) -> Iterator[tuple[str, Any, str]]:
    for line_number, line in enumerate(read_lines(file), 1):
        text = line.removesuffix("\n").removeprefix("\ufeff")  # concatenated files have a byte-order mark for each
        if text and not text.isspace():
            yield f"line {line_number}", {"text": text}, text


class _RowValidator:
    def __init__(self, options: ReadOptions) -> None:
        self._normalize_names = lru_cache(256)(make_name_normalizer(options.own_columns))
        self._features = options.features

    def validate(self, row: Any, text: str) -> Row | Unreadable:
        if has_invalid_bytes(text):
            printable = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
            return Unreadable(NOT_UTF8, printable)
        if type(row) is not dict:
            is_reported = isinstance(row, Unreadable)
            return row if is_reported else Unreadable(f"a row must be a JSON object, but this is {row!r:.60}", text)
        try:
            if text.count("[") + text.count("{") > _MAX_DEPTH:
                _validate_depth(row)
            if _ESCAPED_SURROGATE.search(text):
                _validate_surrogates(row)
            if SOURCE in row and not isinstance(row[SOURCE], str | None):
                raise DataError(f"the column name `{SOURCE}` is reserved for a row's location. Rename that column")
            if self._features:
                row = {name: _cast_value(value, name, self._features) for name, value in row.items()}
            names = tuple(row)
            normalized_names = self._normalize_names(names)
        except DataError as error:
            return Unreadable(str(error), text)
        return row if normalized_names == names else dict(zip(normalized_names, row.values(), strict=True))


def _validate_depth(row: Row) -> None:
    level: list[Any] = [row]
    for _ in range(_MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise DataError(TOO_DEEP)


def _validate_surrogates(row: Row) -> None:
    for name, value in row.items():
        if has_invalid_bytes(name + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))):
            raise DataError(f"`{name.encode(errors='replace').decode()}` has half of a surrogate pair")


def _parse_integer(text: str) -> int:
    return int(text.strip().removesuffix(".0"))  # pandas writes 7.0 in a column that has nulls


def _cast_value(value: Any, name: str, features: Mapping[str, Any]) -> Any:
    """Apply the scalar type that a dataset card declares."""
    feature = features.get(name)
    if value is None or not isinstance(feature, Value | ClassLabel):
        return value
    if "string" in feature.dtype:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    if feature.dtype == "bool":
        return truth(value, name)
    if isinstance(feature, ClassLabel) and value in feature.names:
        return feature.str2int(value)
    parsers: dict[str, Callable[[str], Any]] = {"int": _parse_integer, "uint": _parse_integer, "float": float}
    try:
        return parsers.get(feature.dtype.rstrip("0123456789"), str)(value)
    except ValueError:
        raise DataError(f"the dataset card declares `{name}` as {feature.dtype}, but it is {value!r:.80}") from None

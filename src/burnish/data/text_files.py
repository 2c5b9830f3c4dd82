"""File formats by suffix, and text input with the size limits that all readers share."""

import gzip
import io
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from burnish.data.rows import DataError

JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
TEXT_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet")
GZIP_SUFFIX = ".gz"

MAX_ROW_SIZE = 2**26  # characters
MAX_ROW_VALUES = 2**22  # a parsed value takes far more memory than its text
MAX_GZIP_RATIO = 200  # text compresses 3 to 10 times, and a run of one character 1,000 times
NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8"

_UNCHECKED_GZIP_SIZE = 2**22  # decompressed bytes
_PROBED_GZIP_SIZE = 2**18  # compressed bytes


@dataclass(frozen=True)
class ReadOptions:
    """`own_columns` are matched in any case, like the standard columns. A dataset card sets the other fields."""

    own_columns: tuple[str, ...] = ()
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    json_field: str | None = None  # the key of the list of rows
    features: Mapping[str, Any] = field(default_factory=dict)


class Unreadable(NamedTuple):
    """Text in a file that is not a row. Reading continues after it."""

    cause: str
    text: str
    is_header: bool = False  # a title or a repeated header, which is not an error


class RowTooLargeError(Exception):
    """Ends the read, as skipping the row could take unbounded time. The message starts with the location."""

    def __init__(self, line_number: int, excess: str = f"{MAX_ROW_SIZE:,} characters") -> None:
        super().__init__(f"line {line_number}: the row has more than {excess}, which is the limit")


def get_format(path: Path) -> str | None:
    """The lowercase suffix without `.gz`, or None if no reader accepts the file."""
    is_compressed = path.suffix.lower() == GZIP_SUFFIX
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    return suffix if suffix in (TEXT_SUFFIXES if is_compressed else SUFFIXES) else None


def require_format(path: Path) -> str:
    if (suffix := get_format(path)) is None:
        accepted = f"{', '.join(TEXT_SUFFIXES)} (each also with {GZIP_SUFFIX}) or .parquet"
        raise DataError(f"{path}: cannot read this kind of file. Use one of: {accepted}.")
    return suffix


def validate_value_count(value_count: int, line_number: int) -> None:
    if value_count > MAX_ROW_VALUES:
        raise RowTooLargeError(line_number, f"{MAX_ROW_VALUES:,} values")


def count_json_values(text: str) -> int:
    """An upper bound, since it includes punctuation inside strings."""
    return text.count(",") + text.count("[") + text.count("{")


def read_lines(file: TextIO) -> Iterator[str]:
    line_number = 1
    while line := file.readline(MAX_ROW_SIZE + 1):
        if len(line) > MAX_ROW_SIZE:
            raise RowTooLargeError(line_number)
        yield line
        line_number += 1


class _GzipRatioError(Exception):
    pass


class _BoundedGzipFile(gzip.GzipFile):
    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        if self.tell() > max(_UNCHECKED_GZIP_SIZE, MAX_GZIP_RATIO * self._get_compressed_offset()):
            raise _GzipRatioError
        return data

    def validate_start(self) -> None:
        """Decompressing is much faster than parsing, so this rejects a gzip bomb sooner than reading its rows does."""
        while self._get_compressed_offset() <= _PROBED_GZIP_SIZE and self.read1(2**20):
            pass
        self.seek(0)

    def _get_compressed_offset(self) -> int:
        return self.fileobj.tell()  # type: ignore[union-attr]


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Invalid bytes become lone surrogates, so that an error can name their row."""
    try:
        binary: Any
        with _BoundedGzipFile(path) if path.suffix.lower() == GZIP_SUFFIX else path.open("rb") as binary:
            if isinstance(binary, _BoundedGzipFile):
                binary.validate_start()
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape") as file:
                yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: this is not a complete gzip file ({error}).") from None
    except _GzipRatioError:
        limit = f"{MAX_GZIP_RATIO} times its size, which is the limit for gzip"
        raise DataError(f"{path} expands to more than {limit}. If that is expected, decompress it first.") from None
    except RowTooLargeError as error:
        raise DataError(f"{path}, {error}.") from None


def has_invalid_bytes(text: str) -> bool:
    try:
        return not (text.isascii() or text.encode())
    except UnicodeEncodeError:
        return True

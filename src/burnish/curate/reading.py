"""Rows from files, folders, the Hub and Python, one at a time and with their values exact."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, Features, IterableDataset

from burnish.curate.items import Item
from burnish.curate.options import SourceOptions
from burnish.data.arrow_types import decode_storage
from burnish.data.files import get_parquet_names, translate_parquet_errors
from burnish.data.formats import Row
from burnish.data.records import read_records
from burnish.data.rows import SOURCE, DataError, plain_row
from burnish.data.sources import check_exists, find_text_files, load_named
from burnish.data.text_files import TABLE_SUFFIXES, ReadOptions, Unreadable, get_format, require_format
from burnish.declare import check

_BATCH = 256  # rows out of Arrow at once


class Source:
    """A path, a Hub id, a dataset, or any other iterable of rows."""

    def __init__(self, data: Any, options: SourceOptions | None = None, own_columns: Collection[str] = ()) -> None:
        is_named = isinstance(data, str | os.PathLike)
        check(
            not isinstance(data, Mapping), "The data is a dictionary. Pick one of its splits, or pass a list of rows."
        )
        check(is_named or isinstance(data, Iterable), f"The data must be a path, a dataset or rows, not {type(data)}.")
        self.name = os.fspath(data) if is_named else "dataset"
        self.path = Path(data).expanduser() if is_named else None
        self._rows: Any = None if is_named else data
        self._text_paths: dict[Path, str] | None = None  # with their names in locations
        self._read_options = ReadOptions(tuple(own_columns))
        self._parquet_names: dict[str, str] | None = None
        self._features: dict[str, Any] = {}
        if self.path:
            self._open_path(self.path, options or SourceOptions(), own_columns)
        is_transformed = isinstance(self._rows, Dataset) and self._rows.format["type"] == "custom"
        check(not is_transformed, "The dataset has a transform. Apply it with `map` first.")
        self._features |= getattr(self._rows, "features", None) or {}

    def _open_path(self, path: Path, options: SourceOptions, own_columns: Collection[str]) -> None:
        check_exists(self.name)
        if path.is_file() and require_format(path) == ".parquet":
            schema = self._open_parquet().schema_arrow
            self._parquet_names = get_parquet_names(schema, self.name, own_columns)
            self._features = dict(Features.from_arrow_schema(schema))
        elif path.is_file():
            self._text_paths = {path: self.name}
        elif "[" not in options.split and (
            files := find_text_files(self.name, own_columns, name=options.dataset_config)
        ):
            self._text_paths = {path: str(path) for path in files.get_paths(options.split)}
            self._read_options = files.options
        else:
            self._rows = load_named(self.name, options.split, False, own_columns, name=options.dataset_config)

    @property
    def features(self) -> dict[str, Any]:
        """The Arrow types of its columns, if it has any."""
        return {name: feature for name, feature in self._rename(self._features).items() if name != SOURCE}

    def __iter__(self) -> Iterator[Item | tuple[str, Unreadable]]:
        """What is not a row comes with its location."""
        for location, row in self._read_located_rows():
            try:
                yield (location, row) if isinstance(row, Unreadable) else Item.read(dict(row), location)
            except DataError as error:
                yield location, Unreadable(str(error), json.dumps(row, ensure_ascii=False, default=repr))

    def whole(self) -> Iterator[Item]:
        """For data that is only consulted, and so has no file for dropped rows."""
        for item in self:
            if isinstance(item, Item):
                yield item
            elif not item[1].is_header:
                raise DataError(f"{item[0]}: {item[1].cause}.")

    def _read_located_rows(self) -> Iterator[tuple[str, Row | Unreadable]]:
        if self._text_paths is None:
            yield from ((f"{self.name}, row {index}", row) for index, row in enumerate(self._read_rows()))
            return
        for path, name in self._text_paths.items():
            is_table = get_format(path) in TABLE_SUFFIXES  # its empty cells are no values
            for location, row, _ in read_records(path, self._read_options):
                yield f"{name}, {location}", _without_nulls(row) if is_table and isinstance(row, dict) else row

    def _read_rows(self) -> Iterator[Any]:
        rows, features = self._rows, self._features
        if rows is None or isinstance(rows, Dataset):
            try:
                tables = (
                    self._open_parquet().iter_batches(_BATCH)
                    if rows is None
                    else rows.with_format("arrow").iter(_BATCH)
                )
                yield from (
                    self._rename(decode_storage(row, features)) for table in tables for row in table.to_pylist()
                )
            except pa.ArrowException as error:
                raise DataError(f"{self.name} cannot be read ({error}).") from None
        elif isinstance(rows, IterableDataset):
            yield from (plain_row(row, features) for row in rows.with_format(None))
        else:
            yield from map(_checked, rows)

    def _rename(self, row: Row) -> Row:
        names = self._parquet_names
        return {names[name]: value for name, value in row.items()} if names else row

    def _open_parquet(self) -> Any:
        with translate_parquet_errors(self.name):
            return pq.ParquetFile(self.path)


def _checked(row: Any) -> Any:
    """Of a row from Python, which no file's format has checked."""
    if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
        return Unreadable("a row must be a dictionary, with text for keys", ascii(row))
    try:
        json.dumps(dict(row), ensure_ascii=False, skipkeys=True, default=lambda _: None).encode()
    except (ValueError, RecursionError):
        return Unreadable("it has half of a surrogate pair, or holds itself", ascii(row))
    return row


def _without_nulls(row: Row) -> Row:
    return {name: value for name, value in row.items() if value is not None}

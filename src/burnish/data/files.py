"""Read local files into a dataset or a stream with their values unchanged, and record each row's location.

`datasets.load_dataset` would infer types, so that `007` became 7, `NA` a null and `2024-01-01` a timestamp. Here a
column of strings is a string column, and any other column holds JSON.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Value, config
from datasets.fingerprint import Hasher
from datasets.iterable_dataset import ArrowExamplesIterable
from filelock import FileLock

from burnish.data.arrow_types import JSON, encode_json, encode_json_array
from burnish.data.columns import make_name_normalizer
from burnish.data.formats import Row
from burnish.data.records import read_records
from burnish.data.rows import SOURCE, DataError
from burnish.data.text_files import ReadOptions, Unreadable, require_format
from burnish.disk import replacing

logger = logging.getLogger(__name__)

MAX_COLUMNS = 4096
_MAX_MEMORY_BYTES = 2**25  # more is cached on disk, and a stream takes its columns from this much
_BATCH_ROWS, _BATCH_SIZE = 1000, 2**22  # characters
_SCANNED_ROWS = 16  # of each file of a stream beyond `_MAX_MEMORY_BYTES`
_CACHE_VERSION = 1  # increment it when a file would be read differently


def read_file(path: Path, own_columns: Collection[str] = (), streaming: bool = False) -> Any:
    """Known column names, and `own_columns`, are recognized in any case."""
    if require_format(path) == ".parquet":
        return _read_parquet(path, own_columns, streaming)
    return read_text_files([path], ReadOptions(tuple(own_columns)), streaming)


def read_text_files(paths: Sequence[Path], options: ReadOptions, streaming: bool) -> Any:
    """The rows of all `paths`, as one dataset or stream."""
    if streaming:
        features = _scan_features(paths, options)
        return _make_stream(partial(_stream_tables, options=options, features=features), paths, features)
    key = [_CACHE_VERSION, options, [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]]
    cache_path = Path(config.HF_DATASETS_CACHE, "burnish", f"{Hasher.hash([Path.cwd(), key])}.arrow")
    if cache_path.exists():
        return Dataset.from_file(str(cache_path))
    tables, byte_count, schema = list[pa.Table](), 0, _Schema()
    remaining_tables = (schema.add(table) for path in paths for table in _read_tables(path, options))
    for table in remaining_tables:
        tables.append(table)
        if (byte_count := byte_count + table.nbytes) > _MAX_MEMORY_BYTES:
            _write_cache(chain(tables, remaining_tables), schema, cache_path)
            return Dataset.from_file(str(cache_path))
    features = schema.get_features(paths[0], null_feature=Value("string"))
    table = pa.concat_tables(_cast_table(table, features) for table in tables)
    return Dataset(table, info=DatasetInfo(features=features))


def _read_tables(path: Path, options: ReadOptions, batch_rows: int = _BATCH_ROWS) -> Iterator[pa.Table]:
    """Each table has the columns of its own rows."""
    rows, batch_size, prefix = list[Row](), 0, f"{path}, "
    for location, row, size in read_records(path, options):
        if isinstance(row, Unreadable):
            if not row.is_header:
                raise DataError(f"{prefix}{location}: {row.cause}.")
            _warn_once(f"{prefix}{location} is not read as a row, because {row.cause}: {row.text!r:.80}")
            continue
        # JSON is held as bytes, since a batch of parsed values would keep the garbage collector busy.
        for name, value in row.items():
            if type(value) is not str and value is not None:
                row[name] = encode_json(value).encode()
        row[SOURCE] = row.get(SOURCE) or prefix + location
        rows.append(row)
        if (batch_size := batch_size + size) >= _BATCH_SIZE or len(rows) == batch_rows:
            yield _build_table(rows)
            rows, batch_size = [], 0
    if rows:
        yield _build_table(rows)


@lru_cache(1024)
def _warn_once(message: str) -> None:
    """A stream is read many times."""
    logger.warning("%s", message)


def _validate_column_count(column_count: int, source: object) -> None:
    if column_count > MAX_COLUMNS:
        raise DataError(f"{source}: the rows up to here have more than {MAX_COLUMNS:,} columns, which is the limit.")


def _build_table(rows: list[Row]) -> pa.Table:
    names, arrays = dict.fromkeys(chain([SOURCE], *rows)), {}
    _validate_column_count(len(names) - 1, rows[-1][SOURCE])
    for name in names:
        values = [row.get(name) for row in rows]
        if bytes in map(type, values):
            values = [encode_json(value) if type(value) is str else value for value in values]
            arrays[name] = pa.array(values, JSON.pa_type)
        else:
            arrays[name] = pa.array(values)
    return pa.table(arrays)


class _Schema:
    """The union of the columns of many tables. A column widens from null to string to JSON."""

    def __init__(self) -> None:
        self._types: dict[str, pa.DataType] = {}

    def add(self, table: pa.Table) -> pa.Table:
        for column in table.schema:
            if column.type == JSON.pa_type or self._types.get(column.name, pa.null()) == pa.null():
                self._types[column.name] = column.type
        _validate_column_count(len(self._types) - 1, table[SOURCE][-1])
        return table

    def get_features(self, path: Path, null_feature: Any) -> Features:
        if not self._types:
            raise DataError(f"{path} has no rows.")
        features = {pa.null(): null_feature, pa.string(): Value("string")}
        return Features(
            {name: JSON if dtype == JSON.pa_type else features[dtype] for name, dtype in self._types.items()}
        )


def _cast_table(table: pa.Table, features: Features) -> pa.Table:
    arrays, present = {}, set(table.column_names)
    for name, feature in features.items():
        if name not in present or table[name].type == pa.null():
            arrays[name] = pa.nulls(len(table), feature.pa_type)
        else:
            column = table[name]
            arrays[name] = column if column.type == feature.pa_type else encode_json_array(column.to_pylist())
    return pa.table(arrays)


def _write_cache(tables: Iterable[pa.Table], schema: _Schema, path: Path) -> None:
    """In two passes, since `schema` is complete only after the last table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryFile(dir=path.parent) as spool:
        if path.exists():  # another rank wrote it
            return
        offsets = []
        for table in tables:
            offsets.append(spool.tell())
            with pa.ipc.new_stream(spool, table.schema) as writer:
                writer.write_table(table)
        features = schema.get_features(path, null_feature=Value("string"))
        with replacing(path) as temporary_path, pa.OSFile(str(temporary_path), "wb") as file:
            writer = pa.ipc.new_stream(file, features.arrow_schema)
            for offset in offsets:
                spool.seek(offset)
                writer.write_table(_cast_table(pa.ipc.open_stream(spool).read_all(), features))
            writer.close()


# Streams


def _make_stream(read_tables: Callable[[Path], Iterator[pa.Table]], paths: Sequence[Path], features: Features) -> Any:
    """Each file is a shard. `IterableDataset.from_generator` would encode the JSON again, which changes some values."""
    iterable = ArrowExamplesIterable(partial(_generate_tables, read_tables), {"paths": list(paths)})
    return IterableDataset(iterable, info=DatasetInfo(features=features))


def _generate_tables(read_tables: Callable[[Path], Iterator[pa.Table]], paths: list[Path]) -> Iterator[Any]:
    return enumerate(table for path in paths for table in read_tables(path))


def _scan_features(paths: Sequence[Path], options: ReadOptions) -> Features:
    schema, byte_count = _Schema(), 0
    for path in paths:
        for table in _read_tables(path, options, _SCANNED_ROWS if byte_count > _MAX_MEMORY_BYTES else _BATCH_ROWS):
            if (byte_count := byte_count + schema.add(table).nbytes) > _MAX_MEMORY_BYTES:
                break
    return schema.get_features(paths[0], null_feature=JSON)


def _stream_tables(path: Path, options: ReadOptions, features: Features) -> Iterator[pa.Table]:
    for table in _read_tables(path, options):
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_new = name not in features
            if column.type != pa.null() and (is_new or JSON.pa_type == column.type != features[name].pa_type):
                index = next(
                    index
                    for index, text in enumerate(column.to_pylist())
                    if text is not None and (is_new or not isinstance(json.loads(text), str))
                )
                problem = "is absent from" if is_new else "is not a string, unlike in"
                raise DataError(
                    f"{table[SOURCE][index]}: `{name}` {problem} the first rows, which set the columns of a stream. "
                    "Move this row to the top of its file, or turn off `dataset_streaming`."
                )
        yield _cast_table(table, features)


# Parquet


@contextmanager
def translate_parquet_errors(path: object) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise DataError(f"{path}: this is not a whole Parquet file ({error}).") from None


def get_parquet_names(schema: pa.Schema, path: object, own_columns: Collection[str]) -> dict[str, str]:
    """The normalized name of each column."""
    try:
        return dict(zip(schema.names, make_name_normalizer(own_columns)(schema.names), strict=True))
    except DataError as error:
        raise DataError(f"{path}: {error}.") from None


def _read_parquet(path: Path, own_columns: Collection[str], streaming: bool) -> Any:
    with translate_parquet_errors(path), pq.ParquetFile(path) as file:
        if not file.metadata.num_rows:
            raise DataError(f"{path} has no rows.")
        names = get_parquet_names(file.schema_arrow, path, own_columns)
        features = Features(
            {names[name]: value for name, value in Features.from_arrow_schema(file.schema_arrow).items()}
        )
        features.setdefault(SOURCE, Value("string"))
        if streaming:
            return _make_stream(partial(_stream_parquet, names=names), [path], features)
        return Dataset(_add_locations(file.read(), path, names, 0), info=DatasetInfo(features=features))


def _stream_parquet(path: Path, names: dict[str, str]) -> Iterator[pa.Table]:
    start = 0
    with translate_parquet_errors(path), pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS):
            yield _add_locations(pa.table(batch), path, names, start)
            start += len(batch)


def _add_locations(table: pa.Table, path: Path, names: dict[str, str], start: int) -> pa.Table:
    arrays = {new_name: table[name] for name, new_name in names.items()}
    arrays.setdefault(SOURCE, pa.array([f"{path}, row {index}" for index in range(start, start + len(table))]))
    return pa.table(arrays)

"""Write rows as JSON, CSV, Parquet or Arrow, so that they read back as they were."""

import csv
import datetime
import decimal
import gzip
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, Json, List, Value

from burnish.curate.items import Spool, batched
from burnish.data.arrow_types import MIXED, UNKNOWN, make_feature, widen_shape
from burnish.data.cells import encode_row, escape_formula
from burnish.data.formats import Row
from burnish.data.rows import PROVENANCE, SCORES, DataError
from burnish.data.text_files import GZIP_SUFFIX, TABLE_SUFFIXES, get_format

_ROWS_IN_A_GROUP = 1000


def _as_text(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds {type(value).__name__}, which JSON cannot. Write a Parquet file from a dataset")


to_json = json.JSONEncoder(ensure_ascii=False, default=_as_text).encode


def _each(rows: Iterable[Row], write: Callable[[Row], Any]) -> Iterator[Any]:
    for row in rows:
        try:
            yield write(row)
        except TypeError as error:
            raise DataError(f"{row[PROVENANCE]['source']}: {error}.") from None


def write_rows(rows: Iterable[Row], path: Path, features: Mapping[str, Any]) -> None:
    """In the format of the path's suffix. `features` has the types of some columns, once all rows have come."""
    suffix = get_format(path)
    if suffix == ".parquet" or path.suffix == ".arrow":
        return _write_table(rows, path, features)
    open_file: Any = partial(gzip.open, compresslevel=6) if path.suffix.lower() == GZIP_SUFFIX else open
    with open_file(path, "wt", encoding="utf-8", newline="") as file:
        if suffix in TABLE_SUFFIXES:
            _write_cells(rows, file, path.parent, "," if suffix == ".csv" else "\t")
        elif suffix == ".json":
            file.write("[")
            file.writelines(f"{',' * (at > 0)}\n{line}" for at, line in enumerate(_each(rows, to_json)))
            file.write("\n]\n")
        else:
            file.writelines(line + "\n" for line in _each(rows, to_json))


def _own_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == PROVENANCE, name == SCORES))


def _write_cells(rows: Iterable[Row], file: Any, folder: Path, delimiter: str) -> None:
    with Spool[dict[str, str]](folder) as spool:
        names: dict[str, str] = {}
        for cells in _each(rows, lambda row: encode_row(row, to_json)):
            spool.append(cells)
            names |= cells
        # All are quoted, so that no spreadsheet's other delimiter can begin a cell inside one.
        writer, header = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL), _own_last(names)
        file.write("\ufeff")  # or Excel would not take it for UTF-8
        writer.writerow(map(escape_formula, header))
        writer.writerows([cells.get(name, "") for name in header] for cells in spool)


def _has_json(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_json, feature.values()))
    return isinstance(feature, Json) or (hasattr(feature, "feature") and _has_json(feature.feature))


def _json_feature(texts: Iterable[str]) -> Any:
    """`datasets` decodes it, unless that would change a value, as it does 0.3. The trainers read both kinds."""
    try:
        return Json(decode=all(to_json(Json().decode_example(text)) == text for text in texts))
    except ValueError:
        return Json(decode=False)


def _write_table(rows: Iterable[Row], path: Path, given: Mapping[str, Any]) -> None:
    with Spool[Row](path.parent) as spool:
        shapes: dict[str, Any] = {}
        scores, marks = dict[str, Any](), dict[str, Any]()
        for row in rows:
            spool.append(row)
            scores |= row.get(SCORES, {})
            marks |= row[PROVENANCE].get("model_made", {})
            for name, value in row.items():
                shape = shapes.get(name, UNKNOWN)
                shapes[name] = shape if value is None else widen_shape(shape, value)

        def as_json(name: str, some: Iterable[Row]) -> Iterator[str | None]:
            return _each(some, lambda row: None if row.get(name) is None else to_json(row[name]))

        kept = {name: each for name, each in given.items() if not _has_json(each)}
        # These two can do with nulls for the keys that a row lacks, and so are never JSON.
        made = {"model_made": dict.fromkeys(marks, Value("string"))} if marks else {}
        kept[PROVENANCE] = {"source": Value("string"), "steps": List(Value("string")), **made}
        kept[SCORES] = dict.fromkeys(scores, Value("float64")) or None
        features = {}
        for name in _own_last(dict.fromkeys([*shapes, *(name for name in kept if kept[name] is not None)])):
            if kept.get(name) is not None:
                features[name] = kept[name]
            elif shapes[name] == MIXED:
                features[name] = _json_feature(filter(None, as_json(name, spool)))
            else:
                features[name] = make_feature(shapes[name])

        schema = Features(features).arrow_schema
        with (pq.ParquetWriter if path.suffix.lower() == ".parquet" else pa.ipc.new_stream)(
            str(path), schema
        ) as writer:
            for batch in batched(spool, _ROWS_IN_A_GROUP):
                columns = {
                    name: list(as_json(name, batch)) if isinstance(feature, Json) else [row.get(name) for row in batch]
                    for name, feature in features.items()
                }
                writer.write_table(pa.table(columns, schema=schema))

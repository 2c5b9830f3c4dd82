"""Rename, extract and align the columns of datasets and streams."""

import json
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features, Json, Value, concatenate_datasets

from burnish.data.arrow_types import (
    JSON,
    MIXED,
    UNKNOWN,
    decode_storage,
    encode_json_array,
    make_feature,
    widen_shape,
)
from burnish.data.columns import ColumnPath
from burnish.data.formats import Row, column_names
from burnish.data.rows import IMAGE_COLUMNS, SOURCE, DataError, decoded_row

_BATCH_ROWS = 1000

_Paths = Mapping[str, ColumnPath]  # the source of each output column


def map_columns(dataset: Any, renames: Mapping[str, str], source: str) -> Any:
    """`renames` maps each new name to a column, which is renamed, or to a nested value, which is copied."""
    if not renames:
        return dataset
    columns, paths = column_names(dataset), dict[str, ColumnPath]()
    for new_name, old_name in renames.items():
        if (path := ColumnPath.resolve(old_name, columns)) is None:
            available = ", ".join(name for name in columns if name != SOURCE)
            raise DataError(f"{source} has no column `{old_name}`. Its columns are: {available}.")
        paths[new_name] = path
    renamed = {path.column for path in paths.values() if not path.keys}
    if dataset.features is None:  # a stream from the Hub, whose rows may differ in their columns
        mapped = dataset.map(partial(_map_row, paths=paths), remove_columns=list(renamed - paths.keys()))
    else:
        unchanged = {name: ColumnPath(name) for name in columns if name not in renamed}
        features = {name: _get_feature(dataset.features, path) for name, path in (unchanged | paths).items()}
        mapped = _project_columns(dataset, unchanged | paths, features)
    for new_name in (name for name, path in paths.items() if path.keys):
        rows = mapped.select_columns([new_name])
        if all(row[new_name] is None for row in (rows if isinstance(rows, Dataset) else rows.take(_BATCH_ROWS))):
            raise DataError(f"{source} has no value at `{renames[new_name]}`. Check its keys.")
    return mapped


def concatenate_aligned(parts: Sequence[Any]) -> Any:
    """A column whose type differs among `parts`, as a file's messages do from the Hub's, becomes JSON in all."""
    features: dict[str, Any] = {}
    for name, feature in (item for part in parts for item in (part.features or {}).items()):
        if features.setdefault(name, feature) != feature and name not in IMAGE_COLUMNS:
            features[name] = JSON
    aligned = []
    for part in parts:
        target = {name: JSON if features[name] == JSON else value for name, value in (part.features or {}).items()}
        is_aligned = target == (part.features or {})
        aligned.append(
            part if is_aligned else _project_columns(part, {name: ColumnPath(name) for name in target}, target)
        )
    return concatenate_datasets(aligned) if len(aligned) > 1 else aligned[0]


def decode_json_columns(dataset: Any) -> Any:
    """For a script, which reads rows itself: no `_source`, and Python values in place of JSON text."""
    features = dataset.features
    if not isinstance(dataset, Dataset):
        return dataset.map(partial(decoded_row, features=features)).remove_columns([SOURCE])
    dataset = dataset.remove_columns(SOURCE)
    if not dataset.cache_files:
        return Dataset.from_list([decoded_row(row, features) for row in dataset], on_mixed_types="use_json")
    decoded_features = dataset.features.copy()
    for name in (name for name, feature in features.items() if feature == JSON):
        texts = (text for batch in dataset.select_columns([name]).iter(_BATCH_ROWS) for text in batch[name] if text)
        shape = reduce(widen_shape, map(json.loads, texts), UNKNOWN)
        decoded_features[name] = Json() if shape == MIXED else make_feature(shape)
    return _map_tables(dataset, partial(_decode_table, features=decoded_features), decoded_features)


def _decode_table(table: pa.Table, features: Features) -> pa.Table:
    arrays = {name: table[name] for name in features}
    for name, feature in features.items():
        if table[name].type == JSON.pa_type and not isinstance(feature, Json):
            values = [decode_storage(text, JSON) for text in table[name].to_pylist()]
            arrays[name] = pa.array(values, features.arrow_schema.field(name).type)
    return pa.table(arrays)


def _map_row(row: Row, paths: _Paths) -> Row:
    return {name: path.get_value(row.get(path.column)) for name, path in paths.items()}


def _get_feature(features: Features, path: ColumnPath) -> Any:
    """A field of a struct keeps its type. Any other nested value is JSON."""
    feature = features[path.column]
    for key in path.keys:
        feature = feature.get(key, JSON) if isinstance(feature, dict) else JSON
    return feature


def _extract_column(table: pa.Table, path: ColumnPath, source_feature: Any, feature: Any) -> Any:
    column = table[path.column]
    if not path.keys and feature == source_feature:
        return column
    if feature != JSON:
        return pc.struct_field(column, list(path.keys))
    return encode_json_array(path.get_value(decode_storage(value, source_feature)) for value in column.to_pylist())


def _project_table(table: pa.Table, paths: _Paths, source_features: Features, features: Mapping[str, Any]) -> pa.Table:
    return pa.table(
        {
            name: _extract_column(table, path, source_features[path.column], features[name])
            for name, path in paths.items()
        }
    )


def _map_tables(dataset: Any, function: Any, features: Mapping[str, Any]) -> Any:
    """A map over Python rows would encode JSON columns again, which changes large integers and NaN."""
    tables = dataset.with_format("arrow")
    return tables.map(function, batched=True, batch_size=_BATCH_ROWS, features=Features(features)).with_format(None)


def _project_columns(dataset: Any, paths: _Paths, features: Mapping[str, Any]) -> Any:
    source_features = dataset.features
    if not isinstance(dataset, Dataset):
        function = partial(_project_table, paths=paths, source_features=source_features, features=features)
        return _map_tables(dataset, function, features)
    # Only new columns are computed, since a map would copy the whole dataset.
    renames: dict[str, str] = {}
    for name, path in paths.items():
        column, source_feature = path.column, source_features[path.column]
        if path.keys or column in renames or features[name] != source_feature:
            tables = dataset.select_columns([column]).with_format("arrow").iter(_BATCH_ROWS)
            arrays = [
                pa.table({name: _extract_column(table, path, source_feature, features[name])}) for table in tables
            ]
            values, feature = pa.concat_tables(arrays)[name], features[name]
            if path.keys and feature == JSON and all(text[0] == '"' for text in values.to_pylist() if text):
                values, feature = [decode_storage(text, JSON) for text in values.to_pylist()], Value("string")
            column = f"_new_{name}"
            dataset = dataset.add_column(column, values, feature=feature)
        renames[column] = name
    dataset = dataset.select_columns(list(renames))
    return dataset.rename_columns({old: new for old, new in renames.items() if old != new})

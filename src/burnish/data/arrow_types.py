"""Convert between Python values and Arrow columns without changing a value."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
from datasets import Json, List, Value

JSON = Json(decode=False)  # the decoder in `datasets` reads 0.3 as 0.30000000000000004
UNKNOWN, MIXED = "unknown", "mixed"  # shapes: no value was seen, and no Arrow type holds all values

_SCALARS = {str: "string", bool: "bool", int: "int64", float: "float64", bytes: "binary"}
encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode


def encode_json_array(values: Iterable[Any]) -> pa.Array:
    return pa.array([None if value is None else encode_json(value) for value in values], JSON.pa_type)


def decode_storage(value: Any, feature: Any) -> Any:
    """A value from Arrow's storage, with JSON parsed, and without the null keys that Arrow added to a struct."""
    if isinstance(feature, Json):
        return value and json.loads(value)
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {name: decode_storage(item, fields.get(name)) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [decode_storage(item, getattr(feature, "feature", None)) for item in value]
    return value


def widen_shape(shape: Any, value: Any) -> Any:
    """The shape of the Arrow type that holds `value` as well as the earlier values, without changing any."""
    if shape == MIXED:
        return shape
    if type(value) is list:
        item_shape = UNKNOWN if shape == UNKNOWN else shape[0] if isinstance(shape, list) else MIXED
        for item in value:
            item_shape = widen_shape(item_shape, item)
        return MIXED if item_shape == MIXED else [item_shape]
    if type(value) is dict and value:
        shape = dict.fromkeys(value, UNKNOWN) if shape == UNKNOWN else shape
        if not isinstance(shape, dict) or list(shape) != list(value):  # Arrow would add nulls, or reorder the keys
            return MIXED
        shape = {name: widen_shape(shape[name], item) for name, item in value.items()}
        return MIXED if MIXED in shape.values() else shape
    dtype = _SCALARS.get(type(value), MIXED)
    return dtype if shape in (UNKNOWN, dtype) and (dtype != "int64" or -(2**63) <= value < 2**63) else MIXED


def make_feature(shape: Any) -> Any:
    """For any shape but `MIXED`."""
    if isinstance(shape, dict):
        return {name: make_feature(field_shape) for name, field_shape in shape.items()}
    return List(make_feature(shape[0])) if isinstance(shape, list) else Value("string" if shape == UNKNOWN else shape)

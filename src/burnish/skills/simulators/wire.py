"""The messages of `simulator.proto`, and Python's values in them. Nothing here can carry code."""

import os
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool

from burnish.declare import check
from burnish.skills.options import TOKEN_VARIABLE

SERVICE, METHOD = "burnish.sim.v1.Simulator", "Run"
RESULTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}

_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bBhHiIqQefd"}
_DEEPEST = 24  # protobuf stops at 100 messages, and a level takes two
_FILES = files("burnish.skills.simulators")


def protocol() -> str:
    return _FILES.joinpath("simulator.proto").read_text(encoding="utf-8")


# What protoc makes of that file. Generated code would tie users to the version of protobuf that made it.
COMPILED = descriptor_pb2.FileDescriptorSet.FromString(_FILES.joinpath("simulator.binpb").read_bytes())
_MESSAGES = DescriptorPool().AddSerializedFile(COMPILED.file[0].SerializeToString()).message_types_by_name
Request: Any = message_factory.GetMessageClass(_MESSAGES["Request"])
Reply: Any = message_factory.GetMessageClass(_MESSAGES["Reply"])


def credentials() -> str:
    """The value of the `authorization` header, or nothing if there is no token."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    check(token.isascii() and token.isprintable(), f"`{TOKEN_VARIABLE}` may hold only printable ASCII.")
    return token and f"Bearer {token}"


def pack(value: Any, into: Any, strict: bool = True, depth: int = 0) -> None:
    """Without `strict`, what cannot be sent arrives as None."""
    into.SetInParent()
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool):
        into.flag = value
    elif isinstance(value, float):
        into.number = value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        into.integer = value
    elif isinstance(value, str):
        into.text = value
    elif isinstance(value, np.ndarray) and value.dtype.name in _DTYPES:
        into.array.dtype, into.array.data = value.dtype.name, value.astype(_DTYPES[value.dtype.name]).tobytes()
        into.array.shape.extend(value.shape)
    elif isinstance(value, list | tuple | Mapping) and depth < _DEEPEST:
        container = into.map if isinstance(value, Mapping) else into.list
        container.SetInParent()
        if isinstance(value, Mapping):
            container.keys.extend(map(str, value))
        for item in value.values() if isinstance(value, Mapping) else value:
            pack(item, container.items.add(), strict, depth + 1)
    else:
        check(value is None or not strict, f"A {type(value).__name__} cannot be sent to or from a remote simulator.")


def unpack(value: Any) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "array":
        check(value.array.dtype in _DTYPES, f"An array cannot be of the type {value.array.dtype[:40]!r}.")
        flat = np.frombuffer(value.array.data, _DTYPES[value.array.dtype])
        return flat.reshape(tuple(value.array.shape)).astype(value.array.dtype)
    if kind == "list":
        return [unpack(item) for item in value.list.items]
    if kind == "map":
        return dict(zip(value.map.keys, map(unpack, value.map.items), strict=True))
    return None if kind is None else getattr(value, kind)

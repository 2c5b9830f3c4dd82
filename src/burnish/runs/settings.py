"""Record the settings that a run was started with, and compare them when it resumes."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple

_MAX_VALUE_LENGTH = 120


class SettingChange(NamedTuple):
    name: str
    recorded: Any
    requested: Any

    def __str__(self) -> str:
        recorded, requested = (repr(value)[:_MAX_VALUE_LENGTH] for value in (self.recorded, self.requested))
        return f"`{self.name}` was {recorded} and is now {requested}"


def _encode_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    # The default `repr` has an address, which differs between processes.
    return type(value).__qualname__ if " at 0x" in repr(value) else str(value)


def encode_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """JSON values that are equal in every process. The caller leaves out secrets, and stores the result."""
    return json.loads(json.dumps(dict(settings), default=_encode_value))


def find_changes(recorded: Mapping[str, Any], requested: Mapping[str, Any]) -> list[SettingChange]:
    """A setting that only one side has is not compared, so runs that recorded fewer settings still resume."""
    return [
        SettingChange(name, recorded[name], value)
        for name, value in encode_settings(requested).items()
        if name in recorded and recorded[name] != value and json.dumps(recorded[name]) != json.dumps(value)  # NaN
    ]


def check_settings(
    recorded: Mapping[str, Any], requested: Mapping[str, Any], source: Path, changeable: Collection[str] = ()
) -> list[SettingChange]:
    """Compare the settings of a run that resumes from `source` with the recorded ones.

    Returns:
        The changes to `changeable` settings, which the caller must apply.

    Raises:
        ValueError: Another setting changed. The message names each with both values.
    """
    changes = find_changes(recorded, requested)
    if rejected := [str(change) for change in changes if change.name not in changeable]:
        raise ValueError(
            f"Cannot resume from {source}: {'; '.join(rejected)}. "
            "Restore the recorded settings, or start a new run in another `output_dir`."
        )
    return changes

"""Column names, which a file may have in any case, and dotted paths to nested values."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from burnish.data.cells import parse_literal
from burnish.data.rows import IMAGE_COLUMNS, PROVENANCE, TEXT_COLUMNS, DataError

LIST_COLUMNS = (
    *("history", "input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"),
    *("prompt_ids", "completion_ids", "chosen_ids", "rejected_ids", "completions", "images"),
    *("nums", "expected_calls", "reward_funcs"),
)


def get_known_columns(own_columns: Collection[str]) -> dict[str, str]:
    """By their names in lower case."""
    standard_columns = (*TEXT_COLUMNS, *LIST_COLUMNS, *IMAGE_COLUMNS, "label", "margin", PROVENANCE)
    return {name.lower(): name for name in (*standard_columns, *own_columns)}


def make_name_normalizer(own_columns: Collection[str]) -> Callable[[Iterable[str]], tuple[str, ...]]:
    """The function gives known names their standard case, and raises `DataError` if two then collide."""
    known_columns = get_known_columns(own_columns)

    def normalize_names(names: Iterable[str]) -> tuple[str, ...]:
        normalized: dict[str, str] = {}
        for name in names:
            if (new_name := known_columns.get(name.strip().lower(), name)) in normalized:
                raise DataError(f"the column `{new_name}` appears twice, as `{normalized[new_name]}` and `{name}`")
            normalized[new_name] = name
        return tuple(normalized)

    return normalize_names


class ColumnPath(NamedTuple):
    column: str
    keys: tuple[str, ...] = ()  # of objects, or indices of lists

    @classmethod
    def resolve(cls, path: str, columns: Collection[str]) -> "ColumnPath | None":
        """The longest prefix of `path` that names a column is the column, since a name may contain dots."""
        parts, by_lowercase = path.split("."), {name.strip().lower(): name for name in columns}
        for length in range(len(parts), 0, -1):
            prefix = ".".join(parts[:length])
            if (column := prefix if prefix in columns else by_lowercase.get(prefix.strip().lower())) is not None:
                return cls(column, tuple(parts[length:]))
        return None

    def get_value(self, value: Any) -> Any:
        """From the column's value, or None if a key is absent. A string is parsed, as CSV holds objects in strings."""
        for key in self.keys:
            if isinstance(value, str):
                with suppress(ValueError):
                    value = parse_literal(value)
            if isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
                value = value[int(key)]
            else:
                value = value.get(key) if isinstance(value, dict) else None
        return value

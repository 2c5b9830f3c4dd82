"""Read a workflow's options, and a row's columns."""

from typing import Any

from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.declare import check


def check_count(name: str, value: Any) -> None:
    check(type(value) is int and value >= 1, f"`{name}` is {value!r}, but must be a whole number, 1 or more.")


def is_given(value: Any) -> bool:
    """A table fills the cells that a row leaves out with None, or with empty text."""
    return value is not None and value != ""


def first_of(row: Row, *names: str) -> Any:
    found = next((row[name] for name in names if is_given(row.get(name))), None)
    if found is None:
        raise DataError(f"it needs {' or '.join(f'`{name}`' for name in names)}")
    return found


def index_in(row: Row, name: str) -> int:
    """A column of whole numbers with gaps may have been read as floats."""
    value = first_of(row, name)
    if not (digits := str(value).removesuffix(".0")).isdecimal():
        raise DataError(f"its `{name}` is {value!r}, but must be a whole number, 0 or more")
    return int(digits)

"""Options from flags, YAML or Python, converted and checked alike, with no heavy import."""

import difflib
import json
import math
import os
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from burnish.data.literals import typed
from burnish.declare import check_choice

T = TypeVar("T")

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "pairs of `name=value`"}
TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def build(options: type[T], given: Mapping[Any, Any]) -> T:
    return options(**converted(given, options))


def converted(given: Mapping[Any, Any], *classes: Any) -> dict[str, Any]:
    """Each value as the first class with that option declares it. None stands for the default."""
    declared = {each.name: each for options in reversed(classes) for each in fields(options)}
    values = {}
    for key, value in given.items():
        name = str(key).replace("-", "_")
        check_known("option", name, declared)
        if value is None:
            continue
        try:
            values[name] = _converted(value, declared[name].type)
        except _WrongKind as error:
            raise ValueError(f"`{name}` takes {error.args[0]}, not {reprlib.repr(error.args[1])}.") from None
        if choices := declared[name].metadata.get("choices"):
            for each in values[name] if isinstance(values[name], list) else [values[name]]:
                check_choice(name, each, choices)
    return values


def check_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(known)}."
        raise ValueError(f"There is no {kind} `{name:.80}`. {advice}")


def changed(options: Any) -> dict[str, Any]:
    """Those that differ from their defaults."""
    return {each.name: value for each in fields(options) if (value := getattr(options, each.name)) != each.default}


def plain_type(declared: Any) -> Any:
    """Without its `| None`."""
    return get_args(declared)[0] if isinstance(declared, UnionType) else declared


class _WrongKind(Exception):
    pass


def _converted(value: Any, declared: Any) -> Any:
    kind = plain_type(declared)
    if kind is Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if get_origin(kind) is list:
        return [_converted(each, get_args(kind)[0]) for each in _listed(value)]
    if get_origin(kind) is dict:
        inner = get_args(kind)[1]
        return {_converted(name, str): _converted(each, inner) for name, each in _mapping(value, inner).items()}
    if kind is str and isinstance(value, bool):
        raise _WrongKind("text (in YAML, put words such as no in quotes)", value)
    if isinstance(value, str | int | float | os.PathLike):
        text = str(value)
        try:
            if kind is str or kind is bool:
                return text if kind is str else TRUTHS[text.lower()]
            if math.isfinite(number := float(text)) and (kind is float or number.is_integer()):
                return kind(text if text.isdecimal() else number)
        except (KeyError, ValueError):
            pass
    raise _WrongKind(_KINDS[kind], value)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _mapping(value: Any, inner: Any) -> Mapping[Any, Any]:
    """A flag gives JSON, or pairs. Where their values may be anything, `1` is a number and `false` is false."""
    if isinstance(value, Mapping):
        return value
    items = _listed(value)
    try:
        if len(items) == 1 and items[0].lstrip().startswith("{"):
            return dict(json.loads(items[0]))
        pairs = (item.split("=", 1) for item in items)
        return {name: typed(text, {}) if inner is Any else text for name, text in pairs}
    except (AttributeError, ValueError):
        raise _WrongKind(f"{_KINDS[dict]}, or a JSON object", value) from None

"""Declare an option once, for configs, flags, YAML files and the manual."""

from collections.abc import Collection, Sequence
from dataclasses import Field, field
from typing import Any

# Lets a flag whose default is None stand alone.
SWITCH: dict[str, Any] = {"nargs": "?", "const": True}


def option(default: Any, help: str, *, choices: Sequence[str] | None = None, **argparse_options: Any) -> Any:
    # argparse reads help as a format string, and from Python 3.14 on refuses one that is not.
    metadata = {"help": help.replace("%", "%%"), **({"choices": list(choices)} if choices else {}), **argparse_options}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def help_of(declared: Field[Any]) -> str:
    return declared.metadata.get("help", "").replace("%%", "%")


def check(holds: bool, message: str) -> None:
    if not holds:
        raise ValueError(message)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    check(value in choices, f"`{name}` is {value!r}, but must be one of: {', '.join(choices)}.")

"""Flags made from option classes, for the commands that must start without transformers."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any, NoReturn, get_origin

from burnish.data.settings import check_known, plain_type
from burnish.declare import help_of

_NAME = re.compile(r"^--[\w-]+(?==|$)")


def described(options: type) -> Iterator[tuple[str, object, str]]:
    """The name, default and help of each option."""
    for each in fields(options):
        default = each.default if each.default_factory is MISSING else each.default_factory()
        choices = f" One of: {', '.join(each.metadata['choices'])}." if "choices" in each.metadata else ""
        yield each.name, default, help_of(each) + choices


def flag_help(options: type) -> Iterator[tuple[str, str]]:
    """The name of each option, and its help with its default."""
    for name, default, text in described(options):
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        yield name, text if default is None or default is False or shown == "" else f"{text} Default: {shown}."


class Flags(argparse.ArgumentParser):
    """It raises `ValueError`, takes `--output-dir` for `--output_dir`, and suggests a name for one that is unknown."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{"allow_abbrev": False, **options})

    def declare(self, *classes: type, helps: Mapping[str, str] | None = None) -> None:
        """A flag for each option, as its first class has it. Those that are given stay text, for `settings.build`."""
        for options in classes:
            for each, (name, text) in zip(fields(options), flag_help(options), strict=True):
                if f"--{name}" in self._option_string_actions:
                    continue
                kind = plain_type(each.type)
                arity: dict[str, Any] = {"nargs": "?", "const": True} if kind is bool else {}
                arity |= {"nargs": "+", "action": "extend"} if get_origin(kind) else {}
                shown = (helps or {}).get(name, text).replace("%", "%%")
                self.add_argument(f"--{name}", metavar="X", default=argparse.SUPPRESS, help=shown, **arity)

    def parse_known_args(self, args: Sequence[str], namespace: Any = None) -> tuple[Any, list[str]]:  # type: ignore[override]
        spelled = [_NAME.sub(lambda name: "--" + name[0][2:].replace("-", "_"), each) for each in args]
        for flag in filter(None, map(_NAME.match, () if self._subparsers else spelled)):
            check_known("option", flag[0], [each for each in self._option_string_actions if each != "-h"])
        return super().parse_known_args(spelled, namespace)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

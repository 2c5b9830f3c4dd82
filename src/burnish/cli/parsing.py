"""Flags and YAML files, parsed into dataclasses."""

import argparse
import difflib
import os
import reprlib
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from transformers import HfArgumentParser

from burnish.data.config_file import read_config

# What other tools call these, for which a likeness of spelling would suggest the wrong option.
_SHORT_FOR = {
    "dataset": "dataset_name",
    "data": "dataset_name",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
}


def read_options(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A file's options, and its variables under `env`, which are set at once."""
    config = read_config(path)
    given = config.pop("env", None) or {}
    if not isinstance(given, dict):
        raise ValueError(f"{path}: `env` must hold lines of `NAME: value`.")
    os.environ.update(variables := {str(name): "" if value is None else str(value) for name, value in given.items()})
    return config, variables


class Parser(HfArgumentParser):
    def __init__(self, *dataclass_types: Any, **options: Any) -> None:
        super().__init__(dataclass_types, **{"allow_abbrev": False, "add_help": False, **options})
        self.add_argument("--config", help="A YAML file of these options. Flags override it.")
        self._required = [action for action in self._actions if action.required]
        for action in self._required:  # the file may have them
            action.required = False
        self._source = ""

    @cached_property
    def _kinds(self) -> dict[str, set[Any]]:
        """The types that each option takes."""
        hints = {name: hint for options in self.dataclass_types for name, hint in get_type_hints(options).items()}
        return {
            name: set(get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint])
            for name, hint in hints.items()
        }

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{self._source}{message}")

    def parse(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str], dict[str, Any]]:
        """Returns the options, then the flags and the config entries that are not this parser's."""
        namespace, foreign = argparse.Namespace(), {}
        if path := self.parse_known_args(arguments)[0].config:
            foreign = self.apply(read_options(Path(path))[0], namespace, f"{path}: ")
        namespace, flags = self.parse_known_args(arguments, namespace)
        for action in self._required:
            if getattr(namespace, action.dest) is None:
                self.error(f"`--{action.dest}` is required.")
        return namespace, flags, foreign

    def apply(self, entries: dict[str, Any], namespace: argparse.Namespace, source: str) -> dict[str, Any]:
        """Returns those that are not this parser's. Errors begin with `source`."""
        foreign = {name: value for name, value in entries.items() if f"--{name}" not in self._option_string_actions}
        self._source = source
        for name in entries.keys() - foreign.keys():
            self._set(namespace, name, entries[name])
        self._source = ""
        return foreign

    def _set(self, namespace: argparse.Namespace, name: str, value: Any) -> None:
        """Parse a config entry as a flag, so that both are converted and checked alike."""
        action = self._option_string_actions[f"--{name}"]
        if value is None or isinstance(value, dict | list):
            kinds = self._kinds.get(action.dest, {Any})
            if value is None and NoneType not in kinds:
                return
            if value is not None and kinds <= {str, int, float, bool, NoneType}:
                self.error(f"`{name}` takes one value, not {reprlib.repr(value)}.")
            if isinstance(value, dict) and name == "dataset_columns":
                value = [f"{new}={old}" for new, old in value.items()]
            if isinstance(value, dict) and all(each is NoneType or get_origin(each) is list for each in kinds):
                self.error(f"`{name}` takes a list, with `- ` before each item, not {reprlib.repr(value)}.")
            if isinstance(value, list) and action.nargs == "+" and not any(isinstance(item, dict) for item in value):
                value = [self._get_value(action, str(item)) for item in value]
            setattr(namespace, action.dest, value)
            return
        if value is False and action.nargs == 0:
            return
        if value is False and action.choices:
            value = "no"  # as in `eval_strategy: no`
        if isinstance(value, float) and value.is_integer() and action.type is int:
            value = int(value)
        self.parse_args([f"--{name}={value}"] if action.nargs != 0 else [f"--{name}"], namespace)

    def refuse(self, name: str, where: str = "") -> NoReturn:
        name = name.partition("=")[0]
        if any(name.lstrip("-") in getattr(options, "derived", ()) for options in self.dataclass_types):
            raise ValueError(
                f"{where}`{name}` cannot be set, as it follows from the batch size and the number of ranks."
            )
        known = [each for each in self._option_string_actions if "-" not in each[2:]]
        meant = _SHORT_FOR.get(name.lstrip("-"), name.lstrip("-"))
        matches = difflib.get_close_matches(f"--{meant}", known, n=1)
        close = "".join(f" Did you mean `{match if name.startswith('-') else match[2:]}`?" for match in matches)
        raise ValueError(f"{where}unknown option `{name}`.{close}")

    def build(self, namespace: argparse.Namespace) -> list[Any]:
        return [options(**values_for(options, namespace)) for options in self.dataclass_types]


def values_for(options: Any, namespace: argparse.Namespace) -> dict[str, Any]:
    return {each.name: getattr(namespace, each.name) for each in fields(options) if each.init}

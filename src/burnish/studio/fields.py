"""Each command's fields, from the classes that its parser is built on. Those of a trainer are asked for in a worker."""

import dataclasses
import typing
from collections.abc import Iterator, Mapping
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias

from burnish.cli.control import ResumeArguments, TrainArguments
from burnish.cli.usage import EXPLORING_METHODS, OFFLINE_METHODS, OPTION_GROUPS, SUMMARIES, TRAINER_OPTIONS
from burnish.control.options import ALGORITHM_OPTIONS, EnvOptions
from burnish.declare import help_of
from burnish.experience.options import GatewayOptions

Config: TypeAlias = dict[str, Any]

CONTROL_TRAIN, CONTROL_RESUME = "control train", "control resume"  # only a run's page offers the second
COMMANDS = {name: SUMMARIES[name] for name in (*TRAINER_OPTIONS, "run")}
COMMANDS[CONTROL_TRAIN] = "Train an agent in a Gymnasium or PettingZoo environment."

_INHERITED = "training"  # the group of what comes from `TrainingArguments`
_METHODS = (*EXPLORING_METHODS, *OFFLINE_METHODS)
_KINDS: dict[type, str] = {list: "list", dict: "mapping", str: "text", bool: "switch", int: "number", float: "number"}


class Field(NamedTuple):
    name: str
    group: str
    help: str
    kind: str = "text"
    default: Any = None
    choices: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    decides: bool = False  # which other fields there are


def fields_of(command: str, config: Config) -> list[Field]:
    if command == CONTROL_TRAIN:
        return _control_fields(config)
    if command == CONTROL_RESUME:
        directory_field = Field("output_dir", "run", "The directory of the run to resume.")
        return [directory_field, *_declared(ResumeArguments, {"run": ResumeArguments})]
    groups, first = OPTION_GROUPS[command], []
    classes = list(groups.values())
    if command == "run":
        from burnish.cli.stages import Plan

        method = config["method"] if config.get("method") in _METHODS else "grpo"
        groups = OPTION_GROUPS[method] | groups
        classes = [each for each in Plan(method, method).parser.dataclass_types if each is not GatewayOptions]
        about = "How the model learns. Several `stages` can be listed in the YAML."
        first = [Field("method", "model", about, default="grpo", choices=_METHODS, decides=True)]
    elif command in TRAINER_OPTIONS:
        from burnish.cli.train import option_classes

        classes = option_classes(command)
    declared = [field for options in classes for field in _declared(options, groups)]
    return first + sorted(declared, key=lambda field: field.group == _INHERITED)


def _control_fields(config: Config) -> list[Field]:
    algorithm = ALGORITHM_OPTIONS.get(str(config.get("algo")), ALGORITHM_OPTIONS[TrainArguments.algo])
    groups = {"task": TrainArguments, "environment": EnvOptions, "agent": algorithm}
    declared = (field for options in groups.values() for field in _declared(options, groups))
    return [
        Field("env", "task", "A Gymnasium or PettingZoo id, or a factory as `module:function`."),
        *(field._replace(decides=field.name == "algo") for field in declared if field.name != "config"),
    ]


def _declared(options: type, groups: Mapping[str, type]) -> Iterator[Field]:
    """Those of a dataclass, each under the title of the first of `groups` that has it too."""
    hints = typing.get_type_hints(options)
    for each in dataclasses.fields(options):
        if each.init and not each.name.startswith("_"):
            group = next((title for title, owner in groups.items() if _has(owner, each.name)), _INHERITED)
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            kind, choices = _kind(hints[each.name])
            yield Field(
                each.name,
                group,
                " ".join(help_of(each).split()),
                kind,
                default.value if isinstance(default, Enum) else default,
                tuple(each.metadata.get("choices", choices)),
                tuple(alias.lstrip("-") for alias in each.metadata.get("aliases", ())),
            )


def _has(options: type, name: str) -> bool:
    return any(each.name == name for each in dataclasses.fields(options))


def _kind(hint: Any) -> tuple[str, list[str]]:
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    members = [each for each in (typing.get_args(hint) if is_union else [hint]) if each is not NoneType]
    for member in members:
        if typing.get_origin(member) is Literal:
            return "text", list(map(str, typing.get_args(member)))
        if not typing.get_origin(member) and isinstance(member, type) and issubclass(member, Enum):
            return "text", [each.value for each in member]
    origins = {typing.get_origin(member) or member for member in members}
    return next((kind for origin, kind in _KINDS.items() if origin in origins), "mapping"), []

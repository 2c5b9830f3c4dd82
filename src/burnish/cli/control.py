"""`burnish control`. It has a parser of its own, since that of the trainers imports transformers."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from burnish import control
from burnish.cli.flags import Flags, described
from burnish.cli.usage import SUMMARIES
from burnish.control.options import ALGORITHM_OPTIONS, EnvOptions, check_counts, taken
from burnish.data.config_file import read_config
from burnish.data.settings import converted
from burnish.declare import option
from burnish.runs.directory import RunDirectory
from burnish.runs.preflight import check_output_directory
from burnish.terminal import printable


@dataclass
class TrainArguments:
    config: str | None = option(None, "A YAML file of these options, and of `env`. Flags override it.")
    algo: str = option("ppo", "The algorithm.", choices=tuple(ALGORITHM_OPTIONS))
    steps: int = option(100_000, "Steps to train for, over all environments.")

    def __post_init__(self) -> None:
        check_counts(steps=self.steps)


@dataclass
class LoadArguments:
    env: str | None = option(None, "An environment, in place of the one that the agent was trained in.")
    trust_code: bool = option(False, "Import and call the factory and the wrappers that the folder names.")
    device: str = option("auto", "`auto`, `cpu` or `cuda:N`.")


@dataclass
class ResumeArguments(LoadArguments):
    steps: int | None = option(None, "Steps to reach in all. By default, those that the run was started for.")

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_counts(steps=self.steps)


@dataclass
class EvalArguments(LoadArguments):
    episodes: int = option(10, "Episodes to play.")
    seed: int = option(0, "Chooses the episodes.")
    sample: bool = option(False, "Draw actions as in training, and not the best ones.")
    max_steps: int = option(30_000, "Give up an episode after this many steps.")
    json: bool = option(False, "Print the result as JSON.")


@dataclass
class PlayArguments(EvalArguments):
    episodes: int = option(1, "Episodes to play.")
    max_steps: int = option(1000, "Give up an episode after this many steps.")
    output: str | None = option(None, "A `.gif` or an `.mp4`. By default, `play.gif` in the folder.")


@dataclass
class ExportArguments:
    output: str | None = option(None, "The ONNX file. By default, `policy.onnx` in the folder.")


_COMMANDS: dict[str, tuple[str, list[type]]] = {
    "train": ("Train an agent.", [TrainArguments, EnvOptions, *ALGORITHM_OPTIONS.values()]),
    "resume": ("Go on from a run's checkpoint, as if it had not stopped.", [ResumeArguments]),
    "eval": ("Score a saved agent.", [EvalArguments]),
    "play": ("Film a saved agent.", [PlayArguments]),
    "export": ("Write a saved agent's policy as ONNX.", [ExportArguments]),
}


def _typed(command: str, given: dict[str, Any], where: str = "") -> dict[str, Any]:
    endless = {"target_kl": math.inf} if str(given.get("target_kl")) == "inf" else {}  # no other number may be
    try:
        return converted(given | dict.fromkeys(endless), *_COMMANDS[command][1]) | endless
    except ValueError as error:
        raise ValueError(f"{where}{error}") from None


_PRESETS = ("in teams", "with memory", "on pixels")


def option_table(command: str) -> dict[str, tuple[str, str]]:
    """The help and the defaults of each option. A default that only some algorithms have is marked with their names."""
    helps: dict[str, str] = {}
    defaults: dict[str, dict[str, list[str]]] = {}
    algorithms = {options: name for name, options in ALGORITHM_OPTIONS.items()}
    for options in _COMMANDS[command][1]:
        for name, default, text in described(options):
            presets = {when: getattr(options, when.replace(" ", "_"), {}) for when in _PRESETS}
            shown = str(default) + "".join(
                f", {each[name]} {when}" for when, each in presets.items() if each.get(name, default) != default
            )
            helps.setdefault(name, text)
            defaults.setdefault(name, {}).setdefault(shown, []).append(algorithms.get(options, ""))
    return {
        name: (
            text,
            "; ".join(
                shown if users in ([""], [*ALGORITHM_OPTIONS]) else f"{shown} ({', '.join(users)})"
                for shown, users in defaults[name].items()
            ),
        )
        for name, text in helps.items()
    }


def _parser() -> Flags:
    top = Flags("burnish control", description=SUMMARIES["control"])
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, (summary, classes) in _COMMANDS.items():
        place = "ENV" if command == "train" else "DIR"
        usage = f"burnish control {command} {place} [--OPTION VALUE ...]"
        parser = commands.add_parser(command, help=summary, description=summary, usage=usage)
        if command == "train":
            parser.add_argument("place", nargs="?", metavar=place, help="An id, or a factory as `module:function`.")
        else:
            parser.add_argument("place", metavar=place, help="A run's folder.")
        helps = {
            name: text if default in ("None", "False", "[]") else f"{text} Default: {default}."
            for name, (text, default) in option_table(command).items()
        }
        parser.declare(*classes, helps=helps)
    return top


def run(command: str, arguments: Sequence[str]) -> None:
    given = vars(_parser().parse_args(arguments))
    command, place = given.pop("command"), given.pop("place")
    options = _typed(command, given)
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    actions: dict[str, Callable[[Any, dict[str, Any]], None]] = {
        "train": _train,
        "resume": _resume,
        "eval": _evaluate,
        "play": partial(_evaluate, film=True),
        "export": _export,
    }
    actions[command](place, options)


def training_options(
    env: str | None, options: dict[str, Any]
) -> tuple[str, TrainArguments, dict[str, Any], dict[str, Any]]:
    """The environment's name, the command's own options, and those for `make` and for the agent."""
    if path := options.pop("config", None):
        config = read_config(Path(path))
        named = config.pop("env", None)
        env, options = env or named, _typed("train", config, f"{path}: ") | options
    if not isinstance(env, str):
        raise ValueError("Name the environment, as in `burnish control train CartPole-v1`.")
    given, of_envs = TrainArguments(**taken(TrainArguments, options)), taken(EnvOptions, options)
    options.setdefault("output_dir", "runs/" + re.sub(r"[^\w-]", "-", f"{env}-{given.algo}"))
    return env, given, of_envs, options


def _train(env: str | None, options: dict[str, Any]) -> None:
    env, given, of_envs, options = training_options(env, options)
    if options["output_dir"]:
        check_output_directory(options["output_dir"], "control")
    _run_to_the_end(getattr(control, given.algo.upper())(control.make(env, **of_envs), **options), given.steps)


def _resume(folder: str, options: dict[str, Any]) -> None:
    given = ResumeArguments(**options)
    agent = control.load(folder, given.env, resume=True, trust_code=given.trust_code, device=given.device)
    if agent.is_finished if given.steps is None else given.steps <= agent.steps:
        print(f"The run has finished, after {agent.steps} steps. Raise `--steps` to go on.")
    else:
        _run_to_the_end(agent, given.steps and given.steps - agent.steps)


def _run_to_the_end(agent: Any, steps: int | None) -> None:
    with contextlib.closing(agent):
        agent.train(steps)
    print(printable(f"Saved the agent in {agent.options.output_dir}, after {agent.steps} of {agent.goal} steps."))


def _evaluate(folder: str, options: dict[str, Any], film: bool = False) -> None:
    given: Any = (PlayArguments if film else EvalArguments)(**options)
    how = {"seed": given.seed, "deterministic": not given.sample, "max_steps": given.max_steps}
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        agent = control.load(folder, given.env, trust_code=given.trust_code, replay=False, device=given.device)
        if film:
            path = given.output or str(Path(folder, "play.gif"))
            if not given.output:
                _reserve_default_outputs(folder, [Path(path)])
            result = agent.record(path, given.episodes, **how) | {"file": path}
        else:
            result = agent.evaluate(given.episodes, **how)
    lines = (
        f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in result.items()
        if name != "returns"
    )
    print(json.dumps(result) if given.json else printable("\n".join(lines)))


def _export(folder: str, options: dict[str, Any]) -> None:
    agent = control.load(folder, replay=False, device="cpu")
    output = options.get("output") or Path(folder, "policy.onnx")
    if not options.get("output"):
        _reserve_default_outputs(folder, agent.get_export_paths(output))
    for path in agent.export(output):
        print(printable(f"Wrote {path}."))


def _reserve_default_outputs(run_directory: str, paths: Sequence[Path]) -> None:
    directory, names = RunDirectory(run_directory, "control"), [path.name for path in paths]
    directory.raise_if_conflicts(directory.find_conflicts(names), "Name the file to write with `--output`.")
    directory.reserve(*names)

"""What a command would refuse before it reads its data. This runs in a worker, so its imports are late."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from burnish.cli.arguments import DataArguments, ModelConfig
from burnish.cli.control import ResumeArguments, training_options
from burnish.control.options import ALGORITHM_OPTIONS, EnvOptions
from burnish.data.settings import build
from burnish.declare import check
from burnish.extras import require
from burnish.runs.preflight import check_output_directory
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.studio.document import to_yaml
from burnish.studio.fields import CONTROL_RESUME, CONTROL_TRAIN, Config

_MODEL_OPTION_SUFFIXES = ("model_name_or_path", "reward_model_path")
_MODEL_CONFIG_NAMES = ("config.json", "adapter_config.json")
_WITHOUT_DEVICES = {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None, "deepspeed": None, "fsdp": None}


def check_config(command: str, config: Config) -> str:
    """Raise ValueError if the command would refuse `config`. Return any warning. No code that it names is imported."""
    if command == CONTROL_RESUME:
        _check_control_resume(config)
        return ""
    if command != CONTROL_TRAIN and isinstance(config.get("env"), dict):
        config = config | {"env": {}}  # a variable could steer what this process imports
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.path", [*sys.path]):
        path = Path(folder, "config.yaml")
        path.write_text(to_yaml(config) or "{}", encoding="utf-8")
        try:
            check_command = {"run": _check_run, CONTROL_TRAIN: _check_control}.get(command, _check_trainer)
            return "\n".join(check_command(command, path))
        except (ValueError, OSError) as error:
            raise ValueError(str(error).replace(f"{path}: ", "").replace(str(path), "The config")) from None


def _check_control_resume(config: Config) -> None:
    require("gymnasium", extra="control", feature="`burnish control`")
    from burnish.control.storage import read_record

    arguments = build(ResumeArguments, {name: value for name, value in config.items() if name != "output_dir"})
    record = read_record(Path(config["output_dir"]))
    steps = record["goal"] if arguments.steps is None else arguments.steps
    check(steps > record["steps"], f"`steps` must be > the {record['steps']} steps already trained, got {steps}.")


def _check_control(command: str, path: Path) -> list[str]:
    require("gymnasium", extra="control", feature="`burnish control`")
    _, given, of_envs, options = training_options(None, {"config": str(path)})
    EnvOptions(**of_envs)
    ALGORITHM_OPTIONS[given.algo].of(options, teams=False, pixels=False)
    check_output_directory(options["output_dir"], "control")
    return []


def _check_trainer(command: str, path: Path) -> list[str]:
    from burnish.cli.train import check_before_loading, classes_of, parse

    namespace, _ = parse(command, ["--config", str(path)])
    model, config = _check_method(classes_of(command)[0], namespace)
    _check_rewards(namespace)
    _check_data(namespace, is_needed=not getattr(namespace, "environment_factory", None))
    warnings = _get_model_warnings(namespace)
    is_resume = check_before_loading(command, model, config, checkpoint=None, world_size=None)
    if not is_resume and TrainerDirectory(config.output_dir).has_results():
        warnings.append(
            f"`output_dir` {config.output_dir} holds an earlier run, which this launch moves to a subdirectory "
            "`_earlier-N`. To continue that run, set `resume_from_checkpoint` to true."
        )
    return warnings


def _get_model_warnings(namespace: argparse.Namespace) -> list[str]:
    models = {name: value for name, value in vars(namespace).items() if name.endswith(_MODEL_OPTION_SUFFIXES)}
    return [
        f"`{name}`: {model} {problem}"
        for name, model in models.items()
        # Several teachers are given as a mapping or as JSON.
        if isinstance(model, str) and model and not model.startswith("{") and (problem := _find_model_problem(model))
    ]


def _find_model_problem(model: str) -> str | None:
    """A mistyped relative path such as `runs/sft-9` is a valid Hub id. No request is sent to tell them apart."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_dir():
        has_config = any(Path(model, name).exists() for name in _MODEL_CONFIG_NAMES)
        return None if has_config else f"has no {' or '.join(_MODEL_CONFIG_NAMES)}."
    is_cached = any(isinstance(try_to_load_from_cache(model, name), str) for name in _MODEL_CONFIG_NAMES)
    return None if is_cached else "is neither a directory nor in the Hub cache. The run will try to download it."


def _check_run(command: str, path: Path) -> list[str]:
    from burnish.cli.stages import place_plans, read_plans
    from burnish.cluster.stage import OnlineStage, Pace
    from burnish.rewards.named import as_mapping
    from burnish.workflows.catalogue import Recipe

    for module in ("sqlalchemy", "tenacity"):
        require(module, extra="cluster", feature="`burnish run`")
    plans, _ = read_plans(["--config", str(path)])
    first = argparse.Namespace(**vars(plans[0].namespace))  # `place_plans` replaces its `output_dir`
    check(bool(first.model_name_or_path), "Name the model with `model_name_or_path`.")
    place_plans(plans, path.parent)
    for plan in (each for each in plans if each.method != "data"):  # building a pipeline imports its rewards
        stage = plan.stage()
        if isinstance(stage, OnlineStage):
            config = stage.coordinator_config()
            if config.max_steps > 0 and "epoch" not in (config.save_strategy, config.eval_strategy):
                Pace.of(config, None)
            if not _is_code(stage.exploring.workflow):
                Recipe.named(stage.exploring.workflow, as_mapping(stage.exploring.workflow_options))
        else:
            _check_method(plan.config_class, plan.namespace)
        _check_rewards(plan.namespace)
        if not plan.awaits_data:
            _check_data(plan.namespace, is_needed=stage.cluster.mode in ("both", "explore"))
    if first.output_dir:
        check_output_directory(
            first.output_dir,
            command,
            resume=str(first.resume_from_checkpoint).lower() == "true",
            mode=first.mode,
            stage_names=[plan.name for plan in plans] if len(plans) > 1 else (),
        )
    return _get_model_warnings(first)


def _check_method(config_class: Any, namespace: argparse.Namespace) -> tuple[ModelConfig, Any]:
    """Build both configs. No device is touched, and the run may be for another machine's."""
    from burnish.cli.parsing import values_for
    from burnish.cli.scripts import get_peft_config

    config = config_class(**values_for(config_class, namespace) | _WITHOUT_DEVICES)
    get_peft_config(model := ModelConfig(**values_for(ModelConfig, namespace)))
    return model, config


def _check_data(namespace: argparse.Namespace, is_needed: bool) -> None:
    from burnish.cli.parsing import values_for
    from burnish.cli.sources import check_named

    if is_needed or namespace.dataset_name:
        check_named(DataArguments(**values_for(DataArguments, namespace)))


def _check_rewards(namespace: argparse.Namespace) -> None:
    from burnish.rewards import BUILT_IN
    from burnish.rewards.named import named_reward

    for name in getattr(namespace, "reward_funcs", None) or ():
        if name not in BUILT_IN and not _is_code(name):
            named_reward(name)  # for its message


def _is_code(name: str) -> bool:
    return "." in name or ":" in name

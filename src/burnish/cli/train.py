"""The commands that train."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import burnish
from burnish.cli.arguments import ONLINE_ARGUMENTS, DataArguments, ModelConfig
from burnish.cli.launch import finish_ranks, launch, launch_options
from burnish.cli.online import REWARD_COLUMNS, trainer_arguments
from burnish.cli.parsing import Parser, values_for
from burnish.cli.scripts import get_peft_config, get_quantization_config
from burnish.cli.sources import load_splits
from burnish.cli.usage import TRAINER_OPTIONS
from burnish.data.sources import check_model_folder
from burnish.runs.preflight import check_output_directory
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.trainers.checkpoints import find_checkpoint
from burnish.trainers.resume_checks import check_config

_MODEL_OPTIONS = ("model_name_or_path", "teacher_model_name_or_path", "reward_model_name_or_path", "reward_model_path")


def classes_of(command: str) -> tuple[Any, Any]:
    """Its config and its trainer."""
    method = TRAINER_OPTIONS[command].__name__.removesuffix("Options")
    return getattr(burnish, f"{method}Config"), getattr(burnish, f"{method}Trainer")


def option_classes(command: str) -> list[Any]:
    own_arguments = [ONLINE_ARGUMENTS[command]] if command in ONLINE_ARGUMENTS else []
    return [ModelConfig, DataArguments, classes_of(command)[0], *own_arguments]


def loading_options(model: ModelConfig) -> dict[str, Any]:
    given = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    return {name: value for name, value in given.items() if value}


def validate_model_paths(namespace: Namespace) -> None:
    """Raise ValueError if a model option is a local path, but not a directory."""
    for name in _MODEL_OPTIONS:
        path = getattr(namespace, name, None)
        if isinstance(path, str) and not path.startswith("{"):  # several teachers are given as JSON
            try:
                check_model_folder(path)
            except OSError as error:
                raise ValueError(f"`{name}`: {error}") from None


def parse(command: str, arguments: Sequence[str]) -> tuple[Namespace, Namespace | None]:
    """The command's options, and the launcher's if it needs one."""
    parser = Parser(*option_classes(command))
    namespace, flags, entries = parser.parse(arguments)
    launcher = launch_options(parser, flags, entries, namespace)
    namespace.model_name_or_path = namespace.model_name_or_path or getattr(namespace, "sft_model_path", None)
    if not namespace.model_name_or_path:
        raise ValueError("Name the model with `--model_name_or_path`.")
    validate_model_paths(namespace)
    return namespace, launcher


def run(command: str, arguments: Sequence[str]) -> None:
    namespace, launcher = parse(command, arguments)
    if launcher:
        launch(launcher, command, arguments)
        return
    trainer = fit(command, namespace)
    trainer.accelerator.print(f"Saved the model in {Path(trainer.args.output_dir)}.")
    finish_ranks()


def check_before_loading(
    command: str, model: ModelConfig, config: Any, checkpoint: Path | None, world_size: int | None
) -> bool:
    """Refuse what `Trainer.train` or `save_model` would, without first loading the data and the model.

    Returns whether the run resumes in its `output_dir`. A `world_size` of None stands for the checkpoint's.
    """
    checkpoint = checkpoint or find_checkpoint(config.resume_from_checkpoint, config.output_dir)
    if checkpoint:
        check_config(checkpoint, config, world_size)
    is_in_place = checkpoint is not None and checkpoint.resolve().parent == Path(config.output_dir).resolve()
    if config.should_save:
        if model.use_peft:
            TrainerDirectory(config.output_dir).check_adapter_base(model.model_name_or_path)
        check_output_directory(config.output_dir, command, resume=is_in_place)
    return is_in_place


def fit(command: str, namespace: Namespace, callbacks: list[Any] | None = None, checkpoint: Path | None = None) -> Any:
    """Train and save. Returns the trainer."""
    model, data, config, *online = (each(**values_for(each, namespace)) for each in option_classes(command))
    config.do_eval = config.do_eval or data.names_eval_data
    check_before_loading(command, model, config, checkpoint, config.world_size)
    functions = trainer_arguments(*online) if online else {}
    if reward_model := getattr(config, "reward_model_path", None):
        if command == "ppo":
            functions["reward_model"] = reward_model
        else:
            functions["reward_funcs"].append(reward_model)
    peft_config, quantization_config = get_peft_config(model), get_quantization_config(model)
    only_environment = "environment_factory" in functions and not (data.dataset_name or data.datasets)
    train_dataset, eval_dataset = (
        (None, None)
        if only_environment
        else load_splits(
            data,
            evaluates=config.do_eval or config.eval_on_start,
            seed=config.seed,
            own_columns=REWARD_COLUMNS if online else [getattr(config, "dataset_text_field", "text")],
        )
    )
    config.model_init_kwargs = loading_options(model) | (config.model_init_kwargs or {})
    trainer = classes_of(command)[1](
        model=model.model_name_or_path,
        args=config,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        peft_config=peft_config,
        quantization_config=quantization_config,
        callbacks=callbacks,
        **functions,
    )
    if data.ignore_bias_buffers:
        masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
        trainer.model._ddp_params_and_buffers_to_ignore = masks

    trainer.dataset_name = data.dataset_name or data.datasets
    trainer.train(checkpoint)
    trainer.save_model()
    if config.do_eval and config.eval_strategy == "no":
        trainer.evaluate()
    trainer.save_state()
    trainer.create_model_card(dataset_name=data.dataset_name)
    if config.push_to_hub:
        trainer.push_to_hub(dataset_name=data.dataset_name)
    return trainer

"""From a run's YAML file and flags to its stages, with their data checked."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import find_adapter_config_file

from burnish.cli.arguments import DataArguments, ModelConfig, RewardArguments
from burnish.cli.data_stage import PipelineArguments, curate, pipeline_of
from burnish.cli.online import REWARD_COLUMNS
from burnish.cli.parsing import Parser, read_options, values_for
from burnish.cli.scripts import get_peft_config, get_quantization_config
from burnish.cli.sources import load_source, load_splits
from burnish.cli.train import classes_of, fit, loading_options, validate_model_paths
from burnish.cli.usage import EXPLORING_METHODS, OFFLINE_METHODS
from burnish.cluster.explorer import catalogue_of
from burnish.cluster.exploring import Tasks
from burnish.cluster.options import ClusterOptions, ExploringOptions
from burnish.cluster.settings import select_settings
from burnish.cluster.stage import DataStage, OfflineStage, OnlineStage, Pace, Stage
from burnish.data.formats import column_names
from burnish.data.images import has_images
from burnish.data.prepare import check_rows
from burnish.data.prompts import PromptEncoder
from burnish.declare import check, check_choice
from burnish.experience.options import GatewayOptions
from burnish.models.limits import context_length
from burnish.models.loading import load_tokenizer
from burnish.rewards.named import as_mapping
from burnish.runs.outputs import STAGE_DATA
from burnish.workflows.auxiliary import AuxiliaryOptions
from burnish.workflows.catalogue import CHOOSING_COLUMNS

_OF_THE_RUN = ("output_dir", "resume_from_checkpoint", *(each.name for each in fields(ClusterOptions)))


def read_plans(arguments: Sequence[str]) -> tuple[list["Plan"], dict[str, str]]:
    """A stage takes the file's options that it knows, then its own, then the flags that it knows."""
    opening = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    opening.add_argument("--config")
    opening.add_argument("--method")
    has_file = bool(arguments) and not arguments[0].startswith("-")
    given, flags = opening.parse_known_args(["--config", *arguments] if has_file else arguments)
    shared, variables = read_options(Path(given.config)) if given.config else ({}, {})
    if given.config:  # workflows and rewards may be in modules beside it
        sys.path.append(str(Path(given.config).resolve().parent))
    entries, method = shared.pop("stages", None) or [{}], shared.pop("method", "grpo")
    is_list = isinstance(entries, list) and all(isinstance(each, dict) for each in entries)
    check(is_list, f"{given.config}: `stages` must be a list, each with lines of `option: value`.")

    plans, unknown_entries, unknown_flags = [], set(shared), set(flags)
    for number, entry in enumerate(entries, 1):
        own = {str(name).replace("-", "_"): value for name, value in entry.items()}
        where, own_method = f"{given.config}, stage {number}: ", own.pop("method", given.method or method)
        plan = Plan(own_method, own.pop("name", f"{number}-{own_method}" if len(entries) > 1 else own_method))
        unknown_entries &= plan.parser.apply(shared, plan.namespace, f"{given.config}: ").keys()
        for name in own.keys() & _OF_THE_RUN:
            raise ValueError(f"{where}`{name}` is for the whole run. Move it to the top.")
        for name in plan.parser.apply(own, plan.namespace, where):
            plan.parser.refuse(name, where)
        unknown_flags &= set(plan.parser.parse_known_args(flags, plan.namespace)[1])
        plan.has_own_model = "model_name_or_path" in own or "model" in own
        plan.own_options = set(own)
        plans.append(plan)
    for name in sorted(unknown_entries):
        plans[-1].parser.refuse(name, f"{given.config}: ")
    for name in sorted(unknown_flags, key=flags.index):
        plans[-1].parser.refuse(name)
    check(len({plan.name for plan in plans}) == len(plans), f"{given.config}: two stages have the same `name`.")
    check(
        any(plan.method != "data" for plan in plans), "No stage trains. Run a pipeline alone with `burnish data run`."
    )
    return plans, variables


def place_plans(plans: Sequence["Plan"], folder: Path) -> None:
    """Give each its folder, and the model and data that the stages before it leave."""
    trained = curating = None
    for plan in plans:
        if trained is None or plan.has_own_model:
            validate_model_paths(plan.namespace)
        plan.run_directory = folder
        plan.place(folder / plan.name if len(plans) > 1 else folder, trained)
        if curating:
            plan.read_from(curating)
        trained, curating = (trained, plan) if plan.method == "data" else (plan, curating)


class Plan:
    """One stage's options."""

    def __init__(self, method: str, name: Any) -> None:
        check_choice("method", method, (*EXPLORING_METHODS, *OFFLINE_METHODS, "data"))
        check(bool(re.fullmatch(r"\w[\w.-]*", str(name))), f"A stage's `name` is that of its folder, so not {name!r}.")
        self.method, self.name, self.has_own_model, self.is_adapter = method, str(name), False, False
        classes: tuple[Any, Any] = (PipelineArguments, None) if method == "data" else classes_of(method)
        self.config_class, self._trainer_class = classes
        more = (ExploringOptions, RewardArguments, GatewayOptions) if method in EXPLORING_METHODS else ()
        self.parser = Parser(ModelConfig, DataArguments, self.config_class, ClusterOptions, *more)
        self.namespace = argparse.Namespace()
        self.own_options: set[str] = set()
        self.run_directory = Path()
        self.awaits_data = False  # from an earlier stage

    def build(self, options: Any, **overrides: Any) -> Any:
        return options(**values_for(options, self.namespace) | overrides)

    def place(self, folder: Path, before: "Plan | None") -> None:
        """A stage goes on from the one before. If that trained an adapter, this trains the same one."""
        namespace = self.namespace
        namespace.output_dir, namespace.resume_from_checkpoint, self.is_adapter = str(folder), None, namespace.use_peft
        self._source: argparse.Namespace | None = namespace
        if before is not None and not self.has_own_model:
            namespace.model_name_or_path, namespace.model_revision = before.namespace.output_dir, None
            namespace.use_peft &= not before.is_adapter
            self.is_adapter |= before.is_adapter
            # Its tokenizer can check this stage's rows, unless a stage changes that.
            changes = getattr(before.namespace, "chat_template_path", None)
            self._source = None if changes else before._source

    def read_from(self, curating: "Plan") -> None:
        """Take an earlier stage's output in place of the run's data, unless this names its own."""
        if not self.own_options & {"dataset_name", "datasets"}:
            given, self.awaits_data = self.namespace, True
            given.dataset_name, given.datasets = str(Path(curating.namespace.output_dir) / STAGE_DATA), None
            given.dataset_config = None
            given.dataset_columns = given.dataset_columns if "dataset_columns" in self.own_options else None

    def stage(self) -> Stage:
        namespace, model = self.namespace, self.build(ModelConfig)
        identity = {"method": self.method, "stage_directory": namespace.output_dir}
        settings = select_settings(vars(namespace) | identity, self.run_directory)
        common = (self.name, Path(namespace.output_dir), self.build(ClusterOptions), namespace.use_cpu, settings)
        if self.method == "data":
            pipeline = pipeline_of(
                namespace, common[1].parent, "dataset_name" in self.own_options, not self.awaits_data
            )
            return DataStage(*common, partial(curate, pipeline))
        if self.method in OFFLINE_METHODS:
            return OfflineStage(*common, partial(fit, self.method, namespace))
        options = values_for(self.config_class, namespace)
        options["model_init_kwargs"] = loading_options(model) | as_mapping(options["model_init_kwargs"])
        options["do_eval"] |= bool(namespace.eval_datasets) or self.build(DataArguments).names_eval_data
        return OnlineStage(
            *common,
            config_class=self.config_class,
            trainer_options=options,
            model=model.model_name_or_path,
            peft_config=get_peft_config(model),
            quantization_config=get_quantization_config(model),
            exploring=self.build(ExploringOptions),
            rewards=self.build(RewardArguments),
        )

    def check_data(self, stage: Stage, first: argparse.Namespace) -> Tasks | None:
        """Returns the tasks of an online stage."""
        if isinstance(stage, OnlineStage):
            return self._tasks(stage)
        if isinstance(stage, DataStage):
            return None
        config = self._plain_config()
        if self.namespace is not first:  # which finds its own faults soon enough
            own_columns = [getattr(config, "dataset_text_field", "text")]
            data = self.build(DataArguments)
            rows, _ = load_splits(data, evaluates=config.do_eval or data.names_eval_data, own_columns=own_columns)
            if self.method in ("sft", "dpo") and not (has_images(rows) or getattr(config, "packing", False)):
                self._check_tokens(rows, "train_dataset", self._trainer_class.encoder_class, config)
        return None

    def tasks_on_demand(self, stage: Stage, first: argparse.Namespace) -> Callable[[], Any]:
        """`check_data` runs now. If an earlier stage has yet to write the data, only options are checked before."""
        checked = cache(partial(self.check_data, stage, first))
        if not self.awaits_data:
            checked()
        elif isinstance(stage, OnlineStage):
            stage.coordinator_config()
            if stage.cluster.mode != "train":
                catalogue_of(stage)
        elif isinstance(stage, OfflineStage):
            self._plain_config()
        return checked

    def _plain_config(self) -> Any:
        return self.build(self.config_class, use_cpu=True, bf16=False, fp16=False, deepspeed=None, fsdp=None)

    def _check_tokens(self, rows: Any, name: str, encoder_class: Any, config: Any) -> None:
        if (source := self._source) is not None and not getattr(config, "chat_template_path", None):
            model, revision = source.model_name_or_path, {"revision": source.model_revision}
            if not find_adapter_config_file(model, **revision):
                hub = revision | {"trust_remote_code": config.trust_remote_code}
                limit = context_length(AutoConfig.from_pretrained(model, **hub))
                encoder = encoder_class.from_options(config, load_tokenizer(model, **hub), context_length=limit)
                check_rows(rows, name, encoder=encoder)

    def _tasks(self, stage: OnlineStage) -> Tasks:
        config, data, mode = stage.coordinator_config(), self.build(DataArguments), stage.cluster.mode
        for name, entry in as_mapping(stage.exploring.auxiliary_models).items():
            AuxiliaryOptions.read(name, entry)
        columns, named = (*REWARD_COLUMNS, *CHOOSING_COLUMNS), as_mapping(stage.exploring.eval_datasets)
        evaluates = mode == "benchmark" or (mode != "train" and (config.do_eval or config.eval_on_start))
        train = held_out = None
        if data.dataset_name or data.datasets or mode in ("both", "explore"):
            held = evaluates and (not named or data.names_eval_data)
            train, held_out = load_splits(data, evaluates=held, seed=config.seed, own_columns=columns)
        evaluation = {} if held_out is None else {"eval": held_out}
        for name, entry in named.items() if evaluates else ():
            evaluation[f"eval_{name}"] = load_source(entry, data, columns)
        check(bool(evaluation) or not evaluates, "There is nothing to evaluate on. Set `eval_datasets`.")
        if mode != "benchmark":
            groups = Pace.of(config, train).groups
            check(stage.exploring.buffer_capacity >= groups, f"`buffer_capacity` must be at least a step's {groups}.")
        if mode == "train":
            return Tasks(train, {}, None)

        catalogue = catalogue_of(stage)
        for name, rows in ({} if mode == "benchmark" else {"train_dataset": train}).items() | evaluation.items():
            check(not has_images(rows), f"{name} has images, which workflows do not take. Use `burnish grpo`.")
            check_rows(rows, name, each_row=catalogue.check_row)
            if stage.exploring.workflow == "single_turn" and "workflow" not in column_names(rows):
                self._check_tokens(rows, name, PromptEncoder, config)
        return Tasks(train, evaluation, catalogue)

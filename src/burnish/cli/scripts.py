"""The parts of the commands that a script of one's own can use, under TRL's names."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import PartialState
from datasets import DatasetDict
from transformers import BitsAndBytesConfig
from transformers.hf_argparser import string_to_bool

from burnish.cli.arguments import ModelConfig
from burnish.cli.parsing import Parser
from burnish.cli.sources import load_mixture
from burnish.declare import SWITCH, check, option
from burnish.extras import require


class TrlParser(Parser):
    """Parses flags, and a YAML file named by `--config`, into dataclasses."""

    def __init__(self, dataclass_types: Any = None, **options: Any) -> None:
        dataclass_types = dataclass_types or ()
        several = isinstance(dataclass_types, Iterable)
        super().__init__(*(dataclass_types if several else [dataclass_types]), **{"add_help": True, **options})
        if "--trust_remote_code" not in self._option_string_actions and any(
            map(_is_model_config, self.dataclass_types)
        ):
            self.add_argument("--trust_remote_code", type=string_to_bool, default=False, **SWITCH)

    def build(self, namespace: argparse.Namespace) -> list[Any]:
        """TRL 1.5's scripts read `trust_remote_code` from the model's options, and later ones from the trainer's."""
        built = super().build(namespace)
        for options in built:
            if _is_model_config(type(options)):
                options.trust_remote_code = namespace.trust_remote_code
        return built

    def parse_args_and_config(
        self,
        args: Sequence[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        namespace, flags, entries = self.parse(sys.argv[1:] if args is None else list(args))
        if not return_remaining_strings:
            for name in [*flags, *(entries if fail_with_unknown_args else ())]:
                self.refuse(name)
            return tuple(self.build(namespace))
        from_file = [text for name, value in entries.items() for text in (f"--{name}", str(value))]
        return (*self.build(namespace), *([from_file, flags] if separate_remaining_strings else [from_file + flags]))


def _is_model_config(options: type) -> bool:
    return issubclass(options, ModelConfig)


@dataclass
class DatasetMixtureConfig:
    datasets: list[str] = field(default_factory=list, metadata={"help": "The datasets, listed in a YAML file."})
    streaming: bool = option(False, "Read the datasets as streams.")
    test_split_size: float | None = option(None, "Hold out this share of the rows as the split `test`.")


def get_dataset(mixture_config: DatasetMixtureConfig) -> DatasetDict:
    mixture, size = load_mixture(mixture_config.datasets, mixture_config.streaming), mixture_config.test_split_size
    check(not (size and mixture_config.streaming), "`test_split_size` cannot hold rows out of a stream.")
    return mixture.train_test_split(size, seed=0) if size else DatasetDict(train=mixture)


def get_kbit_device_map() -> dict[str, int] | None:
    return {"": PartialState().local_process_index} if torch.accelerator.is_available() else None


def get_peft_config(model_args: ModelConfig) -> Any:
    if not model_args.use_peft:
        return None
    targets: Any = model_args.lora_target_modules
    if targets and len(targets) == 1:  # PEFT takes `all-linear` and patterns only as a bare string
        is_names = re.fullmatch(r"[\w., ]+", targets[0])
        targets = targets[0].replace(",", " ").split() if is_names else targets[0]
    return require("peft", extra="peft", feature="`--use_peft`").LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=targets,
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> BitsAndBytesConfig | None:
    if not (model_args.load_in_4bit or model_args.load_in_8bit):
        return None
    return BitsAndBytesConfig(
        load_in_8bit=model_args.load_in_8bit,
        load_in_4bit=model_args.load_in_4bit,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )

"""Run a command on several processes through `accelerate launch`, whose flags it takes."""

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

import psutil
import torch
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command, launch_command_parser
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from burnish.cli.parsing import Parser
from burnish.extras import require

_LAUNCHED = "BURNISH_LAUNCHED"

_ZERO = ["--use_deepspeed", "--zero_stage"]
PRESETS = {
    "single_gpu": ["--num_processes", "1"],
    "multi_gpu": ["--multi_gpu"],
    "zero1": [*_ZERO, "1"],
    "zero2": [*_ZERO, "2"],
    "zero3": [*_ZERO, "3", "--zero3_init_flag", "true", "--zero3_save_16bit_model", "true"],
    "fsdp2": [
        *("--use_fsdp", "--fsdp_version", "2", "--fsdp_reshard_after_forward", "true"),
        *("--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "--fsdp_state_dict_type", "FULL_STATE_DICT"),
    ],
}


def launch_options(
    parser: Parser, flags: Sequence[str], entries: dict[str, Any], namespace: argparse.Namespace
) -> argparse.Namespace | None:
    """Read what the trainer's `parser` left over. None means that this process is the one to train."""
    launcher = launch_command_parser()
    launcher.add_argument("--accelerate_config", "--accelerate-config")
    launcher.add_argument("--nproc_per_node", "--nproc-per-node", dest="num_processes", type=int)
    launcher.error = parser.error  # or it would print all its flags, and exit
    known = launcher._option_string_actions
    for flag in flags:
        if flag.startswith("--") and flag.partition("=")[0] not in known:
            parser.refuse(flag)
    given = []
    for name, value in entries.items():
        if f"--{name}" not in known:
            parser.refuse(name, f"{namespace.config}: ")
        value = "no" if value is False and known[f"--{name}"].choices else value  # as in `mixed_precision: no`
        given += [f"--{name}"] * bool(value) if known[f"--{name}"].nargs == 0 else [f"--{name}={value}"]
    given += flags

    def parsed(*preset: str) -> argparse.Namespace:
        options = launcher.parse_args([*preset, *given, "--module", "burnish"])
        if options.training_script != "burnish":
            advice = " Name a YAML file with `--config`." * options.training_script.endswith((".yaml", ".yml"))
            raise ValueError(f"unexpected argument `{options.training_script}`.{advice}")
        return options

    options, gpus = parsed(), 0 if namespace.use_cpu else torch.cuda.device_count()
    if _LAUNCHED in os.environ or "LOCAL_RANK" in os.environ or not (given or gpus > 1):
        return None
    if options.accelerate_config in PRESETS:
        options = parsed(*PRESETS[options.accelerate_config])
    elif options.accelerate_config:
        if not Path(options.accelerate_config).is_file():
            raise ValueError(f"`--accelerate_config` must be a file, or one of: {', '.join(PRESETS)}.")
        options.config_file = options.accelerate_config
    if options.use_deepspeed:
        require("deepspeed", extra="deepspeed", feature="ZeRO")
    if not (options.config_file or Path(default_config_file).is_file()):
        options.num_processes = options.num_processes or max(gpus, 1)
        # Otherwise accelerate starts a single process on a CPU, whatever number is asked for.
        options.multi_gpu = options.num_processes > 1 and not (options.use_deepspeed or options.use_fsdp or options.cpu)
    return options


def launch(options: argparse.Namespace, command: str, arguments: Sequence[str]) -> None:
    options.training_script_args = [command, *arguments]
    os.environ[_LAUNCHED] = "1"
    others = set(psutil.Process().children())
    try:
        launch_command(options)
    except (ChildFailedError, CalledProcessError):
        raise ValueError("a training process failed. Its message is above.") from None
    except SignalException as error:
        sys.exit(128 + error.sigval)
    finally:
        del os.environ[_LAUNCHED]
        # Accelerate passes no signal on to a single process, which then saves and ends.
        for child in set(psutil.Process().children()) - others:
            with suppress(psutil.NoSuchProcess):
                child.terminate()
                child.wait()


def finish_ranks() -> None:
    """End a successful run on every rank together. On CPU ranks, this does not return."""
    if not torch.distributed.is_initialized():
        return
    on_cpu = torch.distributed.get_backend() == "gloo"
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    if on_cpu:  # gloo's threads can abort the process while Python takes itself apart
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)

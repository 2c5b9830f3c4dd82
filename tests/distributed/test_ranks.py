"""Two real processes give the losses and weights of one. They run on two GPUs if there are two."""

import importlib.util
import json
import os
import subprocess
import sys
from argparse import Namespace
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from accelerate.utils import prepare_simple_launcher_cmd_env
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from burnish.cli import main
from burnish.cli.launch import PRESETS, launch, launch_options
from burnish.cli.parsing import Parser
from tests import pictures, tiny
from tests.cli.test_commands import history, write_rows
from tests.distributed import worker
from tests.distributed.processes import ENVIRONMENT, ON_GPU, TIMEOUT, free_port, start_fork_server
from tests.distributed.worker import BACKENDS, RESUMED, SCENARIOS, scenarios_of
from tests.generation import vllm_ranks, vllm_source
from tests.online.runs import save_model

pytest.importorskip("peft")

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
TOLERANCE = 2e-3 if ON_GPU else 1e-4
PRESET_NAMES = {name: name.removesuffix(" preset") for name in BACKENDS if name.endswith("preset")}
PRESET_NAMES |= {"single": "single_gpu", "ddp preset": "multi_gpu"}


@contextmanager
def capture_launch_environment():
    """Yield a dict that gets the variables which `launch` sets for its processes, and start none of them."""
    variables = {}

    def record(environment):
        variables.update(environment.items() - inherited.items())

    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch("torch.distributed.run.run", lambda _: record(os.environ)),
        mock.patch(
            "accelerate.commands.launch.simple_launcher",
            lambda options: record(prepare_simple_launcher_cmd_env(options)[1]),
        ),
    ):
        inherited = dict(os.environ)
        yield variables


def capture_preset_environment(preset):
    flags = ["--accelerate_config", preset, *["--num_processes=2"] * (preset != "single_gpu")]
    with capture_launch_environment() as variables:
        launch(launch_options(Parser(), flags, {}, Namespace(use_cpu=False)), "sft", [])
    return variables


@pytest.fixture(scope="module")
def run_ranks():
    with start_fork_server([worker.__name__, *worker.LAZY_IMPORTS]) as run_ranks:
        yield run_ranks


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "tied", tie_word_embeddings=True)
    tiny.save(folder / "wide", hidden_size=256, num_hidden_layers=1, vocab_size=4200, initializer_range=0.05)
    save_model(folder / "stops", tie_word_embeddings=True)
    pictures.save(folder / "llava", "llava")
    pictures.save(folder / "teacher", "llava", seed=1)
    for part in (tiny.classifier("mistral"), tiny.tokenizer()):  # whose layers are not the policy's
        part.save_pretrained(folder / "judge")
    return folder


@pytest.fixture(scope="module")
def run_backend(run_ranks, models, tmp_path_factory):
    """A function that runs a backend's scenarios, and returns the directory of their results."""

    def run_backend(backend):
        directory = tmp_path_factory.mktemp(backend.replace(" ", "-"))
        environment = capture_preset_environment(PRESET_NAMES[backend]) if backend in PRESET_NAMES else {}
        arguments = backend, scenarios_of(backend), models, directory
        run_ranks(worker.main, arguments, 1 if backend == "single" else 2, environment)
        return directory

    return run_backend


@pytest.fixture(scope="module")
def one_process(run_backend):
    return run_backend("single")


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[needs_deepspeed] * ("zero" in name)) for name in BACKENDS]
)
def two_ranks(request, run_backend):
    return request.param, run_backend(request.param)


def test_every_preset_is_tested():
    assert set(PRESET_NAMES.values()) == set(PRESETS)


def results(folder, rank=0):
    return json.loads((folder / f"rank{rank}.json").read_text())


def saved_weights(folder):
    if (folder / "processor_config.json").exists():  # only ZeRO-3 saves these under the names that the model has
        return AutoModelForImageTextToText.from_pretrained(folder).state_dict()
    return load_file(*folder.glob("*.safetensors"))


def ran(name, two_ranks):
    if name not in scenarios_of(two_ranks[0]):
        pytest.skip("the other backends cover it")
    return two_ranks


def assert_same_result(folder, name, expected_folder, expected_name, tolerance):
    found, expected = results(folder)[name], results(expected_folder)[expected_name]
    for metric in ("loss", "eval_loss", "num_tokens", "skipped_steps", "grad_norm", "reward", "eval_reward"):
        ours, theirs = ([entry[metric] for entry in each["log"] if metric in entry] for each in (found, expected))
        if metric != "grad_norm" or "spoil" not in SCENARIOS[expected_name][1]:
            assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 100, nan_ok=True), metric
    assert found["reference"] == pytest.approx(expected["reference"], rel=1e-6)
    assert found["samples"] == expected["samples"]
    for part in (".", "bema") if expected["samples"] else (".",):
        saved = (folder / name / part, expected_folder / expected_name / part)
        ours, theirs = map(saved_weights, saved)
        assert ours.keys() >= theirs.keys()
        torch.testing.assert_close({key: ours[key] for key in theirs}, theirs, rtol=tolerance, atol=tolerance / 20)


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_equal_one_process(name, two_ranks, one_process):
    backend, folder = ran(name, two_ranks)
    wrapper = backend.removesuffix(" preset")
    assert results(folder)[name]["wrapper"] == wrapper
    assert results(folder)[name]["sharded"] == (wrapper in ("zero3", "fsdp2"))
    assert_same_result(folder, name, one_process, name, TOLERANCE)


def test_the_ranks_had_uneven_work(two_ranks):
    first, second = (results(two_ranks[1], rank)["pack_counts"] for rank in (0, 1))
    assert sum(a != b for a, b in zip(first, second, strict=True)) > len(first) / 3


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_equals_an_unbroken_one(name, two_ranks):
    _, folder = ran(name, two_ranks)
    assert_same_result(folder, f"{name} resumed", folder, name, TOLERANCE / 100)


def test_two_ranks_share_a_vllm_engine_and_a_sharded_adapter(run_ranks, model_dir):
    vllm_source.folder()  # skips if there is no source
    run_ranks(vllm_ranks.main, (model_dir,), 2, {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("preset", [None, pytest.param("zero3", marks=needs_deepspeed)])
def test_the_command_takes_launch_flags(preset, run_ranks, model_dir, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_pairs"))
    command = ["dpo", "--model", model_dir, "--dataset_name", data, "--max_steps=3", "--logging_steps=1"]
    command += ["--optim=adamw_torch", "--learning_rate=1e-3", "--bf16=false"]
    main([*command, "--output_dir", str(tmp_path / "one"), "--per_device_train_batch_size=4", "--use_cpu"])

    (tmp_path / "run.yaml").write_text(f"num_processes: 2\naccelerate_config: {preset or 'multi_gpu'}")
    command += ["--output_dir", str(tmp_path / "two"), "--per_device_train_batch_size=2"]
    command += ["--config", str(tmp_path / "run.yaml"), f"--main_process_port={free_port()}"]
    if preset is None:
        environment = os.environ | ENVIRONMENT
        subprocess.run([sys.executable, "-m", "burnish", *command], env=environment, check=True, timeout=TIMEOUT)
    else:  # accelerate starts the processes in the same way for every preset
        with capture_launch_environment() as environment:
            main(command)
        assert environment["ACCELERATE_DEEPSPEED_ZERO_STAGE"] == "3"
        run_ranks(main, (command,), 2, environment)
    assert history(tmp_path / "two") == pytest.approx(history(tmp_path / "one"), rel=TOLERANCE)
    assert (tmp_path / "two" / "model.safetensors").exists()

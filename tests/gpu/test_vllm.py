"""vLLM itself. Each case has its own process, as an engine keeps its GPU memory and process groups."""

import importlib.util
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from accelerate import Accelerator
from datasets import Dataset
from transformers import AutoModelForCausalLM

import burnish
from burnish.generation.protocol import Request, Sampling
from burnish.generation.vllm.client import Client
from burnish.generation.vllm.connect import connect
from burnish.generation.vllm.options import VLLMOptions
from tests import tiny
from tests.distributed.test_ranks import free_port
from tests.generation.vllm_checks import PROMPT, assert_current, nudge

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vllm")]
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": "test-key"}
# The kernels need heads of a usual size.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
TOLERANCE = 0.5  # bf16 is off by up to 0.15, and stale weights by over 5


def lora():
    import peft

    return peft.LoraConfig(target_modules="all-linear", lora_alpha=32)


def follows_the_weights(folder, options, adapter=False, temperature=1.0):
    accelerator = Accelerator(mixed_precision="bf16")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder).to(accelerator.device)
    if adapter:
        model = importlib.import_module("peft").get_peft_model(model, lora())
    sampling = Sampling(temperature, top_p=0.8 if temperature == 1 else 1.0)
    settings = {"sampling": sampling, "extra_sampling": {}, "max_requests": 8}
    generator = connect(model, tiny.tokenizer(), accelerator, VLLMOptions(use_vllm=True, **options), **settings)
    frozen = [(each, each.clone()) for each in model.parameters() if not each.requires_grad]

    for _ in range(3):
        with generator.session():
            # Ranks have unequal numbers of requests.
            requests = [Request(PROMPT, 40, sampling, seed) for seed in range(2 + 3 * accelerator.process_index)]
            completions = generator.generate(requests)
            for completion in completions:
                assert (len(completion.ids), completion.stop) == (40, "length")
                assert_current(model, completion, sampling, TOLERANCE)
            common = Sampling(temperature, stop_ids=tuple(range(100, 200)))
            (stopped,) = generator.generate([Request(PROMPT, 200, common)])
        assert [token in common.stop_ids for token in stopped.ids] == [False] * (len(stopped.ids) - 1) + [True]
        assert stopped.stop == "stop_id"
        nudge(model)
    assert all(torch.equal(now, before) for now, before in frozen)
    generator.close()


def trains(folder, options, adapter=False):
    def even_ids(completion_ids, **_):
        return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

    args = burnish.GRPOConfig(
        output_dir=f"{folder}/run",
        use_vllm=True,
        max_steps=12,
        learning_rate=3e-3,
        per_device_train_batch_size=32,
        max_completion_length=16,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **options,
    )
    rows = Dataset.from_list([{"prompt": row["prompt"]} for row in tiny.rows("completion", 32)])
    trainer = burnish.GRPOTrainer(
        folder, even_ids, args=args, train_dataset=rows, peft_config=lora() if adapter else None
    )
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.05  # only if vLLM got the trained weights


def run(function, *arguments, ranks=1, **keywords):
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
        launcher += [f"--master_port={free_port()}", "--no-python", sys.executable]
    code = f"from tests.gpu.test_vllm import {function.__name__} as case; case(*{arguments!r}, **{keywords!r})"
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus()[:ranks])}
    subprocess.run([sys.executable, *launcher, "-c", code], env=os.environ | OFFLINE | visible, check=True, timeout=900)


def gpus():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path, **SIZES)


@pytest.mark.parametrize("case", [follows_the_weights, trains])
@pytest.mark.parametrize(("sleep", "adapter"), [(False, False), (True, False), (True, True)])
def test_colocated(case, sleep, adapter, folder):
    run(case, folder, {"vllm_enable_sleep_mode": sleep}, adapter)


def test_another_temperature(folder):
    run(follows_the_weights, folder, {}, temperature=0.7)


def test_fused_experts_and_tied_embeddings(tmp_path):
    # Each token uses every expert, so that rounding cannot change the routing.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    folder = tiny.save(tmp_path, "qwen3_moe", tie_word_embeddings=True, **SIZES, **experts)
    run(follows_the_weights, folder, {"vllm_enable_sleep_mode": True})


@needs_two_gpus
@pytest.mark.parametrize("tensor_parallel_size", [1, 2])
def test_two_ranks(tensor_parallel_size, folder):
    run(follows_the_weights, folder, {"vllm_tensor_parallel_size": tensor_parallel_size}, ranks=2)


@contextmanager
def serving(folder):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    command += ["--weight-transfer-config", '{"backend": "nccl"}', "--enable-sleep-mode", "--dtype=bfloat16"]
    environment = os.environ | OFFLINE | {"VLLM_SERVER_DEV_MODE": "1", "CUDA_VISIBLE_DEVICES": gpus()[1]}
    with subprocess.Popen([*command, "--gpu-memory-utilization=0.3"], env=environment) as process:
        try:
            client = Client(f"127.0.0.1:{port}", timeout=600)
            client.wait_until_up()
            yield client
        finally:
            process.terminate()


@needs_two_gpus  # NCCL cannot join two processes on one
def test_a_server_through_several_runs(folder):
    with serving(folder) as server:
        options = {"vllm_mode": "server", "vllm_server_base_url": server.url, "vllm_group_port": free_port()}
        run(follows_the_weights, folder, options)
        server.post("/sleep?level=2")
        run(follows_the_weights, folder, options, adapter=True)
        server.post("/pause")
        server.post("/start_weight_update")
        run(trains, folder, options)

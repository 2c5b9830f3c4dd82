"""The engine in CUDA graphs, and the online trainers."""

import logging
from statistics import fmean

import pytest
import torch

from burnish.generation import graphs, scheduler
from burnish.generation.protocol import Sampling
from tests.generation.test_engine import assert_plain_logps, generate, plain_greedy, requests
from tests.models import families
from tests.online.runs import save_model, train
from tests.trainers.runs import logged

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(scheduler, "_SMALLEST_SAVING", 4)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(graph) or replay(graph))
    return calls


@pytest.mark.parametrize("name", [*families.ON_TREE, *families.ON_ROWS])
def test_greedy_output_equals_generate(name, replays):
    model, asked = families.build(name).cuda(), requests()
    assert [each.ids.tolist() for each in generate(model, asked)] == [plain_greedy(model, each) for each in asked]


@pytest.mark.parametrize("name", ["grouped heads", "local and global layers", "learned positions"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 2e-3), (torch.bfloat16, 0.15), (torch.float16, 0.03)])
def test_steps_replay_graphs_and_give_plain_logps(name, dtype, tolerance, replays):
    model, asked = families.build(name).cuda(), requests(Sampling(), copies=12)
    assert_plain_logps(model, asked, generate(model, asked, autocast_dtype=dtype), tolerance)
    assert len(replays) == max(each.max_tokens for each in asked)
    assert len(set(replays)) <= 3


def test_a_model_that_waits_for_the_gpu_runs_without_graphs(replays, caplog):
    model, asked = families.build("grouped heads").cuda(), requests(Sampling())
    model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].sum().item() and None)
    with caplog.at_level(logging.WARNING, graphs.__name__):
        assert_plain_logps(model, asked, generate(model, asked), 2e-3)
    assert not replays and "without CUDA graphs" in caplog.text


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "PPO"])
def test_a_tiny_model_learns_in_mixed_precision(method, replays, tmp_path):
    options = {"GRPO": {}, "RLOO": {"beta": 0.001}, "PPO": {"kl_coef": 0.001, "learning_rate": 3e-3}}[method]
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "per_device_train_batch_size": 16, "max_steps": 45}
    trainer = train(method, save_model(tmp_path / "model"), tmp_path, use_cpu=False, bf16=None, **settings | options)
    rewards = logged(trainer, "reward")
    assert replays and fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2

"""Separate jobs that share an `output_dir`."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import requests
import torch

from burnish.cli import main
from burnish.cluster.folder import RunFolder
from burnish.cluster.training import Training
from burnish.experience.buffer import Rules
from burnish.generation.protocol import Completion
from burnish.rollout.calls import Call, encode_calls
from burnish.signals import Interrupted
from burnish.workflows.auxiliary import AuxiliaryOptions
from tests import tiny
from tests.cli.test_commands import write_rows
from tests.cluster import agents
from tests.cluster.runs import assert_same_weights, command, metrics, run, trainer_run


@contextmanager
def job(*arguments):
    process = subprocess.Popen([sys.executable, "-m", "burnish", *arguments], stdout=subprocess.PIPE, text=True)
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_exploring_and_training_apart_equal_the_trainer(policy_dir, tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", tiny.rows("chat_prompts", 2))
    both = command(policy_dir, tmp_path, eval_dataset_name=held_out, do_eval=True)
    with job(*both, "--mode=explore") as exploring:
        trainer_run(policy_dir, tmp_path)
        main([*both, "--mode=train"])
        assert exploring.wait(60) == 0
    assert_same_weights(tmp_path / "out", tmp_path / "expected")
    assert len(metrics(tmp_path / "out", "eval_reward")) == 1
    with pytest.raises(SystemExit, match="holds an earlier run"):
        main([*both, "--mode=train"])


@pytest.mark.parametrize(("max_staleness", "step_count"), [(None, 7), (1, 2)])
def test_served_groups_are_all_used_or_reported(max_staleness, step_count, policy_dir, tmp_path, caplog, monkeypatch):
    """Seven groups were served with the initial weights, before the trainer started."""

    async def stop_when_waiting(training):
        await report_wait(training)
        raise Interrupted

    report_wait, folder = Training._report_wait, RunFolder(tmp_path / "out")
    monkeypatch.setattr(Training, "_report_wait", stop_when_waiting)
    monkeypatch.setattr("burnish.cluster.training._EXTERNAL_WAIT_SECONDS", 0)
    calls = encode_calls([Call(np.array([5, 6]), Completion(np.array([7]), "stop_id", np.float32([-5])), version=0)])
    with folder.claimed("serve", False), closing(folder.make_buffer("grpo", None, Rules(2), 5)) as buffer:
        for index in range(14):
            buffer.append(str(index), calls, 0, {})
            buffer.reward(str(index), index % 2)
    options = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 7, "save_strategy": "no"}
    output = run(policy_dir, tmp_path, "--mode=train", dataset_name=None, max_staleness=max_staleness, **options)
    assert metrics(output, "staleness/max") == list(range(step_count))
    if max_staleness is not None:
        assert "5 groups have been discarded unread, as they exceeded `max_staleness`, which is 1" in caplog.text
        assert "Step 3 waits for 1 groups: 0 are ready, 0 await rewards, and 5 were discarded" in caplog.text


def test_an_agent_that_speaks_openais_api_is_trained(policy_dir, tmp_path):
    openai = pytest.importorskip("openai")
    _, config = command(policy_dir, tmp_path, dataset_name=None, max_steps=3, max_staleness=3)

    def agent(url, episode):
        client, messages = openai.OpenAI(base_url=f"{url}/episodes/{episode}/v1", api_key="-"), []
        for _ in range(2):
            messages.append({"role": "user", "content": "the cat"})
            said = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
            messages.append({"role": "assistant", "content": said})
        requests.post(f"{url}/episodes/{episode}/reward", json={"reward": agents.rate(said)}).raise_for_status()
        return agents.rate(said)

    with job("serve", config, "--port=0") as server, ThreadPoolExecutor(1) as threads:
        url = next(line for line in server.stdout if line.startswith("Serving at")).split()[2].removesuffix("/v1")
        rewards = [threads.submit(agent, url, number) for number in range(24)]
        main(["run", config, "--mode=train"])
        while requests.get(f"{url}/health").json()["version"] < 3:
            assert server.poll() is None
        judge = AuxiliaryOptions("any", base_url=f"{url}/v1", max_tokens=5)
        remote, local = (
            asyncio.run(each.load(torch.device("cpu")).chat(tiny.turn("user", "yes")))
            for each in (judge, replace(judge, model=str(tmp_path / "out"), base_url=None))
        )
        server.terminate()
        assert server.wait(30) == 143
    assert remote == local  # so the server has the trained weights
    given = [each.result() for each in rewards]
    assert metrics(tmp_path / "out", "reward") == pytest.approx([sum(given[at : at + 8]) / 8 for at in (0, 8, 16)])
    assert min(metrics(tmp_path / "out", "grad_norm")) > 0

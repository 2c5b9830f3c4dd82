"""Trainers' checkpoints of format 1, with all that a trainer keeps beside the weights."""

import json
import shutil
from pathlib import Path

import pytest

import burnish
from tests.trainers.runs import build

STORED = Path(__file__).parent / "checkpoints"
PROMPTS = [{"prompt": f"{first} {second}"} for first in "abcd" for second in "ef"]
PAIRS = [row | {"chosen": " g h", "rejected": " h a b"} for row in PROMPTS]


def by_place(completions, **_):
    return [float(at**2) for at in range(len(completions))]


def trainer_for(method, folder):
    rewarded = {"reward_funcs": by_place}
    groups = {"num_generations": 2, "max_completion_length": 4, "num_iterations": 2, "priority_sampling": True}
    rows, options = {
        "DPO": (PAIRS, {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        "BCO": (PAIRS, {"trainer": {"callbacks": [burnish.BEMACallback(update_freq=1)]}}),
        "GRPO": (PROMPTS, groups | {"beta": 0.1, "trainer": rewarded}),
        "PPO": (PROMPTS, {"response_length": 4, "num_ppo_epochs": 2, "num_sample_generations": 0, "trainer": rewarded}),
    }[method]
    options |= {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 2}
    return build(method, str(folder / "model"), rows, folder / method, **options)


@pytest.mark.parametrize("method", ["DPO", "BCO", "GRPO", "PPO"])
def test_a_run_goes_on_as_it_did_unbroken(method, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    trainer = trainer_for(method, tmp_path)
    trainer.train(resume_from_checkpoint=True)
    expected = json.loads((STORED / "unbroken.json").read_text())[method]
    *_, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert {name: last[name] for name in expected["log"]} == pytest.approx(expected["log"], rel=1e-3, abs=1e-5)
    norm = trainer._transformer.model.norm.weight
    assert norm.tolist() == pytest.approx(expected["norm"], abs=1e-4)  # which takes the optimizer's state

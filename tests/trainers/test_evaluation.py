"""Evaluation metrics are over all rows, whatever the batch size."""

import pytest
from datasets import Dataset

from tests import tiny
from tests.trainers.methods import ROW_KINDS, build_method


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_one_reward_among_nine_prompts_averages_one_ninth(method, model_dir, tmp_path):
    def reward(prompts, log_metric, **_):
        rewards = [float(prompt == "yes") for prompt in prompts]
        log_metric("hit_rate", sum(rewards) / len(rewards))
        return rewards

    options = {"num_generations_eval": 1} if method == "GRPO" else {}
    trainer = build_method(method, model_dir, tmp_path, trainer={"reward_funcs": reward}, **options)
    metrics = trainer.evaluate(Dataset.from_dict({"prompt": ["no"] * 8 + ["yes"]}))
    for name in ["reward", "rewards/reward/mean", "hit_rate", *(["objective/scores"] if method == "PPO" else [])]:
        assert metrics[f"eval_{name}"] == pytest.approx(1 / 9)
    assert metrics["eval_reward_std"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("method", ["SFT", "DPO", "KTO", "BCO", "ORPO", "Reward", "PRM", "RLOO", "OnlineDPO"])
def test_metrics_do_not_depend_on_the_evaluation_batch_size(method, model_dir, tmp_path):
    options = {"loss_type": "apo_zero_unpaired"} if method == "KTO" else {}
    trainer = build_method(method, model_dir, tmp_path, max_steps=1, **options)
    trainer.train()
    results = []
    for batch_size in (4, 32):
        trainer.args.per_device_eval_batch_size = batch_size
        metrics = trainer.evaluate(Dataset.from_list(tiny.rows(ROW_KINDS[method], 9, seed=1)))
        results.append({name: value for name, value in metrics.items() if "time" not in name and "second" not in name})
    if method in ("SFT", "ORPO", "PRM"):  # as in TRL, the loss is each batch's mean over tokens, weighted by its rows
        results = [{name: value for name, value in metrics.items() if name != "eval_loss"} for metrics in results]
    assert len(results[0]) >= 3
    assert results[0] == pytest.approx(results[1], rel=1e-3, abs=1e-4)

import json
import math
import sys
from statistics import fmean
from unittest.mock import Mock, create_autospec

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import burnish
from burnish.data.rows import DataError
from burnish.trainers.online import completions
from burnish.trainers.online.groups import GroupTrainer
from tests import tiny
from tests.online.runs import build, record_episodes, save_model, script, share_low, train
from tests.trainers.runs import assert_same_run, logged, weights

ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 0.01, "weight_decay": 0.1}
TIMES = ("step_time", "eps")


def advantages_for(rewards, policy_dir, tmp_path, method="GRPO", **options):
    sizes = {"per_device_train_batch_size": len(rewards), "num_generations": len(rewards), "max_steps": 1, "beta": 0.0}
    trainer = train(method, policy_dir, tmp_path, lambda **_: rewards, log_completions=True, **sizes, **options)
    return Dataset.from_parquet(str(tmp_path / "completions" / "completions_00001.parquet"))["advantage"], trainer


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_a_missing_reward_is_no_reward_of_zero(method, policy_dir, tmp_path):
    advantages, trainer = advantages_for([1, None, 1], policy_dir, tmp_path, method)
    assert list(advantages) == [0, 0, 0]
    assert logged(trainer, "grad_norm") == [0] and logged(trainer, "reward") == [1]


def test_baselines_keep_their_precision_in_a_bf16_run(policy_dir, tmp_path):
    advantages, _ = advantages_for([1, 1, 1, 1.0078125], policy_dir, tmp_path, bf16=True, scale_rewards="none")
    assert list(advantages) == [-0.001953125] * 3 + [0.005859375]


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
@pytest.mark.parametrize("bf16", [False, True])
def test_unchanged_weights_give_a_ratio_of_one_under_filters(method, bf16, policy_dir, tmp_path):
    options = {"temperature": 0.7, "top_p": 0.8, "epsilon": 0.03 if bf16 else 1e-3, "num_iterations": 2, "max_steps": 2}
    trainer = train(method, policy_dir, tmp_path, learning_rate=0.0, bf16=bf16, **options)
    assert logged(trainer, "clip_ratio/region_mean") == [0, 0]
    assert logged(trainer)[1] == pytest.approx(logged(trainer)[0], abs=1e-4)


def test_a_larger_generation_batch_leaves_the_gradients_scale(policy_dir, tmp_path):
    def mean_loss(steps):
        options = {"steps_per_generation": steps, "shuffle_dataset": False, "learning_rate": 0.0, "loss_type": "cispo"}
        trainer = build(
            "GRPO", policy_dir, tmp_path, lambda prompts, **_: [0, 1] * (len(prompts) // 2), max_steps=4, **options
        )
        answers = iter([[5, 3], [8, 3]] * 16)
        script(trainer, lambda _: next(answers))
        trainer.train()
        return fmean(logged(trainer))

    assert mean_loss(4) == pytest.approx(mean_loss(1), rel=1e-4)


@pytest.mark.parametrize("baseline", ["mean", "logavgexp"])
def test_opmd_follows_its_formula(baseline, policy_dir, tmp_path):
    options = {"loss_type": "opmd", "opmd_tau": 0.5, "opmd_baseline": baseline, "max_steps": 1, "learning_rate": 1.0}
    trainer = build("GRPO", policy_dir, tmp_path, **options)
    batches, before = record_episodes(trainer), weights(trainer)
    trainer.train()

    model, (episodes,) = AutoModelForCausalLM.from_pretrained(policy_dir), batches
    rewards = np.array([episode.rewards for episode in episodes]).reshape(2, 4)
    baselines = rewards.mean(1) if baseline == "mean" else 0.5 * np.log(np.exp(rewards / 0.5).mean(1))
    gains = (rewards - baselines[:, None]).flatten()
    loss = torch.cat(
        [-gain * tiny.plain_logps(model, each.sample()) / 1.5 for gain, each in zip(gains, episodes, strict=True)]
    ).mean()
    loss.backward()
    assert logged(trainer) == pytest.approx([loss.item()], abs=1e-5)
    assert tiny.relative_error(before - weights(trainer), tiny.take_gradient(model)) < 1e-3


def only_some_prompts(prompts, completion_ids, **_):
    return [
        reward * (len(prompt[-1]["content"]) % 3 == 0)
        for prompt, reward in zip(prompts, share_low(completion_ids), strict=True)
    ]


@pytest.mark.parametrize(
    ("method", "options"), [("GRPO", {}), ("GRPO", {"loss_type": "grpo"}), ("RLOO", {"beta": 0.0})]
)
def test_samples_without_advantage_are_skipped_and_nothing_changes(method, options, policy_dir, tmp_path, monkeypatch):
    def run():
        trainer, computed = build(method, policy_dir, tmp_path, only_some_prompts, max_steps=8, **options, **ADAM), []
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, ids, out: computed.append(ids[0].numel() * out.requires_grad))
        trainer.train()
        return trainer, sum(computed)

    skipping, fewer = run()
    monkeypatch.setattr(GroupTrainer, "needs_training", lambda *_: True)
    plain, tokens = run()
    assert_same_run(skipping, plain, ignoring=TIMES)
    assert fewer < tokens * 0.6
    assert 0 in logged(skipping, "grad_norm"), "a step with nothing to learn must still move Adam on"


def test_dynamic_sampling_fills_steps_with_groups_that_differ(policy_dir, tmp_path):
    trainer = train("GRPO", policy_dir, tmp_path, only_some_prompts, dynamic_sampling=True, max_steps=4)
    assert logged(trainer, "frac_reward_zero_std") == [0] * 4
    assert max(logged(trainer, "dynamic_sampling/batches")) > 1
    options = {"dynamic_sampling": True, "dynamic_sampling_max_batches": 3, "max_steps": 1}
    hopeless = train("GRPO", policy_dir, tmp_path, lambda prompts, **_: [0] * len(prompts), **options)
    assert logged(hopeless, "dynamic_sampling/batches") == [3]


@pytest.mark.parametrize("method", ["GRPO", "RLOO", "PPO"])
def test_packs_and_generation_memory_change_nothing(method, policy_dir, tmp_path):
    small = {"max_tokens_per_pack": 60, "generation_cache_gb": 3e-5, "gradient_checkpointing": True}
    assert_same_run(train(method, policy_dir, tmp_path, **small), train(method, policy_dir, tmp_path), ignoring=TIMES)


@pytest.mark.parametrize(
    ("method", "family", "options"),
    [
        ("GRPO", "llama", {}),
        ("GRPO", "bloom", {"loss_type": "opmd"}),
        ("RLOO", "llama", {"num_generations": 4, "beta": 0.001}),
        ("PPO", "llama", {"kl_coef": 0.001, "learning_rate": 3e-3, "num_ppo_epochs": 2}),
    ],
)
def test_a_tiny_model_learns(method, family, options, tmp_path):
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "per_device_train_batch_size": 16, "max_steps": 45}
    rewards = logged(train(method, save_model(tmp_path / "model", family), tmp_path, **settings | options), "reward")
    assert fmean(rewards[:3]) < 0.75 and fmean(rewards[-3:]) > 0.9


def lora():
    return {"peft_config": pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM")}


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {"num_iterations": 2, "steps_per_generation": 2, "beta": 0.1}),
        ("GRPO", {"sync_ref_model": True, "ref_model_sync_steps": 2, "beta": 0.1, "mask_truncated_completions": True}),
        ("GRPO", {"dynamic_sampling": True, "rewards": only_some_prompts, "gradient_accumulation_steps": 2}),
        ("GRPO", {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}),
        ("GRPO", {"rows": Dataset.from_list(tiny.rows("chat_prompts", 5)).to_iterable_dataset()}),
        ("RLOO", {"num_iterations": 2, "trainer": lora}),
        ("PPO", {"kl_target": 0.01, "kl_horizon": 8, "num_mini_batches": 2}),
        ("PPO", {"trainer": lora}),
    ],
    ids=lambda each: each if isinstance(each, str) else ",".join(each),
)
def test_a_resumed_run_equals_an_unbroken_one(method, options, policy_dir, tmp_path):
    def run(folder, **more):
        settings = {**options, "trainer": options.get("trainer", dict)(), "save_strategy": "steps", "save_steps": 3}
        return train(method, policy_dir, tmp_path / folder, max_steps=6, **settings, **ADAM, **more)

    unbroken = run("first")
    resumed = run("second", resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-3"))
    assert logged(resumed, "reward") == logged(unbroken, "reward")
    assert logged(resumed, "num_tokens") == logged(unbroken, "num_tokens")
    assert torch.equal(weights(resumed), weights(unbroken))


@pytest.mark.parametrize(
    ("spoiled", "message"),
    [
        ([1.0], "returned 1 rewards for 8"),
        ([0.0] * 7 + [math.nan], "returned nan"),
        (["1"] * 8, "returned '1'"),
        (None, "must return a list"),
    ],
)
def test_a_bad_reward_is_named_and_the_last_checkpoint_survives(spoiled, message, policy_dir, tmp_path):
    def my_reward(completion_ids, trainer_state, **_):
        return spoiled if trainer_state.global_step == 2 else share_low(completion_ids)

    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(ValueError, match=f"`my_reward` {message}"):
        train("GRPO", policy_dir, tmp_path, [share_low, my_reward], **saving)
    resumed = train("GRPO", policy_dir, tmp_path, [share_low, share_low], resume_from_checkpoint=True, **saving)
    assert torch.equal(weights(resumed), weights(train("GRPO", policy_dir, tmp_path / "whole", [share_low, share_low])))


def test_reward_functions_get_trls_arguments_and_async_ones_run_together(policy_dir, tmp_path):
    import asyncio

    seen, waiting = {}, []

    def plain(log_metric, log_extra, **arguments):
        seen.update(arguments)
        log_metric("own", 2.5)
        log_extra("twice", [2 * each for each in arguments["answer"]])
        return torch.tensor(arguments["answer"])

    async def meets_the_other(prompts, **_):
        waiting.append(1)
        for _ in range(500):
            await asyncio.sleep(0.01 * (len(waiting) < 2))
        return [len(waiting)] * len(prompts)

    rows = [row | {"answer": index} for index, row in enumerate(tiny.rows("chat_prompts", 2))]
    options = {"max_steps": 1, "shuffle_dataset": False, "log_completions": True}
    trainer = train("GRPO", policy_dir, tmp_path, [meets_the_other, meets_the_other, plain], rows, **options)
    assert seen.keys() == {"prompts", "completions", "completion_ids", "answer", "trainer_state"}
    assert seen["prompts"] == [row["prompt"] for row in rows for _ in range(4)]
    texts = tiny.tokenizer().batch_decode(seen["completion_ids"], skip_special_tokens=True)
    assert seen["completions"] == [tiny.turn("assistant", text) for text in texts]
    entry = trainer.state.log_history[0]
    assert (entry["own"], entry["reward"], entry["rewards/meets_the_other_2/mean"]) == (2.5, 4.5, 2)
    (saved,) = (tmp_path / "completions").iterdir()
    table = Dataset.from_parquet(str(saved))
    assert list(table["twice"]) == [0] * 4 + [2] * 4
    assert json.loads(table["completion"][0]) == seen["completions"][0]


def test_a_run_shows_completions_as_text(policy_dir, tmp_path, capsys):
    trainer = build("GRPO", policy_dir, tmp_path, disable_tqdm=False, max_steps=1)
    script(trainer, lambda _: tiny.tokenizer().encode("yes \x1b[2J<|end|>"))
    trainer.train()
    shown = capsys.readouterr().out
    assert "mean reward" in shown and "mean length" in shown and "yes \\x1b[2J" in shown


def test_completions_go_to_reporters_and_the_hub(policy_dir, tmp_path, monkeypatch):
    reporter, uploader = Mock(Table=lambda dataframe: dataframe), Mock()
    monkeypatch.setitem(sys.modules, "wandb", reporter)
    monkeypatch.setattr(
        completions, "CommitScheduler", create_autospec(completions.CommitScheduler, return_value=uploader)
    )
    options = {
        "log_completions": True,
        "log_unique_prompts": True,
        "log_completions_hub_repo": "me/logs",
        "max_steps": 1,
    }
    trainer = build("GRPO", policy_dir, tmp_path, **options)
    trainer.args.report_to = ["wandb"]
    trainer.train()
    assert len(reporter.log.call_args.args[0]["completions"]) == 2
    assert len(Dataset.from_parquet(str(tmp_path / "completions" / "completions_00001.parquet"))) == 8
    assert completions.CommitScheduler.call_args.kwargs["folder_path"] == tmp_path / "completions"
    uploader.trigger.assert_called_once()


def test_a_rollout_function_may_use_the_generator_and_mask_tokens(policy_dir, tmp_path):
    def rollout(prompts, trainer):
        turns = trainer.generate(prompts)
        return {
            "prompt_ids": [turn["prompt_ids"] for turn in turns],
            "completion_ids": [turn["completion_ids"] + [7, 8] for turn in turns],
            "logprobs": [turn["logprobs"] + [0.0, 0.0] for turn in turns],
            "env_mask": [[1] * len(turn["completion_ids"]) + [0, 0] for turn in turns],
            "own": [len(turn["text"]) for turn in turns],
        }

    trainer = build("GRPO", policy_dir, tmp_path, lambda own, **_: own, trainer={"rollout_func": rollout}, max_steps=1)
    batches = record_episodes(trainer)
    trainer.train()
    model = AutoModelForCausalLM.from_pretrained(policy_dir)
    for episode in batches[0]:
        np.testing.assert_allclose(episode.logps, tiny.plain_logps(model, episode.sample()).detach(), atol=1e-4)
    assert logged(trainer, "grad_norm")[0] > 0

    short = {"rollout_func": lambda prompts, _: {"prompt_ids": [[4]], "completion_ids": [[5]], "logprobs": None}}
    with pytest.raises(ValueError, match="got 8 prompts, but returned 1"):
        train("GRPO", policy_dir, tmp_path, trainer=short)


def test_generation_kwargs_reach_the_generator(policy_dir, tmp_path):
    given = {"min_new_tokens": 4, "max_new_tokens": 5, "suppress_tokens": list(range(200, 384)), "use_cache": True}
    trainer = train("GRPO", policy_dir, tmp_path, generation_kwargs=given, max_steps=1)
    assert logged(trainer, "completions/min_length") == logged(trainer, "completions/max_length") == [5]
    assert logged(trainer, "reward")[0] >= 1


def test_a_completion_ends_with_the_models_context(tmp_path):
    model = tiny.save(tmp_path / "short", "gpt2", max_position_embeddings=40, n_positions=40)
    trainer = train("GRPO", model, tmp_path, rows=[{"input_ids": [5] * 37}] * 2, max_steps=1)
    assert logged(trainer, "completions/max_length") == [3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"question": "a"}] * 4, "needs a `prompt` column"),
        ([{"prompt": "a"}] * 3 + [{"prompt": None}], "row 3: `prompt` is missing"),
        ([{"prompt": "a"}, {"prompt": ""}], "row 1: its prompt is empty"),
        ([{"prompt": "a"}, {"prompt": "a b " * 2000}], "row 1: its prompt has .* no room for an answer"),
        ([{"prompt": tiny.turn("customer", "a")}] * 2, "row 0: .* unknown role"),
        ([{"prompt": "a"}], "fewer rows than the 2 prompts"),
    ],
)
def test_bad_prompts_fail_before_training(rows, message, policy_dir, tmp_path):
    with pytest.raises(DataError, match=message):
        build("GRPO", policy_dir, tmp_path, rows=rows)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("GRPO", {"num_generations": 3}, "not a multiple of `num_generations`"),
        ("GRPO", {"generation_batch_size": 16, "steps_per_generation": 4}, "not both"),
        ("GRPO", {"loss_type": "ppo"}, "`loss_type` is 'ppo'"),
        ("GRPO", {"top_p": 0.0}, "`top_p`"),
        ("GRPO", {"reward_weights": [1, 2]}, "`reward_weights` must have one entry"),
        ("GRPO", {"rewards": None}, "There is no reward"),
        ("GRPO", {"generation_kwargs": {"num_beams": 2}}, "`num_beams`"),
        ("RLOO", {"sync_ref_model": True, "beta": 0.0}, "`sync_ref_model`"),
        ("PPO", {"num_mini_batches": 3}, "`num_mini_batches`"),
    ],
)
def test_bad_options_are_named(method, options, message, policy_dir, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(method, policy_dir, tmp_path, **options)


def test_a_language_model_is_not_taken_for_a_reward_model(policy_dir, tmp_path):
    with pytest.raises(ValueError, match="not a trained reward model"):
        build("GRPO", policy_dir, tmp_path, policy_dir)


def test_ppo_adapts_its_kl_weight_and_saves_an_ordinary_model(policy_dir, tmp_path):
    from burnish.experimental.ppo import PPOTrainer

    assert PPOTrainer is burnish.PPOTrainer
    held_out = {"eval_dataset": Dataset.from_list(tiny.rows("chat_prompts", 3, seed=2))}
    trainer = train("PPO", policy_dir, tmp_path, trainer=held_out, kl_target=1e-4, kl_horizon=16, max_steps=3)
    divergences, expected = logged(trainer, "objective/kl"), [0.05]
    for divergence in divergences[:-1]:
        expected.append(expected[-1] * (1.1 if divergence > 1e-3 else 0.9))
    assert divergences[0] == pytest.approx(0, abs=1e-5)
    assert logged(trainer, "objective/kl_coef") == pytest.approx(expected)
    assert 0 < trainer.evaluate()["eval_reward"] < 1.1
    trainer.save_model()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), trainer.policy_model.state_dict()
    )


def test_ppo_agrees_with_plain_formulas(policy_dir, tmp_path):
    critic, options = (
        tiny.classifier(),
        {"num_ppo_epochs": 1, "max_steps": 1, "gamma": 0.9, "lam": 0.8, "temperature": 1.0},
    )
    models = {"value_model": tiny.classifier(), "ref_model": tiny.model(seed=5)}
    trainer = build("PPO", policy_dir, tmp_path, trainer=models, learning_rate=1.0, stop_token=None, **options)
    batches, before = record_episodes(trainer), weights(trainer)
    trainer.train()

    policy, rows = AutoModelForCausalLM.from_pretrained(policy_dir), []
    for episode in batches[0]:
        logps = tiny.plain_logps(policy, episode.sample())
        values = critic.score(critic.model(torch.from_numpy(episode.ids)[None]).last_hidden_state)[0, -13:-1, 0]
        rewards = (-0.05 * (logps - tiny.plain_logps(tiny.model(seed=5), episode.sample()))).tolist()
        rewards[-1] += episode.rewards[0]
        states = [*values.tolist(), 0]
        residuals = [rewards[time] + 0.9 * states[time + 1] - states[time] for time in range(12)]
        advantages = [sum(0.72**ahead * each for ahead, each in enumerate(residuals[time:])) for time in range(12)]
        rows.append(torch.stack([logps, values, torch.tensor(advantages)]))
    logps, values, advantages = torch.cat(rows, dim=1)
    advantages = advantages.detach()
    value_loss = 0.5 * (values - values.detach() - advantages).square().mean()
    (-((advantages - advantages.mean()) / advantages.std() * logps).mean() + 0.1 * value_loss).backward()
    expected = torch.cat([tiny.take_gradient(policy), tiny.take_gradient(critic)])
    assert tiny.relative_error(before - weights(trainer), expected) < 1e-3

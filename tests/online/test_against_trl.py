"""TRL is made to say what Burnish sampled. Every logged number and the final weights must then agree."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM

import burnish
from burnish.data.sample import Sample
from burnish.ops.policy import POLICY_LOSSES
from tests import tiny
from tests.online.runs import build, record_episodes, replay_in_trl, save_model, script, share_low, shortness
from tests.releases import OLD, release
from tests.trainers.runs import assert_same_run, logged, weights
from tests.trainers.test_against_trl import OLD_TRL, fixed_later, trl

OFF_POLICY = {"num_iterations": 2, "max_steps": 4, "learning_rate": 0.3}


def compare(method, model, tmp_path, arguments=dict, ignoring=(), **options):
    trainers = []
    for library in (burnish, trl):
        transformers.set_seed(42)
        trainers.append(build(method, model, tmp_path, library=library, trainer=arguments(), **options))
    ours, theirs = trainers
    batches = record_episodes(ours)
    ours.train()
    replay_in_trl(theirs, batches)
    theirs.train()
    for own, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        if "num_tokens" not in other:  # TRL logs it only after generating
            own.pop("num_tokens", None)
    # TRL 1.5.1 takes extremes of the clip ratio over ranks, and not over sequences.
    ignoring = ("step_time", *ignoring, *(("low_min", "high_max") if OLD_TRL else ()))
    assert_same_run(ours, theirs, ignoring=ignoring, tolerance=5e-4)
    assert logged(ours, "grad_norm")[0] > 0
    return ours


@pytest.fixture
def policy_dir(policy_dir, tmp_path):
    if not OLD_TRL:
        return policy_dir
    return tiny.save(tmp_path / "one-stop")  # TRL 1.5.1 knows only the tokenizer's EOS


@pytest.mark.parametrize("loss_type", [name for name in POLICY_LOSSES if name != "opmd"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_every_loss_on_and_off_policy(loss_type, level, policy_dir, tmp_path):
    if OLD_TRL and (loss_type, level) == ("luspo", "token"):
        pytest.skip("TRL 1.5.1 counts each token as often as its sequence is long")
    options = {"loss_type": loss_type, "importance_sampling_level": level, "epsilon": 0.02, "epsilon_high": 0.05}
    options |= {"epsilon_high": 1.02} if loss_type == "cispo" else {}
    ours = compare("GRPO", policy_dir, tmp_path, **options, **OFF_POLICY)
    if POLICY_LOSSES[loss_type].clips:
        assert max(logged(ours, "clip_ratio/region_mean")) > 0


def sometimes_none(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[0] % 5 for ids in completion_ids]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_p": 0.8, **OFF_POLICY},
        {"beta": 0.3, "use_bias_correction_kl": False, **OFF_POLICY},
        {"beta": 0.3, "use_bias_correction_kl": True, "sync_ref_model": True, "ref_model_sync_steps": 1},
        {"scale_rewards": "batch"},
        {"scale_rewards": False, "shuffle_dataset": False},
        {"delta": 1.03, **OFF_POLICY},
        {"top_entropy_quantile": 0.3},
        {"off_policy_mask_threshold": 0.01, **OFF_POLICY},
        {
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 3,
            "max_steps": 7,
            "ignoring": ["entropy"],
        },
        {"rewards": [share_low, shortness, sometimes_none], "reward_weights": [1.0, -2.0, 0.1]},
        {"rewards": [share_low, shortness], "multi_objective_aggregation": "normalize_then_sum"},
        {"rows": tiny.rows("prompts", 16), "cast_lm_head_to_fp32": True},
        pytest.param({"rewards": sometimes_none, "ignoring": ["entropy"]}, marks=fixed_later),
        pytest.param({"mask_truncated_completions": True, "beta": 0.1, "loss_type": "grpo"}, marks=fixed_later),
        pytest.param({"entropy_coef": 0.2, "top_entropy_quantile": 0.5, "loss_type": "grpo"}, marks=fixed_later),
        pytest.param({"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef": 0.1}, marks=fixed_later),
        pytest.param({"rows": Dataset.from_list(tiny.rows("chat_prompts")).to_iterable_dataset()}, marks=fixed_later),
    ],
    ids=",".join,
)
def test_grpo(options, policy_dir, tmp_path):
    compare("GRPO", policy_dir, tmp_path, **options)


@fixed_later
@pytest.mark.parametrize("loss_type", ["dapo", "bnpo"])
@pytest.mark.parametrize(("accumulation", "per_generation"), [(1, 3), (2, 4), (2, 3), (4, 2)])
def test_generation_batches_of_other_sizes_than_the_step(
    accumulation, per_generation, loss_type, policy_dir, tmp_path, monkeypatch
):
    from trl.trainer import grpo_trainer

    # Both deal episodes out to steps by chance. Here both deal them in order.
    monkeypatch.setattr(grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    monkeypatch.setattr(burnish.GRPOTrainer, "shuffled", lambda self, count, repeat=0: list(range(count)))
    sizes = {"gradient_accumulation_steps": accumulation, "steps_per_generation": per_generation}
    compare("GRPO", policy_dir, tmp_path, per_device_train_batch_size=4, loss_type=loss_type, max_steps=4, **sizes)


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_evaluation(method, policy_dir, tmp_path):
    # TRL shuffles what it evaluates on, so the rows are all alike.
    rows = Dataset.from_list(tiny.rows("chat_prompts", 1, seed=3) * 4)
    options = {"eval_strategy": "steps", "eval_steps": 2, "num_generations_eval": 2, "per_device_eval_batch_size": 8}
    options |= {"use_bias_correction_kl": True} if method == "GRPO" else {}
    ours = compare(method, policy_dir, tmp_path, lambda: {"eval_dataset": rows}, beta=0.1, **options)
    assert logged(ours, "eval_reward") and logged(ours, "eval_kl")


@fixed_later
@pytest.mark.parametrize(
    ("mode", "loss_type"),
    [("token_truncate", "dapo"), ("token_mask", "vespo"), ("sequence_truncate", "cispo"), ("sequence_mask", "sapo")],
)
def test_the_correction_for_another_sampler(mode, loss_type, policy_dir, tmp_path):
    sampler, tokenizer = AutoModelForCausalLM.from_pretrained(policy_dir), tiny.tokenizer()

    def rollout(prompts, _):
        random, output = (
            np.random.default_rng(0),
            {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []},
        )
        for prompt in prompts:
            context = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            ids = random.integers(4, tiny.VOCABULARY, random.integers(3, 9)).tolist()
            logps = tiny.plain_logps(sampler, Sample(*[np.array(context + ids)] * 2))[-len(ids) :].detach().numpy()
            row = (context, ids, (logps + random.normal(0, 0.2, len(ids))).tolist(), [1, 0] + [1] * (len(ids) - 2))
            for column, value in zip(output.values(), row, strict=True):
                column.append(value)
        return output

    options = {"vllm_importance_sampling_mode": mode, "loss_type": loss_type, "off_policy_mask_threshold": 0.05}
    options |= {"vllm_importance_sampling_clip_min": 0.8, "vllm_importance_sampling_clip_max": 1.3, **OFF_POLICY}
    ours, theirs = (
        build("GRPO", policy_dir, tmp_path, library=library, trainer={"rollout_func": rollout}, **options)
        for library in (burnish, trl)
    )
    ours.args.use_vllm = theirs.use_vllm = True
    theirs.vllm_generation, theirs._last_loaded_step = Mock(), -1
    ours.train()
    theirs.train()
    assert_same_run(ours, theirs, ignoring=("step_time", "num_tokens"), tolerance=5e-4)
    assert 0 < logged(ours, "sampling/frac_modified_importance_sampling_ratio")[0] < 1


def test_lora(policy_dir, tmp_path):
    peft = pytest.importorskip("peft")
    compare("GRPO", policy_dir, tmp_path, lambda: {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}, beta=0.2)


@fixed_later
def test_a_router_loss(tmp_path):
    model = save_model(tmp_path / "experts", "mixtral", num_local_experts=4, router_aux_loss_coef=0.1)
    compare("GRPO", model, tmp_path)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("kind", ["prompts", "chat_prompts"])
def test_a_reward_model(family, kind, policy_dir, tmp_path):
    tiny.classifier(family).save_pretrained(tmp_path / "judge")
    tiny.tokenizer(pad_token="<|end|>" if family == "gpt2" else "<pad>").save_pretrained(tmp_path / "judge")
    ours = compare("GRPO", policy_dir, tmp_path, rewards=str(tmp_path / "judge"), rows=tiny.rows(kind), max_steps=2)
    assert all(scorer.uses_tree for scorer in ours._scorers.values()) == (family != "bert")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.0, "epsilon": 0.05, **OFF_POLICY},
        {"normalize_advantages": True, "reward_clip_range": (0.3, 0.6), "temperature": 0.8},
        pytest.param({"mask_truncated_completions": True, "rewards": sometimes_none}, marks=fixed_later),
    ],
    ids=",".join,
)
def test_rloo(options, policy_dir, tmp_path):
    compare("RLOO", policy_dir, tmp_path, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"whiten_rewards": True, "kl_estimator": "k3", "gamma": 0.9, "lam": 0.7, "missing_eos_penalty": 1.0},
        {"cliprange": 0.01, "cliprange_value": 0.02, "vf_coef": 0.5},
    ],
    ids=",".join,
)
def test_ppo(options, tmp_path, monkeypatch):
    old = release(OLD, "experimental.ppo")
    PPOConfig, PPOTrainer, ppo_trainer = old.PPOConfig, old.PPOTrainer, old.ppo_trainer

    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    rows = Dataset.from_list([tokenizer(row["prompt"], return_attention_mask=False) for row in tiny.rows("prompts", 8)])
    policy = tiny.model(tie_word_embeddings=False)
    models = {"model": policy, "ref_model": tiny.model(seed=3), "reward_model": tiny.classifier(seed=1)}
    models["value_model"] = tiny.classifier(seed=2)
    settings = {"per_device_train_batch_size": 8, "total_episodes": 24, "response_length": 10, "stop_token": "eos"}
    settings |= {"optim": "sgd", "learning_rate": 0.03, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"report_to": "none", "save_strategy": "no", "num_sample_generations": 0, "logging_steps": 1} | options
    ours, theirs = (
        trainer(
            config(str(tmp_path), **settings), tokenizer, **copy.deepcopy(models), train_dataset=rows, eval_dataset=rows
        )
        for trainer, config in ((burnish.PPOTrainer, burnish.PPOConfig), (PPOTrainer, PPOConfig))
    )

    def answer(prompt):
        """Some end early, at different lengths."""
        return [*(4 + (sum(prompt) * (step + 1)) % 300 for step in range(2 + sum(prompt) % 12)), 3][:10]

    def batch_generation(model, queries, *_):
        answers = [torch.tensor(answer(query[query != 0].tolist())) for query in queries]
        whole = torch.cat([queries, torch.nn.utils.rnn.pad_sequence(answers, batch_first=True)], dim=1)
        return whole, ppo_trainer.forward(model, whole, 0).logits[:, queries.shape[1] - 1 : -1] / 0.7

    script(ours, lambda request: answer(request.prompt.tolist()))
    monkeypatch.setattr(ppo_trainer, "batch_generation", batch_generation)
    monkeypatch.setattr(ppo_trainer, "gc", Mock())  # its collections would take most of the time
    ours.train()
    theirs.train()
    same = ["objective/kl", "objective/scores", "objective/rlhf_reward", "val/num_eos_tokens", "episode", "lr"]
    for name in [*same, "loss/policy_avg", "loss/value_avg", "policy/clipfrac_avg", "val/clipfrac_avg"]:
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3, abs=1e-5), name
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=1e-3, atol=1e-5)

"""Online DPO against TRL 1.5.1, which is made to say what Burnish sampled."""

import json
import math

import pytest
import torch
import transformers
from datasets import Dataset

import burnish.experimental.online_dpo
from burnish.cli import main
from burnish.rewards.combine import RewardError
from tests import pictures, tiny
from tests.cli.test_commands import history, write_rows
from tests.online.runs import record_episodes, replay_in_trl, script, share_low, shortness
from tests.releases import OLD, release
from tests.trainers import runs
from tests.trainers.runs import assert_same_run, logged, weights

# TRL sums these over padding too, so they agree where completions are equally long.
OVER_PADDING = ("objective/kl", "objective/entropy", "objective/non_score_reward", "objective/rlhf_reward")


def build(model, output_dir, library=burnish.experimental.online_dpo, kind="chat_prompts", trainer=None, **options):
    arguments = {"reward_funcs": share_low, "processing_class": tiny.tokenizer()} | (trainer or {})
    rows = options.pop("rows", None) or tiny.rows(kind, 16)
    transformers.set_seed(42)
    return runs.build("OnlineDPO", model, rows, output_dir, library, arguments, **{"max_new_tokens": 10} | options)


def train(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.train()
    return trainer


def ragged(request):
    """Some end early, at different lengths."""
    return [*(4 + (request.seed // 7**step) % 300 for step in range(1 + request.seed % 13)), 3]


def even(request):
    return [4 + (request.seed // 7**step) % 300 for step in range(9)] + [3 + request.seed % 2]


def compare(model, tmp_path, speak, arguments=dict, **options):
    ours = build(model, tmp_path, trainer=arguments(), **options)
    library = release(OLD, "experimental.online_dpo")
    theirs = build(model, tmp_path, library, trainer=arguments(), **options)
    # TRL logs the mean of its micro-batches' losses, but takes the gradient of their sum.
    parts = theirs.args.gradient_accumulation_steps
    theirs.accelerator.backward = lambda loss: (loss / parts).backward()
    script(ours, speak)
    batches = record_episodes(ours)
    ours.train()
    size = 2 * theirs.args.per_device_train_batch_size
    said = [batch[start : start + size] for batch in batches for start in range(0, len(batch), size)]
    replay_in_trl(theirs, [part[::2] + part[1::2] for part in said])
    theirs.train()
    for name in theirs.state.log_history[0].keys() - (OVER_PADDING if speak is ragged else set()):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=5e-4, abs=2e-4), name
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=5e-4, atol=5e-5)
    assert logged(ours, "grad_norm")[0] > 0


def coarse(completion_ids, **_):
    return [ids[0] % 2 for ids in completion_ids]


def first_token(completion_ids, **_):
    """TRL's ids end in padding, which this does not see."""
    return [ids[0] / 300 for ids in completion_ids]


@pytest.mark.parametrize(
    ("speak", "rewards", "options"),
    [
        (even, [share_low, first_token], {"reward_weights": [1.0, -0.5], "missing_eos_penalty": 0.3, "beta": 0.3}),
        (ragged, [first_token], {"kind": "prompts", "temperature": 0.5}),
        (ragged, [coarse], {"loss_type": "ipo", "beta": 2.0, "learning_rate": 1e-3}),
        (even, [first_token], {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}),
        (even, [first_token], {"max_length": 16, "rows": tiny.rows("chat_prompts", 1) * 16}),
    ],
    ids=["two rewards", "text", "ipo with ties", "accumulation", "cut prompts"],
)
def test_losses_metrics_and_weights_equal_trls(speak, rewards, options, model_dir, tmp_path):
    compare(model_dir, tmp_path, speak, lambda: {"reward_funcs": list(rewards)}, **options)


def test_an_adapter_and_a_reward_model(model_dir, tmp_path):
    peft = pytest.importorskip("peft")
    for part in (tiny.classifier(), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "rater")

    def arguments():
        return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM"), "reward_funcs": str(tmp_path / "rater")}

    compare(model_dir, tmp_path, even, arguments)


def test_another_reference(model_dir, tmp_path):
    compare(model_dir, tmp_path, even, lambda: {"ref_model": tiny.model(seed=3)}, learning_rate=0.01)


def test_packs_and_resuming_change_nothing_and_beta_follows_the_epoch(policy_dir, tmp_path):
    options = {"rows": tiny.rows("chat_prompts", 8), "max_steps": 5, "beta": [0.1, 0.2], "sync_ref_model": True}
    options |= {"ref_model_sync_steps": 2, "save_strategy": "steps", "save_steps": 3}
    expected = train(policy_dir, tmp_path, **options)
    assert logged(expected, "beta") == [0.1, 0.1, 0.2, 0.2, 0.2]
    assert logged(expected)[0] == pytest.approx(math.log(2))
    resumed = train(policy_dir, tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-3"), **options)
    assert torch.equal(weights(resumed), weights(expected))
    assert_same_run(train(policy_dir, tmp_path, max_tokens_per_pack=70, **options), expected, metrics=False)


def text_length(completions, **_):
    return [len(each[0]["content"]) for each in completions]


def prefers_longer(prompts, completions):
    return [int(len(second) > len(first)) for first, second in completions]


def test_a_judge_trains_as_the_reward_that_it_follows(policy_dir, tmp_path):
    class Judge:
        async def judge(self, prompts, completions):
            return prefers_longer(prompts, completions)

    held_out = {"eval_dataset": Dataset.from_list(tiny.rows("chat_prompts", 3, seed=1))}
    options = {"eval_strategy": "steps", "eval_steps": 3}
    expected = train(policy_dir, tmp_path, trainer={"reward_funcs": text_length} | held_out, **options)
    judged = train(policy_dir, tmp_path, trainer={"reward_funcs": None, "judge": Judge()} | held_out, **options)
    assert torch.equal(weights(judged), weights(expected))
    assert logged(judged, "eval_loss") == logged(expected, "eval_loss") != []

    data, output = write_rows(tmp_path / "rows.jsonl", tiny.rows("chat_prompts", 16)), tmp_path / "out"
    flags = {"model": policy_dir, "dataset_name": data, "output_dir": output, "max_steps": 3, "logging_steps": 1}
    flags |= {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 1e6, "per_device_train_batch_size": 4}
    flags |= {"max_new_tokens": 10, "beta": 0.1, "use_cpu": True, "judge": f"{__name__}.prefers_longer"}
    main(["online-dpo", *(f"--{name}={value}" for name, value in flags.items())])
    assert history(output) == logged(expected)
    with pytest.raises(SystemExit, match="`judge_options` does not suit"):
        main(["online-dpo", *(f"--{k}={v}" for k, v in flags.items()), "--judge_options", json.dumps({"a": 1})])


@pytest.mark.parametrize(
    "arguments",
    [
        {"reward_funcs": lambda completions, **_: [None, 1.0] * (len(completions) // 2)},
        {"reward_funcs": None, "judge": lambda prompts, _: [-1, None] * (len(prompts) // 2)},
    ],
    ids=["no reward", "no verdict"],
)
def test_a_pair_that_cannot_be_ranked_teaches_nothing(arguments, policy_dir, tmp_path):
    trainer = train(policy_dir, tmp_path, trainer=arguments, max_steps=1)
    assert logged(trainer) == logged(trainer, "grad_norm") == [0]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ({"reward_funcs": None}, {}, ValueError, "`reward_funcs` or a `judge`"),
        ({"judge": lambda prompts, _: [0.7] * len(prompts)}, {}, RewardError, "index of the better"),
        ({"judge": lambda prompts, _: [0]}, {}, RewardError, "for 4 pairs"),
        ({"judge": "gpt"}, {}, TypeError, "`judge` must be a function"),
        ({"compute_metrics": shortness}, {}, ValueError, "keeps no logits"),
        ({}, {"max_length": 10}, ValueError, "nothing would be left"),
        ({}, {"beta": [0.1, 0.0]}, ValueError, "`beta` must be positive"),
    ],
)
def test_mistakes_are_named(arguments, options, error, message, policy_dir, tmp_path):
    with pytest.raises(error, match=message):
        train(policy_dir, tmp_path, trainer=arguments, **options)


def test_images_reach_the_policy_the_reference_and_logged_completions(tmp_path):
    rows, folder = pictures.rows("chat_prompts"), pictures.save(tmp_path / "llava", "llava")
    arguments = {"processing_class": None, "eval_dataset": Dataset.from_list(rows[:1])}
    trainer = build(folder, tmp_path, rows=rows, trainer=arguments, max_steps=1)
    trainer.add_callback(samples := burnish.LogCompletionsCallback(trainer, freq=1))
    projector = trainer.model.model.multi_modal_projector.linear_1.weight
    before = projector.detach().clone()
    trainer.train()
    assert logged(trainer) == pytest.approx([math.log(2)]) and not torch.equal(projector, before)

    processor, row = trainer.processing_class, rows[0]
    messages = burnish.prepare_multimodal_messages(row["prompt"], row["images"])
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=[row["images"]], return_tensors="pt")
    ids = trainer.model.eval().generate(**inputs, max_new_tokens=20)[0, inputs.input_ids.shape[1] :]
    assert samples.table[0][2] == processor.decode(ids, skip_special_tokens=True)

"""KTO, ORPO, CPO and reward models, against TRL and plain formulas."""

import importlib
import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

import burnish
from burnish.cli import main
from burnish.data.rows import DataError
from burnish.data.sample import IGNORE, Sample
from tests import tiny
from tests.cli.test_commands import history, write_rows
from tests.releases import OLD, release
from tests.trainers.runs import assert_same_run, build, logged, train, weights
from tests.trainers.test_against_trl import compare, fixed_later, trl

HELD_OUT = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}


def experimental(library, method):
    return importlib.import_module(f"{library.__name__}.experimental.{method.lower()}")


@fixed_later
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("labelled", {"beta": 0.02, "max_steps": 6}),
        ("chat_labelled", {"gradient_accumulation_steps": 2, "desirable_weight": 2.0, "undesirable_weight": 0.5}),
        ("chat_labelled", {"loss_type": "apo_zero_unpaired", "train_sampling_strategy": "random"}),
        ("chat_labelled", {"precompute_ref_log_probs": True}),
        ("labelled", {"max_length": 20, "sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("chat_pairs", {}),
        ("implicit_chat_pairs", {}),
    ],
    ids=str,
)
def test_kto(kind, options, model_dir, tmp_path):
    # Against another reference, the baseline is not always cut off at 0.
    other = {"ref_model": tiny.save(tmp_path / "other", seed=4, initializer_range=0.4)} if "beta" in options else {}
    held_out = {"eval_dataset": Dataset.from_list(tiny.rows(kind, 4, seed=1))}
    arguments = {name: AutoModelForCausalLM.from_pretrained(path) for name, path in other.items()} | held_out
    compare("KTO", model_dir, tiny.rows(kind, 16), tmp_path, lambda: arguments, **HELD_OUT, **options)


def test_bco_follows_its_formula_and_resumes(model_dir, tmp_path):
    options = {"loss_type": "bco", "save_strategy": "steps", "save_steps": 2, "max_steps": 3}
    trainer = train("KTO", model_dir, tiny.rows("labelled"), tmp_path, lr_scheduler_type="constant", **options)

    policy, reference = (AutoModelForCausalLM.from_pretrained(model_dir) for _ in range(2))
    optimizer, seen, losses = torch.optim.SGD(policy.parameters(), 0.05), [], []
    for rows in trainer.train_dataset.iter(4):
        pairs = zip(rows["prompt_ids"], rows["completion_ids"], strict=True)
        samples = [Sample(np.array(a + b), np.array([IGNORE] * len(a) + b)) for a, b in pairs]
        rewards = (
            torch.stack(
                [(tiny.plain_logps(policy, each) - tiny.plain_logps(reference, each)).sum() for each in samples]
            )
            / 10
        )
        seen += rewards.tolist()
        losses.append(-logsigmoid((2 * torch.tensor(rows["label"]) - 1) * (rewards - np.mean(seen))).mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert logged(trainer) == pytest.approx([each.item() for each in losses], abs=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), policy.state_dict(), atol=1e-5, rtol=1e-3)

    options |= {"lr_scheduler_type": "constant", "resume_from_checkpoint": str(tmp_path / "checkpoint-2")}
    assert torch.equal(weights(train("KTO", model_dir, tiny.rows("labelled"), tmp_path, **options)), weights(trainer))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("ORPO", {"beta": 0.5}),
        ("CPO", {"label_smoothing": 0.1, "cpo_alpha": 0.5}),
        ("CPO", {"loss_type": "hinge"}),
        ("CPO", {"loss_type": "ipo", "learning_rate": 1e-3}),
        ("CPO", {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0}),
        ("CPO", {"loss_type": "alphapo", "alpha": -0.2, "beta": 2.0}),
    ],
    ids=str,
)
def test_reference_free_methods(method, options, tmp_path):
    def run(library):
        arguments = {"processing_class": tiny.tokenizer(adds="<s> $A")}
        rows, own = tiny.rows("pairs"), {"remove_unused_columns": False} | options
        return train(method, tiny.model(), rows, tmp_path, experimental(library, method), arguments, **own)

    assert_same_run(run(burnish), run(trl), ignoring=("logits/chosen", "logits/rejected", "num_tokens"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("pairs", {}),
        ("chat_pairs", {"center_rewards_coefficient": 0.1, "gradient_accumulation_steps": 2}),
        ("implicit_chat_pairs", {"max_length": 85}),
        ("implicit_pairs", {}),
    ],
    ids=str,
)
def test_reward(kind, options, model_dir, tmp_path):
    rows = [row | ({"margin": index / 4} if kind == "pairs" else {}) for index, row in enumerate(tiny.rows(kind, 16))]
    held_out = {"eval_dataset": Dataset.from_list(rows[:4])}
    compare("Reward", model_dir, rows, tmp_path, lambda: held_out, **HELD_OUT, **options)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_reward_on_other_families(family, tmp_path):
    dropout = (
        {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} if family == "bert" else {"attn_pdrop": 0.0}
    )
    tiny.classifier(family, **dropout).save_pretrained(tmp_path / "model")
    tiny.tokenizer(adds="<s> $A", pad_token="<|end|>" if family == "gpt2" else "<pad>").save_pretrained(
        tmp_path / "model"
    )
    compare("Reward", str(tmp_path / "model"), tiny.rows("pairs"), tmp_path)


def test_a_reward_adapter_keeps_its_head_and_metrics_get_both_scores(model_dir, tmp_path):
    peft = pytest.importorskip("peft")
    rows, seen = tiny.rows("chat_pairs", 4), []
    arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM"), "eval_dataset": Dataset.from_list(rows)}
    arguments["compute_metrics"] = lambda output: seen.append(output.predictions) or {}
    trainer = train("Reward", model_dir, rows, tmp_path, trainer=arguments)
    assert trainer.scorer(trainer.model).uses_tree and logged(trainer)[-1] < logged(trainer)[0]
    trainer.evaluate()
    trainer.save_model()
    base = AutoModelForSequenceClassification.from_pretrained(model_dir, num_labels=1)
    model, tokenizer = peft.PeftModel.from_pretrained(base, tmp_path), tiny.tokenizer()
    for row, scores in zip(rows, seen[0], strict=True):
        texts = (
            tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")
            for side in ("chosen", "rejected")
        )
        assert [model(**text).logits.item() for text in texts] == pytest.approx(scores, abs=1e-4)
    assert "text-classification" in (tmp_path / "README.md").read_text()


def step_model(family):
    torch.manual_seed(0)
    return AutoModelForTokenClassification.from_config(tiny.model(family).config).eval()


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_prm_follows_its_formula(family, tmp_path):
    rows, tokenizer = tiny.rows("steps", 4), tiny.tokenizer()
    options = {"max_steps": 1, "learning_rate": 1.0, "max_completion_length": 400, "step_separator": " no"}
    trainer = build("PRM", step_model(family), rows, tmp_path, trainer={"processing_class": tokenizer}, **options)
    before = weights(trainer)
    trainer.train()

    model, logits = step_model(family), []
    for row in rows:
        parts = [
            [1, *tokenizer.encode(row["prompt"])],
            *(tokenizer.encode(each) + tokenizer.encode(" no") for each in row["completions"]),
        ]
        logits.append(
            model(torch.from_numpy(np.concatenate(parts))[None]).logits[0, np.cumsum(list(map(len, parts)))[1:] - 1]
        )
    loss = cross_entropy(torch.cat(logits), torch.tensor([row["labels"] for row in rows]).flatten().long())
    loss.backward()
    assert logged(trainer) == pytest.approx([loss.item()], abs=1e-5)
    assert tiny.relative_error(before - weights(trainer), tiny.take_gradient(model)) < 1e-3
    assert trainer.scorer(trainer.model).uses_tree == (family == "llama")


@pytest.mark.parametrize("options", [{}, {"train_on_last_step_only": True}, {"max_completion_length": 45}], ids=str)
def test_prm_equals_trls(options, tmp_path):
    def run(library):
        arguments = {"processing_class": tiny.tokenizer()}
        return train(
            "PRM", step_model("llama"), tiny.rows("steps"), tmp_path, experimental(library, "PRM"), arguments, **options
        )

    assert_same_run(run(burnish), run(release(OLD)), metrics=False)


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        ("KTO", "chat_labelled"),
        ("BCO", "labelled"),
        ("ORPO", "chat_pairs"),
        ("CPO", "pairs"),
        ("Reward", "chat_pairs"),
        ("PRM", "steps"),
    ],
)
def test_the_command_small_packs_and_whole_batches_all_train_alike(method, kind, model_dir, tmp_path):
    rows = tiny.rows(kind)
    expected = train(method, model_dir, rows, tmp_path)
    assert_same_run(train(method, model_dir, rows, tmp_path, max_tokens_per_pack=40), expected)

    class WithOwnLoss(type(expected)):
        def compute_loss(self, *arguments, **options):
            return super().compute_loss(*arguments, **options)

    assert_same_run(train(method, model_dir, rows, tmp_path, trainer_class=WithOwnLoss), expected)
    flags = [
        "--optim=sgd",
        "--learning_rate=0.05",
        "--per_device_train_batch_size=4",
        "--max_grad_norm=1e6",
        "--use_cpu",
    ]
    flags += ["--model", model_dir, "--output_dir", str(tmp_path), "--max_steps=3", "--logging_steps=1"]
    main([method.lower(), "--dataset_name", write_rows(tmp_path / "rows.jsonl", rows), *flags])
    assert history(tmp_path) == logged(expected)


def test_labels_are_read_as_people_write_them(model_dir, tmp_path):
    rows = [
        {"prompt": "a", "completion": f" b{index}", "label": label}
        for index, label in enumerate(["False", " true", "0", "Yes"])
    ]
    dataset = build("KTO", model_dir, rows, tmp_path, remove_unused_columns=False).train_dataset.sort("completion")
    assert list(dataset["label"]) == [False, True, False, True]


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("KTO", {"prompt": "a", "completion": "b", "label": "maybe"}, "row 0: `label` must be true or false"),
        ("KTO", {"prompt": "a", "completion": "b"}, "needs the columns"),
        ("Reward", {"chosen": "a", "rejected": "b", "margin": math.nan}, "row 0: `margin` must be a number"),
        ("PRM", {"prompt": "a", "completions": ["b", "c"], "labels": [True]}, "row 0: .* a label for each"),
    ],
)
def test_bad_rows_are_named(method, row, message, model_dir, tmp_path):
    with pytest.raises(DataError, match=message):
        build(method, model_dir, [row], tmp_path)

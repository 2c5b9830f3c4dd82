"""The same script on Burnish and on the installed TRL: every logged number, and the final weights."""

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from packaging.version import Version

import burnish
from burnish.ops.preference import PAIR_LOSSES
from tests import tiny
from tests.trainers.runs import assert_same_run, build, train

trl = pytest.importorskip("trl")

OLD_TRL = Version(trl.__version__) < Version("1.21")
fixed_later = pytest.mark.skipif(OLD_TRL, reason="Burnish follows the newer TRL, which added or corrected this")


def compare(method, model, rows, tmp_path, arguments=dict, **options):
    runs = []
    for library in (burnish, trl):
        transformers.set_seed(42)  # TRL 1.5.1 draws an adapter before it sets the seed
        runs.append(train(method, model, rows, tmp_path, library, arguments(), **options))
    # The newer TRL counts the padding of packed rows as tokens.
    assert_same_run(*runs, ignoring=["num_tokens"] if options.get("packing") and not OLD_TRL else [])


# With loss on every token, TRL 1.5.1 divides by a count that includes each row's first, which nothing predicts.
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("completion", {}),
        ("chat_completion", {}),
        ("chat_completion", {"gradient_accumulation_steps": 2, "max_steps": 4}),
        ("chat_completion", {"loss_type": "dft"}),
        ("chat_completion", {"shuffle_dataset": True, "seed": 7}),
        ("chat_completion", {"optim": "adamw_torch", "learning_rate": 1e-4, "max_grad_norm": 1.0, "weight_decay": 0.1}),
        ("completion", {"max_length": 20}),
        ("completion", {"neftune_noise_alpha": 5.0}),
        ("messages", {"assistant_only_loss": True}),
        pytest.param("completion", {"max_length": 6, "truncation_mode": "keep_end"}, marks=fixed_later),
        ("text", {"packing": True, "max_length": 48, "per_device_train_batch_size": 2}),
        ("chat_completion", {"packing": True, "max_length": 128, "per_device_train_batch_size": 2}),
        ("text", {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}),
        pytest.param("text", {"packing": True, "max_length": 32, "packing_strategy": "wrapped"}, marks=fixed_later),
        pytest.param("text", {}, marks=fixed_later),
        pytest.param("messages", {}, marks=fixed_later),
        pytest.param("completion", {"completion_only_loss": False}, marks=fixed_later),
        pytest.param("completion", {"max_length": 8}, marks=fixed_later),
        pytest.param("text", {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 3}, marks=fixed_later),
    ],
    ids=str,
)
def test_sft(kind, options, model_dir, tmp_path):
    compare("SFT", model_dir, tiny.rows(kind, 14), tmp_path, **options)


def test_sft_on_a_stream(model_dir, tmp_path):
    stream = Dataset.from_list(tiny.rows("chat_completion")).to_iterable_dataset()
    compare("SFT", model_dir, stream, tmp_path)


def test_sft_on_tokenised_rows(model_dir, tmp_path):
    rows = [
        {"input_ids": each.input_ids, "labels": np.append(-100, each.labels[1:])} for each in tiny.branching_samples()
    ]
    compare("SFT", model_dir, rows, tmp_path)


def test_sft_with_tools(model_dir, tmp_path):
    rows = [row | {"tools": '[{"name": "add"}]'} for row in tiny.rows("chat_completion")]
    compare("SFT", model_dir, rows, tmp_path)


@fixed_later
def test_sft_with_a_formatting_function(model_dir, tmp_path):
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.rows("completion")]
    compare("SFT", model_dir, rows, tmp_path, lambda: {"formatting_func": "{0[question]}?{0[answer]}".format})


def test_sft_with_a_collator(model_dir, tmp_path):
    def last_three(rows):
        batch = tiny.tokenizer().pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        remaining = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        return {**batch, "labels": batch["input_ids"].masked_fill((remaining == 0) | (remaining > 3), -100)}

    compare("SFT", model_dir, tiny.rows("text"), tmp_path, lambda: {"data_collator": last_three})


@pytest.mark.parametrize(("method", "kind"), [("SFT", "chat_completion"), ("DPO", "chat_pairs")])
class TestBothTrainers:
    def test_lora(self, method, kind, model_dir, tmp_path):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        compare(method, model_dir, tiny.rows(kind), tmp_path, lambda: {"peft_config": config})

    def test_evaluation(self, method, kind, model_dir, tmp_path):
        held_out = {"eval_dataset": Dataset.from_list(tiny.rows(kind, 7, seed=1))}
        options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 7}
        compare(method, model_dir, tiny.rows(kind), tmp_path, held_out.copy, **options)

    def test_compute_metrics_sees_the_same_logits_and_labels(self, method, kind, model_dir, tmp_path):
        def measure(prediction):
            real = prediction.label_ids > 0
            return {"logit": prediction.predictions[real].max(-1).mean(), "label": prediction.label_ids[real].mean()}

        arguments = {"eval_dataset": Dataset.from_list(tiny.rows(kind, 11, seed=1)), "compute_metrics": measure}
        ours, theirs = (
            build(method, model_dir, tiny.rows(kind), tmp_path, each, arguments).evaluate() for each in (burnish, trl)
        )
        for name in ("eval_logit", "eval_label", "eval_loss"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4)

    @fixed_later
    def test_router_loss(self, method, kind, tmp_path):
        folder = tiny.save(tmp_path / "model", "mixtral", num_local_experts=4, router_aux_loss_coef=0.5)
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        compare(method, folder, tiny.rows(kind), tmp_path, **options)

    def test_a_model_without_a_tree(self, method, kind, tmp_path):
        compare(method, tiny.save(tmp_path / "model", "bloom"), tiny.rows(kind), tmp_path, learning_rate=0.01)

    def test_a_subclass_with_its_own_loss(self, method, kind, model_dir, tmp_path):
        def run(library):
            class Doubled(getattr(library, f"{method}Trainer")):
                def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                    return 2 * super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

            options = {"trainer_class": Doubled, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
            return train(method, model_dir, tiny.rows(kind), tmp_path, library, **options)

        assert_same_run(run(burnish), run(trl))


def test_sft_with_a_loss_function(model_dir, tmp_path):
    def squared(outputs, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return losses.square().sum() / num_items_in_batch / 10

    options = {"gradient_accumulation_steps": 3}
    compare("SFT", model_dir, tiny.rows("completion"), tmp_path, lambda: {"compute_loss_func": squared}, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=fixed_later if name == "udpo" else ()) for name in [*PAIR_LOSSES, "sft"]]
)
def test_dpo_losses(name, model_dir, tmp_path):
    smoothing = 0.1 if name != "sft" and PAIR_LOSSES[name].takes_smoothing else 0.0
    # A reference that differs from the start, so that no log-ratio is zero or tied.
    reference = lambda: {"ref_model": tiny.model(seed=1)}  # noqa: E731
    options = {"loss_type": name, "label_smoothing": smoothing, "beta": 0.2, "learning_rate": 1e-3}
    compare("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path, reference, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("pairs", {}),
        ("implicit_pairs", {}),
        ("implicit_chat_pairs", {}),
        ("chat_pairs", {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 2}),
        ("chat_pairs", {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}),
        (
            "chat_pairs",
            {"loss_type": "aot_unpaired", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 3},
        ),
        ("chat_pairs", {"f_divergence_type": "forward_kl", "learning_rate": 0.005}),
        ("chat_pairs", {"f_divergence_type": "js_divergence"}),
        ("chat_pairs", {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3}),
        pytest.param(
            "chat_pairs",
            {"f_divergence_type": "js_divergence", "loss_type": "ipo", "learning_rate": 1e-3},
            marks=fixed_later,
        ),
        ("chat_pairs", {"ld_alpha": 0.4}),
        ("chat_pairs", {"use_weighting": True}),
        pytest.param("chat_pairs", {"use_weighting": True, "loss_type": ["hinge", "sft"]}, marks=fixed_later),
        ("chat_pairs", {"precompute_ref_log_probs": True}),
        ("chat_pairs", {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 5}),
        ("pairs", {"max_length": 20}),
    ],
    ids=str,
)
def test_dpo(kind, options, model_dir, tmp_path):
    compare("DPO", model_dir, tiny.rows(kind), tmp_path, **options)


@pytest.mark.parametrize("name", ["SFTConfig", "DPOConfig"])
def test_every_option_of_trl_is_known_and_has_its_default(name):
    ours, theirs = (getattr(library, name).__dataclass_fields__ for library in (burnish, trl))
    assert theirs.keys() <= ours.keys()
    differing = {option for option in theirs if theirs[option].default != ours[option].default}
    assert differing <= {
        "max_length",
        "gradient_checkpointing",
        "logging_nan_inf_filter",
        "pad_to_multiple_of",
        "torch_compile",
    }

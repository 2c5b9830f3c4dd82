"""What must not change a run's result, and what must never reach the weights."""

import copy
import logging
import math

import pytest
import torch
from datasets import Dataset, IterableDataset
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, TrainerCallback

import burnish
from burnish.data.packer import Budget
from burnish.data.sample import unpad
from tests import tiny
from tests.trainers.runs import assert_same_run, build, logged, train, weights

METHODS = [("SFT", "messages"), ("DPO", "chat_pairs")]


@pytest.mark.parametrize("split", [(2, 1), (1, 2)])
def test_one_token_at_loss_1_and_nine_at_loss_0_give_a_tenth(split, tokenizer, tmp_path):
    model = tiny.model("phi")
    # With no layers' say in it, token 5 has probability 1/e after token 4, and token 7 is certain after 7.
    table = torch.full((tiny.VOCABULARY, tiny.VOCABULARY), -1e4)
    table[4, 5], table[4, 6], table[7, 7] = -1, math.log(1 - 1 / math.e), 0
    seen = []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    model.model.register_forward_hook(
        lambda _, __, out: out.last_hidden_state.mul_(0)[..., 0].add_(seen[-1]) is None or None
    )
    model.lm_head.forward = lambda hidden: table[hidden[..., 0].long()] + 0 * hidden.sum(-1, keepdim=True)
    rows = [{"input_ids": [4, 5]}, {"input_ids": [7] * 10}]
    options = {"per_device_train_batch_size": split[0], "gradient_accumulation_steps": split[1], "max_steps": 1}
    trainer = train("SFT", model, rows, tmp_path, trainer={"processing_class": tokenizer}, **options)
    assert logged(trainer) == [pytest.approx(0.1)]


@pytest.mark.parametrize(
    ("method", "kind", "options"),
    [
        *((method, kind, {}) for method, kind in METHODS),
        ("DPO", "chat_pairs", {"loss_type": ["ipo", "sft"], "beta": 2.0}),
    ],
)
def test_the_split_into_micro_batches_changes_nothing(method, kind, options, model_dir, tmp_path):
    def run(size, accumulation):  # the epoch ends with a short step
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        return train(method, model_dir, tiny.rows(kind, 11), tmp_path, **sizes, **options)

    for split in [(1, 6), (3, 2)]:
        assert_same_run(run(*split), run(6, 1), metrics=False)


@pytest.mark.parametrize(("method", "kind"), METHODS)
@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens_per_pack": 70},
        {"max_tokens_per_pack": 5},  # less than the shared prefix
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"torch_compile": True, "torch_compile_backend": "eager"},
        {"padding_free": True, "pad_to_multiple_of": 16, "activation_offloading": True, "dataset_num_proc": 2},
    ],
    ids=str,
)
def test_speed_options_change_nothing(method, kind, options, model_dir, tmp_path):
    plain = train(method, model_dir, tiny.rows(kind), tmp_path)
    assert_same_run(train(method, model_dir, tiny.rows(kind), tmp_path, **options), plain)


@pytest.mark.parametrize(("method", "kind"), METHODS)
def test_a_pack_that_does_not_fit_is_checkpointed(method, kind, model_dir, tmp_path, monkeypatch):
    plain = train(method, model_dir, tiny.rows(kind), tmp_path)
    monkeypatch.setattr("burnish.trainers.preparation.choose_budget", lambda *_, **__: Budget(8, 8, 1000))
    trainer, calls = build(method, model_dir, tiny.rows(kind), tmp_path), []
    trainer.model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer.model.model.embed_tokens.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled() and "pack")
    )
    trainer.train()
    assert calls.count(True) == 2 * calls.count("pack") > 0
    assert_same_run(trainer, plain)


@pytest.mark.parametrize(
    "options", [{"loss_type": "aot"}, {"loss_type": "sft", "use_weighting": True}, {"router_aux_loss_coef": 0.5}]
)
def test_a_loss_over_the_whole_batch_survives_small_packs(options, tmp_path):
    folder = tiny.save(tmp_path / "model", "mixtral", num_local_experts=4, router_aux_loss_coef=0.0)

    def run(**more):
        reference = {"ref_model": tiny.model("mixtral", seed=1, num_local_experts=4)}
        return train(
            "DPO", folder, tiny.rows("chat_pairs"), tmp_path, trainer=reference, max_steps=2, **options, **more
        )

    assert_same_run(run(max_tokens_per_pack=60), run())


def test_a_split_pair_sees_the_same_dropout_in_both_passes(tmp_path):
    folder = tiny.save(tmp_path / "model", attention_dropout=0.5)
    options = {"disable_dropout": False, "max_tokens_per_pack": 5, "per_device_train_batch_size": 1, "max_steps": 1}
    trainer, outputs = build("DPO", folder, tiny.rows("chat_pairs"), tmp_path, **options), []
    trainer.model.model.norm.register_forward_hook(
        lambda module, _, out: outputs.append(out) if module.training else None
    )
    trainer.train()
    preview, _, again = outputs
    assert torch.equal(preview, again)


def test_precomputed_references_change_nothing(model_dir, tmp_path):
    arguments = {"eval_dataset": {"held": Dataset.from_list(tiny.rows("chat_pairs", 5, seed=1))}}
    options = {"trainer": arguments, "eval_strategy": "steps", "ld_alpha": 0.5}
    precomputed = train("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path, precompute_ref_log_probs=True, **options)
    plain = train("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path, **options)
    assert_same_run(precomputed, plain, ignoring=["rewards/accuracies"])  # rounding decides it at the first step
    assert len(logged(plain, "eval_held_rewards/margins")) == 3
    with pytest.raises(ValueError, match="kept no reference model"):
        precomputed.evaluate(Dataset.from_list(tiny.rows("chat_pairs", 2)))


def test_packing_by_default_cuts_nothing_and_keeps_rows_apart(model_dir, tmp_path):
    rows = [{"text": "the cat " * 400}, *tiny.rows("text", 5)]
    packed = train("SFT", model_dir, rows, tmp_path, packing=True, max_steps=1)
    assert len(packed.train_dataset) == 2
    assert_same_run(packed, train("SFT", model_dir, rows, tmp_path, per_device_train_batch_size=6, max_steps=1))


def test_a_stream_is_packed_as_a_dataset_is(model_dir, tmp_path):
    dataset = Dataset.from_list(tiny.rows("chat_completion", 30))
    options = {"packing": True, "max_length": 160, "train_sampling_strategy": "sequential", "max_steps": 2}
    stream = IterableDataset.from_generator(dataset.__iter__)  # it has no features and no column names
    assert_same_run(*(train("SFT", model_dir, each, tmp_path, **options) for each in (stream, dataset)), metrics=False)


def test_packed_rows_stay_apart_when_metrics_need_logits(tmp_path):
    def run(**arguments):
        arguments["eval_dataset"] = Dataset.from_list(tiny.rows("text"))
        return build(
            "SFT", folder, tiny.rows("text"), tmp_path, trainer=arguments, packing=True, max_length=90
        ).evaluate()

    def loss(prediction):
        logits, labels = map(torch.from_numpy, prediction)
        return {"own": torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item()}

    folder = tiny.save(tmp_path / "model", "bloom")
    assert run(compute_metrics=loss)["eval_own"] == pytest.approx(run()["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(
    "collator", [DataCollatorWithFlattening(), DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)]
)
def test_transformers_collators_run_on_the_tree(collator, model_dir, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "burnish"):
        own = train("SFT", model_dir, tiny.rows("text"), tmp_path, trainer={"data_collator": collator})
    assert "slower" not in caplog.text
    assert_same_run(own, train("SFT", model_dir, tiny.rows("text"), tmp_path))


def test_a_collators_own_inputs_reach_the_model(tmp_path, caplog):
    def collate(rows):
        batch = burnish.DataCollatorForLanguageModeling(0)(rows)
        return batch | {"token_type_ids": torch.full_like(batch["input_ids"], 9)}

    folder = tiny.save(tmp_path / "model", "gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    trainer = build("SFT", folder, tiny.rows("text", 4), tmp_path, trainer={"data_collator": collate}, max_steps=1)
    expected = trainer.model(**collate(list(trainer.train_dataset))).loss.item()
    with caplog.at_level(logging.WARNING, "burnish"):
        trainer.train()
    assert logged(trainer) == [pytest.approx(expected)]
    assert caplog.text.count("token_type_ids") == 1


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": False}, {"init_lora_weights": "pissa"}, {"use_dora": True}, {"modules_to_save": ["norm"]}],
)
def test_the_reference_includes_an_existing_adapter(options, tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    before = copy.deepcopy(model).eval()
    trainer = train("DPO", model, tiny.rows("chat_pairs"), tmp_path, trainer={"processing_class": tokenizer})
    assert logged(trainer)[0] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(trainer)[2] != pytest.approx(math.log(2), abs=1e-4)
    sample = tiny.branching_samples()[0]
    torch.testing.assert_close(tiny.plain_logps(trainer.ref_model, sample), tiny.plain_logps(before, sample))
    assert trainer.ref_model.get_input_embeddings().weight is model.get_input_embeddings().weight


def test_the_reference_is_the_model_in_memory_and_not_its_folder(model_dir, tmp_path):
    tuned = train("SFT", model_dir, tiny.rows("text"), tmp_path).model
    assert logged(train("DPO", tuned, tiny.rows("chat_pairs"), tmp_path))[0] == pytest.approx(math.log(2), abs=1e-6)


class Saboteur(TrainerCallback):
    """Spoils the loss or the gradient of some steps, and notes the weights after each."""

    def __init__(self, trainer, part, steps):
        self.weights, self._trainer = [], trainer
        spoil = lambda tensor: tensor * math.nan if trainer.state.global_step in steps else tensor  # noqa: E731
        if part == "loss":
            trainer.model.model.norm.register_forward_hook(
                lambda module, _, out: spoil(out) if module.training else out
            )
        else:
            trainer.model.model.norm.weight.register_hook(spoil)
        trainer.add_callback(self)

    def on_step_end(self, *_, **__):
        self.weights.append(weights(self._trainer))


@pytest.mark.parametrize(("method", "kind"), METHODS)
@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_a_non_finite_step_is_never_applied_and_shows_in_the_log(method, kind, part, model_dir, tmp_path):
    options = {"optim": "adamw_torch_fused", "weight_decay": 0.1, "max_grad_norm": 1.0, "logging_steps": 3}
    trainer = build(method, model_dir, tiny.rows(kind), tmp_path, **options)
    saboteur = Saboteur(trainer, part, steps=[1])
    trainer.train()
    first, second, third = saboteur.weights
    assert torch.equal(first, second)
    assert third.isfinite().all()
    assert not torch.equal(second, third)
    assert logged(trainer, "skipped_steps")[0] == 1
    assert math.isnan(logged(trainer)[0]) == (part == "loss")


def test_a_training_step_of_a_subclass_is_guarded_by_its_gradient(model_dir, tmp_path):
    class CustomTrainer(burnish.SFTTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    trainer = build("SFT", model_dir, tiny.rows("text"), tmp_path, trainer_class=CustomTrainer)
    saboteur = Saboteur(trainer, "gradient", steps=[1])
    trainer.train()
    assert [torch.equal(saboteur.weights[1], each) for each in saboteur.weights] == [True, True, False]


@pytest.mark.parametrize("options", [{}, {"optim": "adamw_torch_fused", "logging_steps": 50}], ids=str)
def test_a_run_with_only_non_finite_steps_stops(options, model_dir, tmp_path):
    trainer = build("SFT", model_dir, tiny.rows("text"), tmp_path, max_steps=50, **options)
    Saboteur(trainer, "loss", steps=range(50))
    with pytest.raises(FloatingPointError, match="last 10 steps"):
        trainer.train()


def test_a_step_with_no_labels_is_harmless(model_dir, tmp_path):
    rows = [{"input_ids": [5, 6], "labels": [-100, -100]}]
    trainer = train("SFT", model_dir, rows, tmp_path, dataset_kwargs={"skip_prepare_dataset": True}, max_steps=1)
    assert (logged(trainer), logged(trainer, "grad_norm")) == ([0.0], [0.0])


def test_a_step_computes_a_shared_prefix_once(model_dir, tmp_path):
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer, inputs = build("SFT", model_dir, tiny.rows("chat_completion", 4), tmp_path, **options), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: inputs.append(ids[0]))
    trainer.train()
    rows = [tuple(sample.input_ids) for sample in unpad(trainer.data_collator(list(trainer.train_dataset)))]
    assert inputs[-1].shape == (1, len({row[:end] for row in rows for end in range(1, len(row))}))

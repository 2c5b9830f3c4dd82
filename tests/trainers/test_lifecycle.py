"""Starting, resuming and saving."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from datasets import Dataset, DatasetDict
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

import burnish
from tests import tiny
from tests.trainers.runs import build, logged, train, weights

RESUMABLE = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 7, "save_strategy": "steps", "save_steps": 2}


def lora(**options):
    return pytest.importorskip("peft").LoraConfig(task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize(
    ("method", "kind", "adapter", "options"),
    [
        ("SFT", "messages", False, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ("SFT", "text", True, {}),
        ("SFT", "stream", False, {"per_device_train_batch_size": 1}),
        ("DPO", "chat_pairs", False, {}),
        ("DPO", "chat_pairs", True, {}),
        ("DPO", "chat_pairs", False, {"precompute_ref_log_probs": True}),
        ("DPO", "chat_pairs", False, {"sync_ref_model": True, "ref_model_sync_steps": 3}),
        ("DPO", "chat_pairs", True, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    ],
    ids=str,
)
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(method, kind, adapter, options, model_dir, tmp_path):
    def run(**more):
        rows = Dataset.from_list(tiny.rows("text")).to_iterable_dataset() if kind == "stream" else tiny.rows(kind)
        arguments = {"peft_config": lora(lora_dropout=0.2)} if adapter else {}
        return train(method, model_dir, rows, tmp_path, trainer=arguments, **RESUMABLE, **options, **more)

    unbroken = run()
    for step in (6, 4):  # at the end of the second epoch, and within it
        resumed = run(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert torch.equal(weights(resumed), weights(unbroken))
        for name in ("loss", "num_tokens"):
            assert logged(resumed, name) == logged(unbroken, name)


def test_weights_that_are_saved_under_older_names_are_restored(tmp_path):
    """The file has each expert apart, and the model has them stacked."""
    arguments = ("SFT", tiny.save(tmp_path / "experts", "mixtral", num_local_experts=2), tiny.rows("text"), tmp_path)
    unbroken = train(*arguments, **RESUMABLE)
    resumed = train(*arguments, resume_from_checkpoint=str(tmp_path / "checkpoint-4"), **RESUMABLE)
    assert torch.equal(weights(resumed), weights(unbroken))


def test_resuming_from_nothing_or_from_the_future_is_an_error(model_dir, tmp_path):
    with pytest.raises(ValueError, match="no checkpoint to resume from"):
        train("SFT", model_dir, tiny.rows("text"), tmp_path, resume_from_checkpoint=True)
    train("SFT", model_dir, tiny.rows("text"), tmp_path, **RESUMABLE)
    (tmp_path / "checkpoint-7" / "burnish_state.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="newer Burnish"):
        train("SFT", model_dir, tiny.rows("text"), tmp_path, resume_from_checkpoint=True)


@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("DPO", "chat_pairs")])
def test_the_trained_and_the_saved_model_are_ordinary(method, kind, model_dir, tmp_path):
    prompt, generated = torch.tensor([[5, 6, 7]]), []

    class Generates(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            generated.append(model.generate(prompt, max_new_tokens=4, do_sample=False))

    secrets = {"hub_token": "hf_secret", "model_init_kwargs": {"token": "hf_secret"}}
    trainer = train(method, model_dir, tiny.rows(kind), tmp_path, trainer={"callbacks": [Generates()]}, **secrets)
    trainer.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(
        loaded.state_dict(), pickle.loads(pickle.dumps(trainer.model)).state_dict(), rtol=0, atol=0
    )
    assert torch.equal(loaded.generate(prompt, max_new_tokens=4, do_sample=False), generated[-1])
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tiny.MARKED_TEMPLATE

    card = ModelCard.load(tmp_path / "README.md")
    assert {"burnish", method.lower()} <= set(card.data.tags)
    assert model_dir not in card.content
    assert "burnish" not in (tmp_path / "config.json").read_text()
    assert json.loads((tmp_path / "training_args.json").read_text())["max_steps"] == 3
    assert not any(b"hf_secret" in path.read_bytes() or path.suffix == ".bin" for path in tmp_path.iterdir())


def test_someone_elses_readme_is_kept(model_dir, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    build("SFT", model_dir, tiny.rows("text"), tmp_path).save_model()
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_saved_adapter_loads_in_peft_and_trains_on_by_name(model_dir, tmp_path):
    first = train("SFT", model_dir, tiny.rows("text"), tmp_path, trainer={"peft_config": lora()})
    first.save_model()
    second = build("DPO", Path(tmp_path), tiny.rows("chat_pairs"), tmp_path / "dpo")
    assert torch.equal(weights(second), weights(first))
    second.train()
    second.save_model()
    loaded = pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained(tmp_path / "dpo")
    sample = tiny.branching_samples()[0]
    torch.testing.assert_close(tiny.plain_logps(loaded, sample), tiny.plain_logps(second.model, sample))
    assert [path.name for path in (tmp_path / "dpo").rglob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.parametrize("adapter", [False, True])
def test_another_tokenizers_chat_template_brings_its_tokens(adapter, tmp_path):
    donor = tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", "<|stop|>"))
    donor.add_special_tokens({"eos_token": "<|stop|>", "extra_special_tokens": [f"<{n}>" for n in range(80)]})
    donor.save_pretrained(tmp_path / "donor")
    folder = tiny.save(tmp_path / "base", template=None)
    arguments = {"peft_config": lora()} if adapter else {}
    options = {"chat_template_path": str(tmp_path / "donor"), "trainer": arguments}
    trainer = train("SFT", folder, tiny.rows("messages"), tmp_path / "out", **options)
    stop = trainer.processing_class.convert_tokens_to_ids("<|stop|>")
    assert stop in trainer.train_dataset[0]["labels"]
    assert stop in trainer.model.generation_config.eos_token_id
    trainer.save_model()
    again = build("SFT", str(tmp_path / "out"), tiny.rows("messages"), tmp_path)
    assert torch.equal(weights(again), weights(trainer))


def test_evaluate_and_predict_take_raw_datasets(model_dir, tmp_path):
    trainer = build("SFT", model_dir, tiny.rows("text"), tmp_path)
    held_out = Dataset.from_list(tiny.rows("text", 3, seed=1))
    metrics = trainer.evaluate({"a": held_out, "b": held_out.to_iterable_dataset()})
    predicted = trainer.predict(held_out)
    assert metrics["eval_a_loss"] == metrics["eval_b_loss"] == pytest.approx(predicted.metrics["test_loss"])
    assert metrics["eval_a_entropy"] == pytest.approx(predicted.metrics["test_entropy"])
    assert predicted.predictions.shape == (*predicted.label_ids.shape, tiny.VOCABULARY)


def test_plain_training_arguments_and_none_are_taken(model_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = Dataset.from_list(tiny.rows("text"))
    given = TrainingArguments("out", max_steps=2, learning_rate=0.5, report_to="none", use_cpu=True)
    trainer = burnish.SFTTrainer(model_dir, given, train_dataset=rows)
    assert (trainer.train().global_step, trainer.args.learning_rate) == (2, 0.5)
    assert burnish.SFTTrainer(model_dir, train_dataset=rows).args.output_dir == f"{Path(model_dir).name}-SFT"


def test_mixed_precision_stays_close(model_dir, tmp_path):
    half, full = (
        train("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path, bf16=each, learning_rate=0.003)
        for each in (True, False)
    )
    assert logged(half) != logged(full)
    assert logged(half) == pytest.approx(logged(full), abs=0.02)


@pytest.mark.parametrize(
    ("method", "options", "error", "message"),
    [
        ("SFT", {"max_lenght": 5}, TypeError, "no option `max_lenght`. Did you mean `max_length`"),
        ("SFT", {"loss_type": "mse"}, ValueError, "`loss_type` is 'mse'"),
        ("SFT", {"max_length": 0}, ValueError, "`max_length` must be a positive"),
        ("SFT", {"learning_rate": -1}, ValueError, "`learning_rate` must be >= 0, got -1"),
        ("SFT", {"learning_rate": float("nan")}, ValueError, "`learning_rate` must be >= 0, got nan"),
        ("SFT", {"per_device_train_batch_size": 0}, ValueError, "`per_device_train_batch_size` must be > 0, got 0"),
        ("SFT", {"max_steps": -1, "num_train_epochs": 0}, ValueError, "`num_train_epochs` must be > 0"),
        ("SFT", {"dataset_kwargs": {"skip": True}}, ValueError, "`dataset_kwargs`"),
        ("SFT", {"optim": "galore_adamw_layerwise"}, ValueError, "`optim="),
        ("SFT", {"eos_token": "<?>"}, ValueError, "`eos_token`"),
        ("SFT", {"router_aux_loss_coef": 0.1}, ValueError, "no router"),
        ("DPO", {"loss_type": "sigmod"}, ValueError, "`loss_type` is 'sigmod'"),
        ("DPO", {"loss_weights": [1, 2]}, ValueError, "`loss_weights`"),
        ("DPO", {"loss_type": "exo_pair"}, ValueError, "`label_smoothing` above 0"),
        ("DPO", {"loss_type": "robust", "label_smoothing": 0.5}, ValueError, "below 0.5"),
        ("DPO", {"loss_type": "apo_zero", "f_divergence_type": "js_divergence"}, ValueError, "`f_divergence_type"),
        ("DPO", {"sync_ref_model": True, "precompute_ref_log_probs": True}, ValueError, "Choose one"),
    ],
)
def test_a_bad_option_is_named(method, options, error, message, model_dir, tmp_path):
    with pytest.raises(error, match=message):
        build(method, model_dir, tiny.rows("text" if method == "SFT" else "pairs"), tmp_path, **options)


def test_bad_arguments_fail_before_training(model_dir, tokenizer, tmp_path):
    with pytest.raises(ValueError, match="no trainable parameter"):
        build(
            "SFT",
            tiny.model().requires_grad_(False),
            tiny.rows("text"),
            tmp_path,
            trainer={"processing_class": tokenizer},
        )
    with pytest.raises(TypeError, match="Pick one of its splits: train"):
        build("SFT", model_dir, DatasetDict(train=Dataset.from_list(tiny.rows("text"))), tmp_path)
    with pytest.raises(ValueError, match=r"row 1: .* context holds 2,048.*`max_length`"):
        build("SFT", model_dir, [{"text": "a"}, {"text": "the cat " * 2000}], tmp_path)
    with pytest.raises(ValueError, match="Pass its tokenizer"):
        build("SFT", tiny.model(), tiny.rows("text"), tmp_path)

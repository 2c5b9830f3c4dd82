"""Saved models load in Burnish, transformers and PEFT, and saving leaves a user's files alone."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, TrainerCallback

import burnish
from burnish.models.loading import load_classifier, load_model, load_tokenizer
from tests import pictures, tiny
from tests.trainers.methods import build_method
from tests.trainers.runs import build, train, weights
from tests.trainers.test_faults import contents, names
from tests.trainers.test_lifecycle import lora

ROWS = tiny.rows("text", 4)
TOKEN_COUNT = 343  # of the tiny tokenizer


def compute_logits(model, token_ids=(5, 6, 7)):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor([token_ids]), use_cache=False).logits


def assert_same_outputs(actual, expected, token_ids=(5, 6, 7)):
    torch.testing.assert_close(compute_logits(actual, token_ids), compute_logits(expected, token_ids))


def save_qwen3_5(directory):
    text = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"num_position_embeddings": 16})
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (directory / name).write_text(json.dumps({"processor_class": "Qwen3VLProcessor", "name": name}))
    return str(directory)


@pytest.mark.parametrize(
    ("stored_size", "multiple", "is_tied", "adapter_options"),
    [
        (TOKEN_COUNT, None, False, {}),
        (TOKEN_COUNT, 64, True, {}),
        (TOKEN_COUNT, None, True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TOKEN_COUNT, None, False, {"trainable_token_indices": [TOKEN_COUNT, TOKEN_COUNT + 1]}),
        (TOKEN_COUNT, None, False, {"target_modules": ["embed_tokens", "q_proj"]}),
        (448, None, False, {}),  # as with Qwen, resizing to the tokenizer's length shrinks the embeddings
    ],
    ids=str,
)
def test_an_adapter_with_added_tokens_loads(stored_size, multiple, is_tied, adapter_options, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    model_dir = tiny.save(tmp_path / "base", vocab_size=stored_size, tie_word_embeddings=is_tied)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    tokenizer.add_tokens([f"<{index}>" for index in range(7)])
    model.resize_token_embeddings(len(tokenizer), multiple, mean_resizing=False)
    arguments = {"processing_class": tokenizer, "peft_config": lora(**adapter_options)}
    trainer = train("SFT", model, [{"text": "the <0> <1> cat"}], tmp_path / "out", trainer=arguments, max_steps=1)
    trainer.save_model()
    assert len(tokenizer) == TOKEN_COUNT + 7

    monkeypatch.chdir(tmp_path)
    card = {}
    exec(re.search(r"```python\n(.*)\nprint", Path("out/README.md").read_text(), re.DOTALL)[1], card)
    loaded = [load_model("out"), card["model"].model]
    if stored_size < len(tokenizer):  # PEFT never shrinks the embeddings
        loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained("out"))
    for model in loaded:
        assert_same_outputs(model, trainer.model, (5, TOKEN_COUNT, TOKEN_COUNT + 6))


@pytest.fixture
def donor_dir(tmp_path):
    donor = tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", "<|stop|>"))
    donor.add_special_tokens({"eos_token": "<|stop|>"})
    donor.save_pretrained(tmp_path / "donor")
    return str(tmp_path / "donor")


def test_an_adapter_with_chat_template_path_loads_merges_and_resumes(donor_dir, tmp_path):
    peft = pytest.importorskip("peft")
    model_dir, output_dir = (
        tiny.save(tmp_path / "base", template=None, vocab_size=TOKEN_COUNT, tie_word_embeddings=True),
        tmp_path / "out",
    )

    def run(**options):
        arguments = {"peft_config": lora(), "callbacks": [burnish.BEMACallback(update_freq=1)]}
        options |= {"chat_template_path": donor_dir, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        return train("SFT", model_dir, tiny.rows("messages", 4), output_dir, trainer=arguments, **options)

    unbroken, trainer = run(), run(resume_from_checkpoint=str(output_dir / "checkpoint-1"))
    assert torch.equal(weights(trainer), weights(unbroken))
    trainer.save_model()
    for directory in (output_dir / "bema", output_dir / "checkpoint-2", output_dir):
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(directory)
        assert_same_outputs(load_model(str(directory)), loaded)
        assert load_tokenizer(str(directory)).eos_token == "<|stop|>"
    assert_same_outputs(loaded, trainer.model, (5, TOKEN_COUNT))
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(compute_logits(merged), compute_logits(trainer.model), atol=1e-4, rtol=1e-4)


def test_a_reward_adapter_with_added_tokens_loads_as_a_reward_model(donor_dir, tmp_path):
    model_dir = tiny.save(tmp_path / "base", template=None, vocab_size=TOKEN_COUNT, pad_token_id=None)
    options = {"chat_template_path": donor_dir, "max_steps": 1, "trainer": {"peft_config": lora()}}
    trainer = train("Reward", model_dir, tiny.rows("chat_pairs", 4), tmp_path / "out", **options)
    trainer.save_model()
    assert_same_outputs(load_classifier(str(tmp_path / "out")), trainer.model, (5, TOKEN_COUNT, 0))


def test_a_language_models_adapter_trains_as_a_reward_or_value_model_but_is_not_one(model_dir, tmp_path):
    first = train("SFT", model_dir, ROWS, tmp_path / "sft", trainer={"peft_config": lora()}, max_steps=2)
    first.save_model()
    with pytest.raises(ValueError, match="not a trained reward model"):
        load_classifier(str(tmp_path / "sft"))
    value_model = build_method("PPO", str(tmp_path / "sft"), tmp_path / "ppo").value_model
    assert (
        sum(weight.numel() for weight in value_model.parameters() if weight.requires_grad) == len(weights(first)) + 32
    )
    second = build("Reward", str(tmp_path / "sft"), tiny.rows("pairs", 4), tmp_path / "reward", max_steps=1)
    assert torch.equal(weights(second)[:-32], weights(first))  # and the 32 weights of the head
    second.train()
    second.save_model()
    assert_same_outputs(load_classifier(str(tmp_path / "reward")), second.model)


def test_a_ppo_checkpoint_whose_value_model_was_frozen_resumes(model_dir, tmp_path):
    """As release 0.1.0 wrote it, with no record of the run."""
    first, second = (
        build_method("PPO", model_dir, tmp_path, max_steps=2, save_strategy="steps", save_steps=1) for _ in "ab"
    )
    first.value_model.requires_grad_(False)
    first.train()
    (tmp_path / "checkpoint-1" / "burnish_state.json").write_text('{"format_version": 1, "ranks": 1}')
    second.train(tmp_path / "checkpoint-1")
    assert torch.allclose(weights(second), weights(first), atol=1e-6)


def test_text_only_training_of_qwen3_5_saves_the_processor(tmp_path):
    model_dir = save_qwen3_5(tmp_path / "base")
    trainer = train("SFT", model_dir, ROWS, tmp_path / "out", max_steps=1, save_strategy="steps")
    trainer.save_model()
    for directory in ("out", "out/checkpoint-1"):
        for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
            assert (tmp_path / directory / name).read_bytes() == Path(model_dir, name).read_bytes()


def test_an_adapter_of_qwen3_5s_text_class_loads_with_its_weights(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_qwen3_5(tmp_path / "base"))
    arguments = {"peft_config": lora(target_modules=["q_proj", "v_proj"])}
    trainer = train("SFT", model, ROWS, tmp_path / "out", trainer=arguments, max_steps=1, learning_rate=1.0)
    trainer.save_model()
    assert_same_outputs(load_model(str(tmp_path / "out")), trainer.model)


def test_a_multimodal_adapter_keeps_its_processor_and_resized_embeddings(tmp_path):
    model_dir = pictures.save(tmp_path / "base", "llava")
    model, tokenizer = load_model(model_dir), AutoTokenizer.from_pretrained(model_dir)
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    arguments = {"processing_class": tokenizer, "peft_config": lora(target_modules=["down_proj"])}
    trainer = train("SFT", model, ROWS, tmp_path / "out", trainer=arguments, max_steps=1)
    trainer.save_model()
    assert_same_outputs(load_model(str(tmp_path / "out")), trainer.model, (5, len(tokenizer) - 1))
    actual, expected = (
        AutoProcessor.from_pretrained(directory)(text="<image>", images=pictures.image(0), return_tensors="pt")
        for directory in (tmp_path / "out", model_dir)
    )
    torch.testing.assert_close(dict(actual), dict(expected))


def test_an_adapter_names_the_revision_of_its_base(model_dir, tmp_path):
    options = {"model_init_kwargs": {"revision": "v2"}, "trainer": {"peft_config": lora()}}
    build("SFT", model_dir, ROWS, tmp_path, **options).save_model()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["revision"] == "v2"


# Users' files


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja", "log_history.jsonl"])
def test_a_users_file_stops_the_run_before_training(name, model_dir, tmp_path):
    (tmp_path / name).write_text('{"mine": true}')
    trainer = build("SFT", model_dir, ROWS, tmp_path)
    with pytest.raises(ValueError, match=f"could overwrite: {name}"):
        trainer.train()
    assert trainer.state.global_step == 0
    assert contents(tmp_path) == {Path(name): b'{"mine": true}'}


def test_save_model_over_a_users_file_loses_neither(model_dir, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    trainer = build("SFT", model_dir, ROWS, tmp_path / "run")
    with pytest.raises(ValueError, match=r"config\.json.*_unsaved-1"):
        trainer.save_model(str(tmp_path))
    assert (tmp_path / "config.json").read_text() == "mine"
    assert_same_outputs(load_model(str(tmp_path / "_unsaved-1")), trainer.model)


def test_an_adapter_is_never_saved_into_its_base_model(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "base")
    trainer = build("SFT", str(tmp_path / "base"), ROWS, tmp_path / "base", trainer={"peft_config": lora()})
    for action in (trainer.train, trainer.save_model):
        with pytest.raises(ValueError, match="holds the adapter's base model"):
            action()
    assert_same_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), load_model(model_dir))


def test_a_readme_that_the_user_wrote_or_took_over_is_unchanged(model_dir, tmp_path):
    trainer = build("SFT", model_dir, ROWS, tmp_path, trainer={"peft_config": lora()})
    for _ in range(2):  # in the second round, Burnish has written the file before
        (tmp_path / "README.md").write_text("mine")
        trainer.save_model()
        trainer.create_model_card()
        assert (tmp_path / "README.md").read_text() == "mine"
        (tmp_path / "README.md").unlink()
        trainer.save_model()
        assert "Burnish" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("keeps_best", [False, True])
def test_save_total_limit_deletes_only_the_runs_own_files(keeps_best, model_dir, tmp_path):
    class Annotate(TrainerCallback):
        def on_save(self, args, state, control, **_):
            (tmp_path / f"checkpoint-{state.global_step}" / "from_callback.txt").write_text("rotated")

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "checkpoint-2-keep")
                (tmp_path / "checkpoint-2" / "notes.txt").write_text("mine")

    options = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 4}
    if keeps_best:  # the highest loss is the first
        options |= {"eval_strategy": "steps", "metric_for_best_model": "loss", "greater_is_better": True}
    arguments = {"callbacks": [Annotate()], "eval_dataset": Dataset.from_list(ROWS)}
    train("SFT", model_dir, ROWS, tmp_path, trainer=arguments, **options)
    retained = tmp_path / ("checkpoint-1" if keeps_best else "checkpoint-4")
    assert set(names(tmp_path)) == {retained.name, "checkpoint-2", "checkpoint-2-keep"}
    assert [path.name for path in (tmp_path / "checkpoint-2").iterdir()] == ["notes.txt"]
    assert (tmp_path / "checkpoint-2-keep" / "optimizer.pt").exists()
    assert json.loads((retained / "training_args.json").read_text())["save_total_limit"] == 1


@pytest.mark.parametrize("calls_save_model", [False, True])
def test_a_script_that_saves_files_itself_runs_twice(calls_save_model, model_dir, tmp_path):
    for learning_rate in (0.1, 0.2):
        tokenizer = tiny.tokenizer(pad_token=None)
        tokenizer.save_pretrained(tmp_path)  # the trainer then sets its pad token
        arguments = {"processing_class": tokenizer}
        trainer = build("SFT", model_dir, ROWS, tmp_path, trainer=arguments, learning_rate=learning_rate, max_steps=1)
        trainer.save_metrics("train", trainer.train().metrics)
        trainer.save_state()
        if calls_save_model:
            trainer.save_model()
            trainer.save_model(str(tmp_path / "final"))
            assert AutoTokenizer.from_pretrained(tmp_path).pad_token == "<|end|>"
        else:
            trainer.model.save_pretrained(tmp_path)
        assert_same_outputs(AutoModelForCausalLM.from_pretrained(tmp_path), trainer.model)

"""The callbacks, against TRL's."""

import copy

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback

import burnish
from tests import tiny
from tests.online import runs as online
from tests.trainers.runs import assert_same_run, build, train, weights
from tests.trainers.test_against_trl import trl

SAVING = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4}
HOSTILE = "[red]x[/oops] :smile: \x1b[2J"


def resuming(folder):
    return SAVING | {"resume_from_checkpoint": str(folder / "checkpoint-4")}


@pytest.mark.parametrize(
    "settings",
    [{"update_freq": 1}, {"update_freq": 2, "update_after": 1, "lag": 2, "min_ema_multiplier": 0.42}],
    ids=str,
)
def test_bema_equals_trls_and_resumes(settings, tmp_path):
    model_dir = tiny.save(tmp_path / "tied", tie_word_embeddings=True)

    def average(library, folder, **options):
        arguments = {"callbacks": [library.BEMACallback(**settings)]}
        trainer = train("SFT", model_dir, tiny.rows("completion"), folder, trainer=arguments, **options)
        return AutoModelForCausalLM.from_pretrained(folder / "bema").state_dict(), trainer.model.state_dict()

    found, last = average(burnish, tmp_path / "ours", **SAVING)
    torch.testing.assert_close(found, average(trl, tmp_path / "theirs", **SAVING)[0], rtol=1e-5, atol=1e-6)
    assert not torch.allclose(found["lm_head.weight"], last["lm_head.weight"], atol=1e-4)
    resumed, _ = average(burnish, tmp_path / "resumed", **resuming(tmp_path / "ours"))
    torch.testing.assert_close(resumed, found, rtol=0, atol=0)


def test_bema_of_an_adapter_follows_its_formula(model_dir, tmp_path):
    peft = pytest.importorskip("peft")
    arguments = {"callbacks": [burnish.BEMACallback(update_freq=3, lag=1)], "peft_config": peft.LoraConfig()}
    train("SFT", model_dir, tiny.rows("completion"), tmp_path, trainer=arguments).save_model()
    last, found = (load_file(each / "adapter_model.safetensors") for each in (tmp_path, tmp_path / "bema"))
    assert found.keys() == last.keys()
    for name in (name for name in last if "lora_B" in name):  # these start at 0
        torch.testing.assert_close(found[name], (4**-0.5 + 4**-0.2) * last[name])


def test_a_synced_reference_equals_trls_and_resumes(model_dir, tmp_path):
    def run(library, **options):
        options |= {"ref_model_sync_steps": 3, "ref_model_mixup_alpha": 0.3}
        trainer = build("DPO", model_dir, tiny.rows("pairs"), tmp_path / library.__name__, **options)
        trainer.add_callback(library.SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
        trainer.train()
        return trainer

    ours, theirs = run(burnish, **SAVING), run(trl, **SAVING)
    assert_same_run(ours, theirs)
    torch.testing.assert_close(ours.ref_model.state_dict(), theirs.ref_model.state_dict())
    assert torch.equal(weights(run(burnish, **resuming(tmp_path / "burnish"))), weights(ours))


@pytest.mark.parametrize(("method", "kind"), [("DPO", "chat_pairs"), ("SFT", "chat_completion"), ("RLOO", "prompts")])
def test_logged_completions_are_those_of_generate(method, kind, model_dir, tmp_path):
    rows, tokenizer = tiny.rows(kind, 3, seed=1), tiny.tokenizer()
    config = GenerationConfig(max_new_tokens=6, repetition_penalty=1.3)

    def run(logs=True, **options):
        arguments = {"eval_dataset": Dataset.from_list(rows)}
        if method == "RLOO":
            trainer = online.build(method, model_dir, tmp_path, trainer=arguments, **options)
        else:
            trainer = build(method, model_dir, tiny.rows(kind), tmp_path, trainer=arguments, **options)
        callback = burnish.LogCompletionsCallback(trainer, config, num_prompts=2, freq=3)
        if logs:
            trainer.add_callback(callback)
        trainer.train()
        return trainer, callback.table

    trainer, table = run(**SAVING)
    assert [step for step, *_ in table] == [3, 3, 6, 6]
    for row, (_, prompt, completion) in zip(rows, table[2:], strict=False):
        assert prompt == burnish.maybe_apply_chat_template({"prompt": row["prompt"]}, tokenizer)["prompt"]
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = trainer.model.eval().generate(**inputs, generation_config=config)[0, inputs.input_ids.shape[1] :]
        assert completion == tokenizer.decode(ids, skip_special_tokens=True)
    if method == "DPO":
        assert Dataset.from_parquet(str(tmp_path / "completions" / "samples.parquet"))[3]["completion"] == table[3][2]
        assert run(**resuming(tmp_path))[1] == table
        assert torch.equal(weights(run(logs=False, max_steps=6)[0]), weights(trainer))


def test_generate_during_eval_keeps_text_as_text(model_dir, tmp_path, capsys):
    pytest.importorskip("rich")

    class OwnMetric(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logs[f"own/{HOSTILE}"] = 1.5

    rows = [{"prompt": f"say {HOSTILE}", "chosen": " yes", "rejected": " no"}]
    arguments = {"eval_dataset": Dataset.from_list(rows), "callbacks": [OwnMetric(), burnish.RichProgressCallback()]}
    options = {"generate_during_eval": True, "max_completion_length": 4, "eval_strategy": "steps", "eval_steps": 2}
    trainer = build("ORPO", model_dir, tiny.rows("pairs"), tmp_path, trainer=arguments, **options)
    trainer.train()
    shown = capsys.readouterr().out
    assert "\x1b[2J" not in shown and "say [red]x[/oops] :smile: \\x1b[2J" in shown
    panel = shown[shown.rindex("Training") :]
    assert "100%" in panel and "Step 3" in panel and "[red]x[/oops] :smile:" in panel


def test_mistakes_are_named(model_dir, tmp_path):
    texts = tiny.rows("text")
    with pytest.raises(ValueError, match="needs a trainer with an `eval_dataset`"):
        burnish.LogCompletionsCallback(build("SFT", model_dir, texts, tmp_path))
    trainer = build("SFT", model_dir, texts, tmp_path, trainer={"eval_dataset": Dataset.from_list(texts)})
    with pytest.raises(ValueError, match="rows have a prompt"):
        burnish.LogCompletionsCallback(trainer)
    with pytest.raises(ValueError, match="sync_ref_model=True"):
        burnish.SyncRefModelCallback(None, None)
    trainer.add_callback(burnish.SyncRefModelCallback(copy.deepcopy(trainer.model), None))
    with pytest.raises(ValueError, match="SFTConfig has no `ref_model_sync_steps`"):
        trainer.train()


def test_a_reference_model_may_share_its_first_layers():
    model = tiny.model()
    whole = burnish.create_reference_model(model)
    assert all(each.requires_grad for each in model.parameters()) and not whole.training
    assert not {*whole.parameters()} & {*model.parameters()}
    reference = burnish.create_reference_model(model, num_shared_layers=1)
    torch.testing.assert_close(reference.state_dict(), model.state_dict())
    for name, weight in model.named_parameters():
        is_shared = name.startswith(("model.embed_tokens.", "model.layers.0."))
        assert (weight is reference.get_parameter(name)) == is_shared != weight.requires_grad
        assert not reference.get_parameter(name).requires_grad

"""Resuming gives the unbroken run's result, or applies the requested change, or refuses and names the setting."""

import json
import random
import shutil

import pytest
import torch
from datasets import Dataset
from transformers import EarlyStoppingCallback, TrainerCallback

from burnish.models.loading import load_model
from burnish.trainers import checkpoints
from tests import pictures, tiny
from tests.trainers.methods import METHODS, ROW_KINDS, build_method
from tests.trainers.runs import build, logged, train, weights
from tests.trainers.test_faults import contents, names
from tests.trainers.test_lifecycle import lora

SAVING = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
ROWS = tiny.rows("text", 16)


class StopAtStep(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


class StepCounter(TrainerCallback):
    step_count = 0

    def on_step_end(self, *_, **__):
        self.step_count += 1


def downgrade_to_format_1(output_dir):
    for path in output_dir.glob("checkpoint-*/burnish_state.json"):
        state = json.loads(path.read_text())
        path.write_text(json.dumps({name: state[name] for name in ("num_tokens", "ranks")} | {"format_version": 1}))
    (output_dir / "_burnish.json").unlink()
    (output_dir / "_sources.json").unlink()


@pytest.fixture(scope="module")
def finished_run(model_dir, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("finished")
    trainer = train("SFT", model_dir, ROWS, output_dir, **SAVING)
    trainer.save_model()
    return trainer


@pytest.fixture
def resume(finished_run, model_dir, tmp_path):
    """Return a function that resumes a copy of `finished_run` in `tmp_path`."""
    shutil.copytree(finished_run.args.output_dir, tmp_path, dirs_exist_ok=True)

    def resume_run(checkpoint="checkpoint-2", rows=ROWS, method="SFT", **options):
        trainer = build(method, model_dir, rows, tmp_path, **SAVING | options)
        trainer.add_callback(counter := StepCounter())
        trainer.train(checkpoint is True or str(tmp_path / checkpoint))
        trainer.step_count = counter.step_count
        return trainer

    return resume_run


@pytest.mark.parametrize("seed", range(12))
def test_a_random_run_resumes_exactly_from_a_random_step(seed, model_dir, tmp_path):
    rng = random.Random(seed)
    kind = ["map", "stream", "packed", "shuffled stream", "packed stream", "by length"][seed % 6]
    dataset = Dataset.from_list(tiny.rows("text", rng.randint(7, 11), seed))
    dataset = dataset.to_iterable_dataset(2) if "stream" in kind else dataset
    dataset = dataset.shuffle(seed=seed, buffer_size=4) if "shuffled" in kind else dataset
    options = SAVING | {
        "max_steps": 7,
        "save_steps": rng.choice([4, 5, 6]),
        "per_device_train_batch_size": rng.randint(2, 3),
        "gradient_accumulation_steps": rng.randint(1, 2),
        "dataloader_drop_last": kind == "map" and rng.random() < 0.5,
        "lr_scheduler_type": rng.choice(["linear", "cosine", "constant_with_warmup"]),
        "warmup_steps": 2,
    }
    options |= {"packing": True, "max_length": 32} if "packed" in kind else {}
    options |= {"train_sampling_strategy": "group_by_length"} if kind == "by length" else {}

    def run(**more):
        return train(
            "SFT", model_dir, dataset, tmp_path, trainer={"peft_config": lora(lora_dropout=0.2)}, **options, **more
        )

    unbroken = run()
    if seed >= 6 and kind != "by length":  # format 1 does not record that sampler's random state
        downgrade_to_format_1(tmp_path)
    resumed = run(resume_from_checkpoint=str(tmp_path / f"checkpoint-{options['save_steps']}"))
    assert torch.equal(weights(resumed), weights(unbroken))
    for name in ("loss", "num_tokens", "learning_rate", "epoch"):
        assert logged(resumed, name) == logged(unbroken, name)


@pytest.mark.parametrize("method", METHODS)
def test_each_trainer_resumes_a_stream_that_has_ended_once(method, model_dir, tmp_path):
    def run(rows, **options):
        stream = Dataset.from_list(rows).to_iterable_dataset()
        trainer = build_method(method, model_dir, tmp_path, stream, **SAVING | {"save_steps": 3} | options)
        trainer.train()
        return trainer

    rows = tiny.rows(ROW_KINDS[method], 4 if method in ("GRPO", "RLOO") else 8)
    unbroken = run(rows)
    assert torch.equal(weights(run(rows, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))), weights(unbroken))
    with pytest.raises(ValueError, match="`train_dataset` has other rows"):
        run(rows[::-1], resume_from_checkpoint=True)


def test_a_dataset_with_images_resumes_exactly_and_cannot_grow(tmp_path):
    model_dir, rows = pictures.save(tmp_path / "model", "llava"), pictures.rows("chat_completion", 8)
    options = SAVING | {"per_device_train_batch_size": 3, "max_steps": 3}
    unbroken = train("SFT", model_dir, rows[:6], tmp_path / "run", **options | {"save_steps": 1})
    options["resume_from_checkpoint"] = str(tmp_path / "run" / "checkpoint-1")
    assert torch.equal(weights(train("SFT", model_dir, rows[:6], tmp_path / "run", **options)), weights(unbroken))
    with pytest.raises(ValueError, match="`train_dataset` had 6 rows and now has 8"):
        train("SFT", model_dir, rows, tmp_path / "run", **options)


def test_abandoned_checkpoints_are_archived_and_not_resumed(resume, finished_run, tmp_path):
    options = {"learning_rate": 5e-3, "save_steps": 1}
    resume(trainer={"callbacks": [StopAtStep(3)]}, **options)
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert names(tmp_path / "_earlier-1") == ["checkpoint-4"]
    assert (tmp_path / "_earlier-1" / "model.safetensors").exists()
    resumed = resume(True, **options)
    assert resumed.step_count == 1
    assert torch.equal(weights(resumed), weights(resume(**options)))
    assert not torch.equal(weights(resumed), weights(finished_run))


def test_a_second_call_of_train_does_not_mix_its_checkpoints_with_the_first(model_dir, tmp_path):
    trainer = train("SFT", model_dir, ROWS, tmp_path, **SAVING)
    trainer.args.max_steps = 2
    trainer.train()
    assert names(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("options", [{}, {"max_steps": 3, "save_steps": 3}])
def test_a_finished_run_trains_no_further(options, resume, tmp_path):
    finished = resume(**options)  # the second ends within an epoch
    resumed = resume(True, **options)
    assert (resumed.step_count, resumed.state.global_step) == (0, finished.state.global_step)
    assert torch.equal(weights(resumed), weights(finished))


def test_a_raised_max_steps_continues_on_the_longer_schedule(resume):
    assert logged(resume(True, max_steps=6), "learning_rate")[4:] == pytest.approx([1e-3 * 2 / 6, 1e-3 * 1 / 6])


def test_changed_optimizer_settings_and_intervals_are_applied(resume, finished_run, tmp_path):
    options = {"learning_rate": 0.01, "weight_decay": 0.3, "adam_beta2": 0.9, "lr_scheduler_type": "constant"}
    resumed = resume(**options, save_steps=1, logging_steps=2)
    group = resumed.optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"], group["betas"]) == (0.01, 0.3, (0.9, 0.9))
    assert next(iter(resumed.optimizer.state.values()))["step"] == 4
    assert logged(resumed, "learning_rate") == [*logged(finished_run, "learning_rate")[:2], 0.01]
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


def test_a_learning_rate_of_zero_holds_from_the_first_resumed_step(resume, tmp_path):
    expected = build("SFT", str(tmp_path / "checkpoint-2"), ROWS, tmp_path / "unused")
    assert torch.equal(weights(resume(learning_rate=0.0)), weights(expected))


def test_the_same_batch_in_other_micro_batches_gives_the_unbroken_run(resume, finished_run):
    resumed = resume(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert logged(resumed) == pytest.approx(logged(finished_run), rel=1e-5)
    assert logged(resumed, "num_tokens") == logged(finished_run, "num_tokens")


def test_ignore_data_skip_starts_an_epoch_of_new_data_which_then_resumes_exactly(resume):
    options = {"rows": tiny.rows("text", 10, seed=1), "per_device_train_batch_size": 2, "max_steps": 7}
    unbroken = resume(**options, ignore_data_skip=True)
    token_counts = logged(unbroken, "num_tokens")
    assert token_counts[6] - token_counts[1] == sum(map(len, unbroken.train_dataset["input_ids"]))
    assert torch.equal(weights(resume("checkpoint-4", **options)), weights(unbroken))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_device_train_batch_size": 8}, "`per_device_train_batch_size` was 4 and is now 8"),
        ({"gradient_accumulation_steps": 2}, "`gradient_accumulation_steps` was 1 and is now 2"),
        ({"seed": 1}, "`seed` was 42 and is now 1"),
        ({"packing": True}, "`packing` was False and is now True"),
        ({"optim": "sgd"}, "`optim` was 'adamw_torch' and is now 'sgd'"),
        ({"max_steps": 1}, "it is at step 2, but `max_steps` ends the run at step 1"),
        ({"rows": ROWS + ROWS}, "`train_dataset` had 16 rows and now has 32"),
        ({"rows": ROWS[::-1]}, "`train_dataset` has other rows"),
        ({"method": "ORPO", "rows": tiny.rows("pairs", 16)}, "`method` was 'SFT' and is now 'ORPO'"),
        ({"trainer": {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {})}}, "was 'AdamW' and is now 'RMSprop'"),
        ({"trainer": "adapter"}, "it holds a full model, so `peft_config`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_that_cannot_be_applied_is_named_and_changes_no_file(options, message, resume, tmp_path):
    options = {"trainer": {"peft_config": lora()}} if options.get("trainer") == "adapter" else options
    previous_contents = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        resume(**options)
    assert contents(tmp_path) == previous_contents


def test_format_1_detects_a_changed_world_size_and_dataset_size(resume, tmp_path):
    downgrade_to_format_1(tmp_path)
    with pytest.raises(ValueError, match=r"was at epoch 0.5 and is now at 0.25, so the size of `train_dataset`"):
        resume(rows=ROWS + ROWS)
    shutil.copy(tmp_path / "checkpoint-2" / "rng_state.pth", tmp_path / "checkpoint-2" / "rng_state_1.pth")
    with pytest.raises(ValueError, match="`world_size` was 2 and is now 1"):
        resume()


def test_a_scheduler_with_state_refuses_a_new_learning_rate_and_early_stopping_keeps_its_count(model_dir, tmp_path):
    def run(**options):
        callbacks = [EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=100)]
        arguments = {"eval_dataset": Dataset.from_list(ROWS[:1]), "callbacks": callbacks}
        evaluation = {"eval_strategy": "steps", "metric_for_best_model": "loss", "max_steps": 9}
        settings = SAVING | evaluation | {"lr_scheduler_type": "reduce_lr_on_plateau"} | options
        return train("SFT", model_dir, ROWS, tmp_path, trainer=arguments, **settings)

    assert run().state.global_step == 4
    checkpoint = str(tmp_path / "checkpoint-2")
    assert run(resume_from_checkpoint=checkpoint).state.global_step == 4
    for name, value in (("learning_rate", 0.1), ("greater_is_better", True)):
        with pytest.raises(ValueError, match=f"`{name}` was"):
            run(resume_from_checkpoint=checkpoint, **{name: value})


def test_a_scripts_own_optimizer_takes_a_new_rate_unless_its_scheduler_has_state(model_dir, tmp_path):
    def run(rate, has_scheduler, **options):
        model = load_model(model_dir)
        optimizer = torch.optim.AdamW(model.parameters(), rate)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if has_scheduler else None
        options |= {"trainer": {"optimizers": (optimizer, scheduler)}, "lr_scheduler_type": "constant"}
        return train("SFT", model, ROWS, tmp_path, **SAVING | options)

    resuming = {"resume_from_checkpoint": True}
    run(0.01, False, max_steps=1)
    assert logged(run(0.02, False, max_steps=2, **resuming), "learning_rate") == [0.01, 0.02]
    with pytest.raises(ValueError, match=r"`learning_rate` was 0.001 and is now 0.5. .*`optimizers`"):
        run(0.02, False, learning_rate=0.5, **resuming)
    with pytest.raises(ValueError, match="`lr_scheduler` was 'LambdaLR' and is now 'StepLR'"):
        run(0.02, True, **resuming)
    run(0.01, True, max_steps=1)
    with pytest.raises(ValueError, match=r"rates of `optimizers` were \[0.01\] and are now \[0.02\]"):
        run(0.02, True, **resuming)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_dpo_does_not_take_its_checkpoint_for_the_reference(has_adapter, model_dir, tmp_path):
    def run(model, arguments, **options):
        return train("DPO", model, tiny.rows("pairs"), tmp_path, trainer=arguments, **SAVING | options)

    unbroken = run(model_dir, {"peft_config": lora()} if has_adapter else {}, learning_rate=1e-4)
    checkpoint = str(tmp_path / "checkpoint-2")
    options = {"learning_rate": 1e-4, "resume_from_checkpoint": checkpoint}
    resumed = run(checkpoint, {"ref_model": model_dir}, **options)
    assert logged(resumed) == pytest.approx(logged(unbroken), abs=1e-5)
    with pytest.raises(ValueError, match=f"reference model has changed.*`model` .{model_dir}"):
        run(checkpoint, {}, **options)
    downgrade_to_format_1(tmp_path)
    with pytest.raises(ValueError, match="reference model has changed"):
        run(checkpoint, {}, **options)


def test_an_adapter_resumes_only_on_its_own_base_and_config(model_dir, tmp_path):
    def run(model, config, **options):
        return train("SFT", model, ROWS, tmp_path / "run", trainer={"peft_config": config}, **SAVING | options)

    run(model_dir, lora(), max_steps=1)
    for model, config, message in [
        (tiny.save(tmp_path / "other", seed=5), lora(), "the adapter's base weights have changed"),
        (model_dir, lora(lora_alpha=64), "`peft_config.lora_alpha` was 8 and is now 64"),
        (model_dir, lora(modules_to_save=["norm"]), "other parameters train than before"),
        (model_dir, None, "it holds an adapter"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(model, config, resume_from_checkpoint=True)


def test_online_runs_apply_a_changed_coefficient_and_protect_pending_rollouts(model_dir, tmp_path):
    def run(**options):
        settings = SAVING | {"num_iterations": 2, "max_steps": 2, "save_steps": 1, "entropy_coef": 0.1} | options
        trainer = build_method("GRPO", model_dir, tmp_path, **settings)
        trainer.train()
        return trainer

    run()
    checkpoint = str(tmp_path / "checkpoint-1")
    assert logged(run(resume_from_checkpoint=checkpoint, entropy_coef=0.3), "entropy_coef") == [0.1, 0.3]
    for name, value in (("temperature", 0.5), ("beta", 0.1), ("num_generations", 4)):
        with pytest.raises(ValueError, match=f"`{name}` was"):
            run(resume_from_checkpoint=checkpoint, **{name: value})


STATE_FILES = ["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"]


@pytest.mark.parametrize("format_version", [1, 2])
def test_each_missing_or_truncated_file_falls_back_to_the_previous_checkpoint(
    format_version, resume, finished_run, tmp_path
):
    if format_version == 1:
        downgrade_to_format_1(tmp_path)
    for name in (*STATE_FILES, "burnish_state.json"):
        path = tmp_path / "checkpoint-4" / name
        content = path.read_bytes()
        for size in (None, 0, len(content) // 2, len(content) - 2):
            path.unlink() if size is None else path.write_bytes(content[:size])
            assert checkpoints.find_checkpoint(True, str(tmp_path)) == tmp_path / "checkpoint-2", (name, size)
        path.write_bytes(content)
        assert checkpoints.find_checkpoint(True, str(tmp_path)) == tmp_path / "checkpoint-4"
    (tmp_path / "checkpoint-4" / "optimizer.pt").unlink()
    resumed = resume(True)
    assert resumed.step_count == 2
    assert torch.equal(weights(resumed), weights(finished_run))


def test_without_a_complete_checkpoint_only_a_killed_first_save_starts_again(resume, finished_run, tmp_path):
    shutil.rmtree(tmp_path / "checkpoint-4")
    checkpoint = tmp_path / "checkpoint-2"
    (checkpoint / "optimizer.pt").unlink()
    with pytest.raises(ValueError, match=r"optimizer\.pt is missing or truncated, and no earlier checkpoint"):
        resume(True)
    (checkpoint / "trainer_state.json").unlink()
    checkpoints.write_state(checkpoint, {})
    assert torch.equal(weights(resume(True)), weights(finished_run))


def test_a_checkpoint_without_optimizer_state_is_refused(resume):
    resume(save_only_model=True)
    with pytest.raises(ValueError, match="saved with `save_only_model`"):
        resume(True, max_steps=6)

"""An override of a method of TRL or `transformers.Trainer` is called or refused, and never ignored."""

import functools
import inspect

import pytest
import torch
import transformers
from datasets import Dataset

import burnish
from burnish.trainers import overrides
from tests import tiny
from tests.releases import NEW, OLD, release
from tests.test_coming_from_trl import counterparts
from tests.trainers.methods import METHODS, ROW_KINDS, build_method
from tests.trainers.runs import logged, train

# An override can only turn telemetry off, and Burnish sends none.
HARMLESS = {"_send_telemetry"}


def list_trl_methods(trl_class):
    bases = [base for base in trl_class.__mro__ if base.__module__.partition(".")[0].endswith("trl")]
    attributes = [(name, value) for base in bases for name, value in vars(base).items() if not name.startswith("__")]
    return {name for name, value in attributes if inspect.isroutine(value) or isinstance(value, property)} - HARMLESS


@pytest.mark.parametrize("version", [OLD, NEW])
def test_each_trl_method_that_burnish_lacks_is_refused_by_name(version):
    classes = [(name, theirs, ours) for name, theirs, ours in counterparts(version) if inspect.isclass(theirs)]
    collator = release(version, "trainer.sft_trainer").DataCollatorForLanguageModeling
    classes.append((collator.__name__, collator, burnish.DataCollatorForLanguageModeling))
    refused_count = 0
    for name, theirs, ours in classes:
        if name.endswith(("Trainer", "Callback")) or name.startswith("DataCollator"):
            for method in list_trl_methods(theirs) - set(dir(ours)):
                subclass = type("Subclass", (ours,), {method: lambda *_: None})
                with pytest.raises(TypeError, match=f"Subclass overrides `{method}`"):
                    subclass(1)
                refused_count += 1
    assert refused_count > 80


def record_calls(trainer_class, monkeypatch):
    """Return a set that gets the name of each method of `transformers.Trainer` that is called."""
    called = set()

    def wrap(name, function):
        @functools.wraps(function)
        def record(*args, **kwargs):
            called.add(name)
            return function(*args, **kwargs)

        return record

    for name in vars(transformers.Trainer):
        owner = next(base for base in trainer_class.__mro__ if name in vars(base))
        if inspect.isfunction(function := vars(owner)[name]) and not name.startswith("__"):
            monkeypatch.setattr(owner, name, wrap(name, function))
    return called


RUN = {"max_steps": 1, "eval_strategy": "steps", "save_strategy": "steps", "report_to": "none", "use_cpu": True}


@pytest.fixture(scope="module")
def methods_that_trainer_calls(tmp_path_factory):
    rows = Dataset.from_dict({"input_ids": [[5, 6, 7]] * 2, "labels": [[5, 6, 7]] * 2})
    config = transformers.TrainingArguments(tmp_path_factory.mktemp("plain"), eval_steps=1, disable_tqdm=True, **RUN)
    with pytest.MonkeyPatch.context() as monkeypatch:
        called = record_calls(transformers.Trainer, monkeypatch)
        transformers.Trainer(tiny.model(), config, train_dataset=rows, eval_dataset=rows).train()
    return called


@pytest.mark.parametrize("method", METHODS)
def test_each_method_that_trainer_calls_is_called_or_refused(
    method, methods_that_trainer_calls, model_dir, tmp_path, monkeypatch
):
    trainer_class = getattr(burnish, f"{method}Trainer")
    called = record_calls(trainer_class, monkeypatch)
    arguments = {"eval_dataset": Dataset.from_list(tiny.rows(ROW_KINDS[method], 2))}
    build_method(method, model_dir, tmp_path, trainer=arguments, **RUN).train()
    handled = {*overrides.list_unused_methods(trainer_class), *overrides.PADDED_BATCH_METHODS}
    assert len(methods_that_trainer_calls) > 40
    assert methods_that_trainer_calls - called - handled == set()


@pytest.mark.parametrize("name", overrides.PADDED_BATCH_METHODS)
def test_an_override_that_needs_padded_batches_is_called_in_training(name, model_dir, tmp_path):
    trainer, calls = build_method("DPO", model_dir, tmp_path, max_steps=1), []
    inherited = getattr(trainer, name)
    setattr(trainer, name, lambda *args, **kwargs: calls.append(name) or inherited(*args, **kwargs))
    trainer.train()
    assert calls
    assert logged(trainer) == [pytest.approx(0.6931, abs=1e-4)]


def test_a_method_that_is_assigned_after_construction_is_refused(model_dir, tmp_path, monkeypatch):
    trainer = build_method("GRPO", model_dir, tmp_path)
    trainer._calculate_rewards = lambda *_: None
    monkeypatch.setattr(burnish.GRPOTrainer, "compute_loss", lambda *_: None, raising=False)
    with pytest.raises(TypeError, match="overrides `_calculate_rewards`, `compute_loss`"):
        trainer.train()


def test_a_collators_torch_call_and_extra_signature_columns_reach_the_loss(model_dir, tmp_path):
    class Collator(burnish.DataCollatorForLanguageModeling):
        def torch_call(self, examples):
            batch = super().torch_call(examples)
            batch["labels"][torch.tensor([not row["keep"] for row in examples])] = -100
            return batch

    class Trainer(burnish.SFTTrainer):
        def _set_signature_columns_if_needed(self):
            if self._signature_columns is None:
                self._signature_columns = ["input_ids", "labels", "keep"]

    rows = [row | {"keep": index < 2} for index, row in enumerate(tiny.rows("text", 4))]
    arguments = {"data_collator": Collator(0)}
    trainer = train("SFT", model_dir, rows, tmp_path, trainer=arguments, trainer_class=Trainer, max_steps=1)
    assert logged(trainer) == pytest.approx(logged(train("SFT", model_dir, rows[:2], tmp_path, max_steps=1)))

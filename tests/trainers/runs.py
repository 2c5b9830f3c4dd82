"""Short training runs on any library with TRL's classes."""

import pytest
import torch
from datasets import Dataset

import burnish

_UNCOMPARED = ("runtime", "per_second", "total_flos", "preparation_time")


def build(method, model, rows, output_dir, library=burnish, trainer=None, trainer_class=None, **options):
    settings = {
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "optim": "sgd",  # Adam would hide a wrongly scaled gradient, as would clipping
        "max_grad_norm": 1e6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    if not library.__name__.startswith("burnish"):
        settings["gradient_checkpointing"] = False
    config = getattr(library, f"{method}Config")(str(output_dir), **settings | options)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    trainer_class = trainer_class or getattr(library, f"{method}Trainer")
    return trainer_class(model=model, args=config, train_dataset=dataset, **(trainer or {}))


def train(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.train()
    return trainer


def logged(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters() if each.requires_grad])


def assert_all_compiled(trainer, scorer_count):
    assert len(trainer._scorers) == scorer_count
    for scorer in trainer._scorers.values():
        assert scorer.compiled_layers.fallback_reason is None
        assert scorer.compiled_layers.graph_count > 0


def assert_same_run(found, expected, metrics=True, tolerance=2e-4, ignoring=()):
    if metrics:
        for ours, theirs in zip(found.state.log_history, expected.state.log_history, strict=True):
            ours, theirs = (
                {k: v for k, v in each.items() if not k.endswith((*_UNCOMPARED, *ignoring))} for each in (ours, theirs)
            )
            assert ours.keys() == theirs.keys()
            assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance)
    for name in ("loss", "grad_norm"):
        assert logged(found, name) == pytest.approx(logged(expected, name), rel=tolerance, abs=1e-5)
    torch.testing.assert_close(weights(found), weights(expected), rtol=tolerance, atol=tolerance / 10)

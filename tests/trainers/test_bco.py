"""BCO against TRL 1.5.1."""

import numpy as np
import pytest
import torch
from datasets import Dataset

import burnish.experimental.bco
from tests import tiny
from tests.releases import OLD, release
from tests.trainers import runs
from tests.trainers.runs import assert_same_run, logged, weights

EMBEDDINGS = torch.randn(tiny.VOCABULARY, 6, generator=torch.Generator().manual_seed(0)) * 4


def embed(input_ids, attention_mask):
    return (EMBEDDINGS[input_ids] * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class Newton:
    """What TRL asks of scikit-learn's `LogisticRegression`, by its documented objective."""

    def __init__(self, class_weight):
        assert class_weight == "balanced"

    def fit(self, features, labels):
        rows = np.c_[features, np.ones(len(labels))]
        weight = len(labels) / (2 * np.where(labels == 1, labels.sum(), len(labels) - labels.sum()))
        penalty, self.theta = np.diag([1.0] * features.shape[1] + [0.0]), np.zeros(rows.shape[1])
        for _ in range(30):
            good = self.predict_proba(features)[:, 1]
            gradient = rows.T @ (weight * (good - labels)) + penalty @ self.theta
            self.theta -= np.linalg.solve(rows.T * (weight * good * (1 - good)) @ rows + penalty, gradient)
        return self

    def predict_proba(self, features):
        good = 1 / (1 + np.exp(-np.c_[features, np.ones(len(features))] @ self.theta))
        return np.c_[1 - good, good]

    def score(self, *_):
        return 0


def train(library, output_dir, kind="labelled", matching=False, **options):
    arguments = {"processing_class": tiny.tokenizer(adds="<s> $A")}
    arguments |= {"eval_dataset": Dataset.from_list(tiny.rows(kind, 4, seed=1))}
    arguments |= {"embedding_func": embed, "embedding_tokenizer": tiny.tokenizer()} if matching else {}
    if options.get("precompute_ref_log_probs"):  # or TRL would score the evaluation data with the trained model
        arguments["ref_model"] = tiny.model()
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4, "remove_unused_columns": False} | options
    return runs.train("BCO", tiny.model(), tiny.rows(kind, 16), output_dir, library, arguments, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "logging_steps": 2, "beta": 0.3},
        {"kind": "pairs", "precompute_ref_log_probs": True, "max_steps": 6},
        {"matching": True, "prompt_sample_size": 6, "min_density_ratio": 0.2, "max_density_ratio": 1.5},
    ],
    ids=",".join,
)
def test_losses_metrics_and_weights_equal_trls(options, tmp_path, monkeypatch):
    library = release(OLD, "experimental.bco")
    monkeypatch.setattr(library.bco_trainer, "LogisticRegression", Newton, raising=False)
    for name in ("is_sklearn_available", "is_joblib_available"):
        monkeypatch.setattr(library.bco_trainer, name, lambda: True)
    ours, theirs = (train(each, tmp_path, **options) for each in (burnish.experimental.bco, library))
    assert_same_run(ours, theirs, ignoring=("logits/chosen", "logits/rejected", "num_tokens", "entropy"))


def test_matching_changes_the_loss_and_resumes(tmp_path):
    options = {"matching": True, "save_strategy": "steps", "save_steps": 3, "remove_unused_columns": True}
    expected = train(burnish, tmp_path, **options)
    assert logged(expected)[0] != pytest.approx(np.log(2), abs=0.01)
    resumed = train(burnish, tmp_path, resume_from_checkpoint=str(tmp_path / "checkpoint-3"), **options)
    assert torch.equal(weights(resumed), weights(expected))
    assert resumed.evaluate(Dataset.from_list(tiny.rows("labelled", 4, seed=1)))["eval_loss"] == pytest.approx(
        logged(expected, "eval_loss")[-1]
    )


@pytest.mark.parametrize(
    ("arguments", "labels", "message"),
    [
        ({"embedding_func": embed}, [True, False], "both `embedding_func` and `embedding_tokenizer`"),
        ({"embedding_func": embed, "embedding_tokenizer": tiny.tokenizer()}, [True], "both good and bad answers"),
        ({"ref_adapter_name": "reference"}, [True], "pass `ref_model`"),
    ],
)
def test_mistakes_are_named(arguments, labels, message, model_dir, tmp_path):
    rows = [{"prompt": "a", "completion": " b", "label": label} for label in labels]
    with pytest.raises(ValueError, match=message):
        runs.build("BCO", model_dir, rows, tmp_path, trainer=arguments)

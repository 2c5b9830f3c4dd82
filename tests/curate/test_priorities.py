import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from burnish import GRPOConfig
from burnish.trainers.online.priorities import Priorities
from tests import tiny
from tests.cluster.runs import assert_same_weights, metrics, rewarding, run, trainer_run
from tests.online import runs
from tests.trainers.runs import assert_same_run, logged


def priorities(rows, **options):
    return Priorities(Dataset.from_list(rows), GRPOConfig("out", use_cpu=True, **options))


def test_priorities_start_from_scores_and_follow_the_spread():
    scores = [{"priority": 0.4, "learnability": 1.0}, {"priority": None, "learnability": 0.2}, None, None]
    found = priorities([{"prompt": "a", "_scores": each} for each in scores], priority_update_rate=0.5)
    assert found.values.tolist() == [0.4, 0.2, 1, 1]
    for index, rewards in enumerate([[0, 10], [4, 6, math.nan], [10, 10]]):
        found.update(index, rewards)
    assert found.values == pytest.approx([0.2 + 0.5, 0.1 + 0.5 / 5, 0.5, 1])


def test_a_draw_is_as_likely_as_its_priority_and_the_floor():
    found = priorities([{"prompt": "a", "_scores": {"priority": each}} for each in (0.0, 0.2, 0.5)], priority_floor=0.1)
    counts = Counter(found.draw(1, batch)[0] for batch in range(3000))
    assert [counts[index] / 3000 for index in range(3)] == pytest.approx([0.1, 0.3, 0.6], abs=0.025)
    assert found.draw(3, 0) == [0, 1, 2]
    with pytest.raises(ValueError, match="cannot take a stream"):
        Priorities(Dataset.from_list([{"prompt": "a"}]).to_iterable_dataset(), None)


def by_kind(completion_ids, kind, **_):
    return [{"always": 1, "never": 0}.get(each, ids[0] % 2) for ids, each in zip(completion_ids, kind, strict=True)]


@pytest.mark.parametrize(("method", "options"), [("GRPO", {"steps_per_generation": 2}), ("RLOO", {"beta": 0.0})])
def test_settled_tasks_fade_and_a_resumed_run_is_exact(method, options, policy_dir, tmp_path):
    kinds = ["always", "never", "open"] * 4
    rows = [row | {"kind": kind} for row, kind in zip(tiny.rows("prompts", 12), kinds, strict=True)]
    options = options | {
        "priority_sampling": True,
        "priority_update_rate": 1.0,
        "priority_floor": 0.02,
        "max_completion_length": 1,
    }
    options |= {"rewards": by_kind, "rows": rows, "num_generations": 8, "max_steps": 20, "learning_rate": 1e-3}
    whole = runs.build(method, policy_dir, tmp_path / "a", save_strategy="steps", save_steps=15, **options)
    batches = runs.record_episodes(whole)
    whole.train()
    played = [episode.row["kind"] for batch in batches for episode in batch]
    assert played[-64:].count("open") > 40  # of 64, and a third without priorities
    resumed = runs.build(method, policy_dir, tmp_path / "b", **options)
    resumed.train(tmp_path / "a" / "checkpoint-15")
    assert_same_run(resumed, whole, metrics=False, tolerance=1e-7)
    assert np.array_equal(resumed.priorities.values, whole.priorities.values)


@pytest.mark.parametrize("own", [{}, {"buffer_url": "queue"}], ids=str)
def test_explorers_draw_as_the_trainer_does_and_resume(own, policy_dir, tmp_path):
    pytest.importorskip("sqlalchemy")
    options = {"priority_sampling": True, "rows": tiny.rows("chat_prompts", 4), "max_completion_length": 4}
    expected = trainer_run(policy_dir, tmp_path, **options)
    whole = run(policy_dir, tmp_path / "whole", **options, **own)
    assert metrics(whole, "reward") == pytest.approx(logged(expected, "reward"))
    assert_same_weights(whole, tmp_path / "expected")

    broken = shutil.copytree(whole.parent, tmp_path / "broken") / "out"
    (broken / "checkpoint-4" / "trainer_state.json").unlink()
    (broken / "model.safetensors").unlink()
    (broken / "run.json").write_text(json.dumps(json.loads((broken / "run.json").read_text()) | {"finished": []}))
    (journal,) = broken.glob("priorities-*")
    before = sorted(journal.read_text().splitlines())
    journal.write_text(journal.read_text() + '{"batch": 4, "ro')
    run(policy_dir, broken.parent, "--resume_from_checkpoint", "true", **options, **own)
    assert_same_weights(broken, whole)
    assert sorted(journal.read_text().splitlines()) == before
    if not own:
        with rewarding(tmp_path / "later" / "out"):
            later = run(policy_dir, tmp_path / "later", workflow_options={"later": True}, **options)
        assert_same_weights(later, whole)

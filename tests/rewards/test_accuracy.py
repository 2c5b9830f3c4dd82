import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from burnish.rewards import accuracy, accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from burnish.rewards.grader import Grader
from tests.tiny import turn

pytest.importorskip("math_verify")

CASES = [
    (r"So \boxed{\frac{2}{6}}", r"$\frac{1}{3}$", 1.0),
    (r"\boxed{\frac{1}{2}}", r"$\frac{1}{3}$", 0.0),
    (r"<think>\boxed{5}</think> \boxed{5}", "5", 1.0),
    (r"<think>\boxed{5}</think> no idea", "5", 1.0),
    ("5", "5", 0.0),
    ("", "5", 0.0),
    (r"</think>\boxed{5}", "no number here", None),
]
TEXTS, SOLUTIONS, EXPECTED = map(list, zip(*CASES, strict=True))
COMPLETIONS = [turn("assistant", text) for text in TEXTS]


def test_accuracy_of_strings_messages_and_tool_conversations():
    assert accuracy_reward(TEXTS, SOLUTIONS) == accuracy_reward(COMPLETIONS, SOLUTIONS) == EXPECTED
    talk = turn("assistant", r"\boxed{1}") + turn("assistant", r"\boxed{2}") + turn("tool", r"\boxed{3}")
    assert accuracy_reward([talk] * 3, [1, 2, 3]) == [0, 1, 0]


def test_numeric_and_missing_solutions():
    answers = [r"\boxed{-0.5}", r"\boxed{1}", r"\boxed{0.0000001}", r"\boxed{0}", r"\boxed{0}", r"\boxed{0}"]
    assert accuracy_reward(answers, [-0.5, 1e-7, 1e-7, 0, None, math.nan]) == [1, 0, 1, 1, None, None]


def test_only_what_follows_the_reasoning_counts():
    assert reasoning_accuracy_reward(TEXTS, SOLUTIONS) == [0, 0, 1, 0, 0, 0, None]
    assert reasoning_accuracy_reward([r"\boxed{4} END \boxed{5}"], [5], reasoning_delimiters=["END"]) == [1]
    parsed = [[{"role": "assistant", "reasoning_content": r"\boxed{5}", "content": c}] for c in (r"\boxed{5}", "")]
    assert reasoning_accuracy_reward(parsed, [5, 5]) == [1, 0]


def test_cosine_scaling():
    reward = pickle.loads(pickle.dumps(get_cosine_scaled_reward(100)))
    ids = [[0] * length for length in (0, 50, 200)] * 2
    assert reward([r"\boxed{5}"] * 6, [5, 5, 5, 4, 4, 4], ids) == pytest.approx([1, 0.75, 0.5, -1, -0.75, -0.5])


@pytest.mark.parametrize("name", ["accuracy_reward", "reasoning_accuracy_reward", "get_cosine_scaled_reward"])
def test_values_names_and_logs_are_trls(name):
    theirs = getattr(pytest.importorskip("trl.rewards"), name, None) or pytest.skip("not in this release of TRL")
    results = []
    for function in (getattr(accuracy, name), theirs):
        reward = function(5, -3, -2, 1, 4) if name.startswith("get_") else function
        logged, ids = {}, [[0] * length for length in range(len(CASES))]
        values = reward(completions=COMPLETIONS, solution=SOLUTIONS, completion_ids=ids, log_extra=logged.__setitem__)
        results.append((reward.__name__, logged, values))
    assert results[0] == (*results[1][:2], pytest.approx(results[1][2]))


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        rewards = pool.map(lambda number: accuracy_reward([r"\boxed{0}"], [number % 3])[0], range(24))
    assert list(rewards) == [1, 0, 0] * 8


def test_a_pathological_answer_scores_zero_and_grading_goes_on(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(accuracy._grader, "seconds", 0.5)
        assert accuracy_reward([r"\boxed{9^{9^{9^{9}}}}"], [5]) == [0]
    assert "took over 0.5 s" in caplog.text
    assert accuracy_reward([r"\boxed{5}"], [5]) == [1]


def test_a_broken_install_is_an_error_not_a_zero(tmp_path, monkeypatch):
    (tmp_path / "latex2sympy2_extended.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="did not start"):
        Grader()("5", "5")


def test_a_solution_is_parsed_once():
    from burnish.rewards import grader_process

    grader_process._gold.cache_clear()
    assert [grader_process._grade("7", rf"\boxed{{{number}}}")[0] for number in (6, 7, 8)] == [0, 1, 0]
    assert grader_process._gold.cache_info().misses == 1


def test_a_missing_extra_is_named_at_construction(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ImportError, match=r"burnish\[math\]"):
        get_cosine_scaled_reward(10)

import io
import json
import runpy
from pathlib import Path

import pytest

from burnish.cli import main

ROOT = Path(__file__).parents[2]


def run_script(path, arguments, monkeypatch):
    monkeypatch.syspath_prepend((ROOT / path).parent)
    monkeypatch.setattr("sys.argv", [path, *arguments.split()])
    return runpy.run_path(str(ROOT / path), run_name="__main__")


def test_the_dialogue_example_trains_a_model_that_can_be_talked_to(model_dir, tmp_path, monkeypatch, capsys):
    pytest.importorskip("nltk")
    monkeypatch.chdir(tmp_path)
    arguments = f"--model={model_dir} --intent_base={model_dir} --intent_steps=1 --steps=1"
    example = run_script("examples/dialogue_ppo.py", arguments, monkeypatch)
    output = capsys.readouterr().out
    assert all(name in output for name in ("meteor_reward", "label_match_reward", "objective/kl_coef"))
    *_, row = example["replies"]([[("a", "inform"), ("b", "inform"), ("c", "question")]])
    assert row == {"prompt": [{"role": "user", "content": "b"}], "reference": "c", "label": "question"}
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello!\n"))
    main(["chat", "runs/dialogue/policy", "--max_new_tokens=4", "--seed=0"])
    assert capsys.readouterr().out.strip()


def test_the_benchmarks_run(monkeypatch, capsys):
    run_script("benchmarks/control/measure.py", "burnish score ppo-cartpole --limit 0", monkeypatch)
    run_script("benchmarks/control/learning.py", "corridor-mlp --seeds 0 --steps 1 --episodes 2", monkeypatch)
    score, learning = map(json.loads, capsys.readouterr().out.splitlines())
    assert score["steps"] >= 2048
    assert 0 <= learning["trained"] <= 1

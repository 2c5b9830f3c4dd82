"""A selector over two skills on Pendulum, as `burnish.skills` 0.1 trained and exported it."""

import shutil
from pathlib import Path

import pytest

pytest.importorskip("gymnasium")
pytest.importorskip("threadpoolctl")

from burnish import skills
from burnish.skills.ledger import Ledger

STORED = Path(__file__).with_name("skills")
# An observation, the skill that is chosen, and its torque.
KNOWN = [([1, 0, 0], "hold", -0.48824), ([0, 1, -4], "swing", -0.06642), ([0, -1, -6], "hold", -0.72189)]


def agent(folder, **selectors_options):
    upright = skills.maintain("height", 1, 0.2)
    children = [skills.Skill("swing", skills.maximise("height", -1, 1)), skills.Skill("hold", upright)]
    root = skills.Selector("pick", children, upright, hold=2, **selectors_options)
    options = {"steps": 128, "num_envs": 2, "n_steps": 16, "hidden_sizes": [8], "disable_tqdm": True}
    return skills.Agent("Pendulum-v1", root, sensors=["height", "side", "spin"], output_dir=folder, **options)


def assert_acts_as_it_did(player):
    for observation, skill, torque in KNOWN:
        player.reset()
        assert (player.act(observation)[0], player.acting) == (pytest.approx(torque, abs=1e-4), (skill,))


def test_the_trained_agent_acts_and_trains_on(tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.control.monitor._draw", lambda *_: None)
    monkeypatch.setattr("burnish.skills.report.Report.html", lambda _: "")
    folder = shutil.copytree(STORED / "training", tmp_path / "training")
    assert agent(folder).status() == {"swing": "trained", "hold": "trained", "pick": "trained"}
    assert_acts_as_it_did(agent(folder).player())
    longer = agent(folder, steps=129)
    assert longer.status()["pick"] == "interrupted"
    assert set(longer.train(workers=1).status().values()) == {"trained"}
    assert [Ledger(folder).steps(name) for name in ("swing", "hold", "pick")] == [128, 128, 192]


def test_the_exported_agent_acts_with_and_without_its_code():
    pytest.importorskip("onnxruntime")
    assert_acts_as_it_did(skills.load(STORED / "exported"))
    assert_acts_as_it_did(skills.load(STORED / "exported", agent(None)))

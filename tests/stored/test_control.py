"""Agents as `burnish.control` 0.1 saved them: PPO on Pendulum with its ONNX graph, and DQN on CartPole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from burnish import control

pytest.importorskip("gymnasium")
pytest.importorskip("threadpoolctl")

STORED = Path(__file__).with_name("control")
SWINGS, TORQUES = np.float32([[1, 0, 0], [0, 1, -4], [-0.6, -0.8, 6]]), [[-0.03414], [-1.24514], [0.73746]]
POLES = [[0.1, -0.1, 0.6, 0.1], [-0.1, 1.4, -0.7, 0.4], [0.9, 0.1, -0.7, -0.9], [-0.5, 0.2, -1.0, -0.2]]


def test_the_agents_act_as_they_did():
    np.testing.assert_allclose(control.load(STORED / "ppo").act(SWINGS), TORQUES, atol=1e-4)
    assert control.load(STORED / "dqn").act(POLES).tolist() == [1, 0, 0, 1]


def test_the_graph_acts_as_its_agent():
    session = pytest.importorskip("onnxruntime").InferenceSession(STORED / "ppo" / "policy.onnx")
    np.testing.assert_allclose(session.run(["action"], {"observation": SWINGS})[0], TORQUES, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["burnish.control"])["action_space"]["high"] == "2.0"


@pytest.mark.parametrize(("name", "steps"), [("ppo", 510), ("dqn", 501)])
def test_training_goes_on(name, steps, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("burnish.control.monitor._draw", lambda *_: None)
    folder = shutil.copytree(STORED / name, tmp_path / name)
    agent = control.load(folder, resume=True)
    assert agent.steps == steps
    agent.train(1)
    *earlier, last = (folder / "metrics.jsonl").read_text().splitlines()
    assert earlier == (STORED / name / "metrics.jsonl").read_text().splitlines()
    assert json.loads(last)["step"] == control.load(folder).steps > steps
    if name == "dqn":  # Pendulum's returns may differ in their last bit on another machine
        assert agent.learners[0].state()["replay/added"] == 256 + 8 and "played again" not in caplog.text

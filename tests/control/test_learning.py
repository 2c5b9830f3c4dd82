"""Small versions of benchmarks/control/learning.py."""

from functools import partial

import pytest

from burnish import control
from tests.control.toys import Cue, Differ, Everything, Menu, Spot, agent_for


@pytest.mark.parametrize(("algorithm", "steps", "score"), [("PPO", 30_000, 475), ("DQN", 50_000, 200)])
def test_the_defaults_learn_cartpole(algorithm, steps, score):
    options = {"eval_steps": 4096, "stop_at_return": score, "disable_tqdm": True}
    agent = getattr(control, algorithm)("CartPole-v1", **options).train(steps)
    assert agent.history[-1]["eval/mean_return"] >= score
    assert agent.steps < steps


def test_memory_solves_what_a_plain_network_cannot():
    options = {"n_steps": 16, "sequence_length": 8, "n_epochs": 4, "learning_rate": 0.01}
    gru, lstm, plain = (
        agent_for("PPO", Cue, 16, memory=memory, **options).train(4000).evaluate(48)["mean_return"]
        for memory in ("gru", "lstm", "none")
    )
    assert gru == lstm == 1
    assert plain < 0.7


def test_a_cnn_learns_from_pictures():
    agent = agent_for("PPO", Spot, 16, n_steps=16, learning_rate=0.01).train(1200)
    assert agent.evaluate(32)["mean_return"] > 0.9


def test_mixed_actions_are_learned_from_mixed_observations():
    options = {"n_steps": 16, "n_epochs": 4, "learning_rate": 0.01, "ent_coef": 0.0, "target_kl": None, "gamma": 0.0}
    agent = agent_for("PPO", Everything, 8, shared_critic=False, **options)
    result = agent.train(1200).evaluate(16)
    assert result["mean_return"] / result["mean_length"] > 1.5  # of 2 at best, and 0 at first


def test_dqn_learns_the_best_legal_action():
    options = {"learning_starts": 100, "normalize_observations": True, "gamma": 0.0, "learning_rate": 0.02}
    agent = agent_for("DQN", Menu, 8, prioritized=True, **options).train(1200)
    assert agent.act([[300, 300]] * 2, {"action_mask": [[1, 1, 0, 0], [1, 0, 1, 1]]}).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("algorithm", "continuous", "options"),
    [
        ("PPO", False, {}),
        ("MAPPO", False, {"share_policy": False}),
        ("MAPPO", True, {"joint_ratio": True}),
        ("MAT", False, {}),
        ("MAT", True, {}),
    ],
)
def test_teams_learn_to_divide_their_roles(algorithm, continuous, options):
    settings = {"n_steps": 10, "n_epochs": 4, "learning_rate": 0.005 if algorithm == "MAT" else 0.02, "gamma": 0.0}
    agent = agent_for(algorithm, partial(Differ, continuous), 8, **settings, **options)
    assert agent.train(1200).evaluate(1)["mean_return"] > 3.5

import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from burnish import control
from tests.control.toys import Counter, Faulty, Mortal, agent_for, collect


@pytest.mark.parametrize(
    ("fault", "message"), [("raises", r"(?s)toys\.py.*in step.*the pump is dry"), ("dies", "worker has died")]
)
def test_a_worker_that_crashes_says_so_and_does_not_hang(fault, message):
    agent = agent_for("PPO", partial(Faulty, fault), vector="subprocess")
    children = set(multiprocessing.active_children())
    with pytest.raises(control.WorkerError, match=message):
        agent.train(10)
    assert set(multiprocessing.active_children()) <= children


def test_a_non_finite_reward_is_never_learned_from():
    agent = agent_for("PPO", partial(Faulty, "nan"))
    with pytest.raises(FloatingPointError, match="Environment 0 gave a non-finite `reward`"):
        agent.train(10)
    assert agent.learners[0].optimizer.steps == 0


@pytest.mark.parametrize("env", ["CartPole-v1", Mortal])
def test_workers_give_what_one_process_does(env):
    rollouts = []
    for vector in ("sync", "subprocess"):
        agent = agent_for("MAPPO", env, vector=vector)
        rollouts.append(vars(collect(agent, 30)[0]))
        agent.close()
    np.testing.assert_equal(*rollouts)


def test_reward_wrappers_and_statistics():
    doubled = partial(gymnasium.wrappers.TransformReward, func=lambda reward: 2 * reward)
    agent = agent_for("PPO", control.make(Counter, wrappers=[doubled], statistics=["count"], length=4)).train(1)
    for result in (agent.history[0], agent.evaluate(3)):
        assert (result["mean_return"], result["mean_length"], result["info/count"]) == (20, 4, 4)
    result = agent_for("PPO", control.make(Mortal, statistics=["count"])).evaluate(1)
    assert [result[name] for name in ("mean_return", "mean_return/a", "mean_return/b", "info/count")] == [6, 8, 4, 4]


def test_evaluation_does_not_favour_short_episodes_and_always_ends():
    agent = agent_for("PPO", Counter)
    lengths = iter([0, 1, 9])
    assert agent.evaluate(2, env=lambda: Counter(next(lengths)))["mean_length"] == 5
    result = agent.evaluate(3, env=partial(Counter, -1), max_steps=4)
    assert (result["unfinished"], result["returns"]) == (3, [10, 10, 10])


def test_a_vector_environment_is_used_as_it_is():
    agent = agent_for("PPO", control.make(gymnasium.make_vec("CartPole-v1", 3))).train(10)
    assert agent.evaluate(2, env="CartPole-v1")["episodes"] == 2
    with pytest.raises(ValueError, match="Pass `env`"):
        agent.evaluate()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "CartPole"),
        ("CartPole-v1", {"mass": 3}, "mass"),
        ("CartPole-v1", {"num_envs": 0}, "`num_envs` is 0"),
        ("Pendulum-v1", {"vector": "native"}, "no native vector form"),
        (Counter(), {}, "a function that makes one"),
        (dict, {}, "neither a Gymnasium"),
        (type("Text", (Counter,), {"observation_space": spaces.Text(3)}), {}, "not supported"),
    ],
)
def test_bad_environments_are_refused(env, options, message):
    with pytest.raises(ValueError, match=message):
        control.make(env, **options)


@pytest.mark.parametrize("algorithm", ["MAPPO", "MAT", "DQN"])
def test_agents_with_other_spaces_get_other_policies(algorithm, tmp_path):
    pytest.importorskip("mpe2")
    agent = agent_for(
        algorithm, "simple_speaker_listener", **{"learning_starts": 0} if algorithm == "DQN" else {"n_steps": 4}
    )
    assert [policy.team.agents for policy in agent.train(1).policies] == [("speaker_0",), ("listener_0",)]
    assert "grad_norm/listener_0" in agent.history[0]
    agent.save(tmp_path)
    env = agent.envs.recipe.build()
    observations, infos = env.reset(seed=0)
    actions = control.load(tmp_path).act(observations, infos)
    assert actions == agent.act(observations)
    assert sorted(env.step(actions)[1]) == ["listener_0", "speaker_0"]


def test_a_team_exports_as_one_graph(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("mpe2")
    agent = agent_for("MAT", control.make("mpe2/simple_spread", N=2, continuous_actions=True, num_envs=2), n_steps=4)
    observations, _ = agent.train(1).envs.recipe.build().reset(seed=0)
    inputs = {"observation": np.stack(list(observations.values()))[None], "live": np.ones((1, 2), bool)}
    (actions,) = runtime.InferenceSession(*agent.export(tmp_path / "team.onnx")).run(None, inputs)
    np.testing.assert_allclose(actions[0], list(agent.act(observations).values()), atol=1e-5)


def test_pettingzoos_own_ids_are_found():
    pytest.importorskip("pettingzoo")
    agent = agent_for("PPO", control.make("classic/rps", max_cycles=3, num_envs=1))
    assert agent.evaluate(1)["mean_length"] == 3


def test_atari_is_preprocessed_and_only_learning_sees_clipped_rewards():
    pytest.importorskip("ale_py")
    paid = partial(gymnasium.wrappers.TransformReward, func=lambda reward: 5.0)
    agent = agent_for("PPO", control.make("ALE/Pong-v5", num_envs=1, wrappers=[paid]))
    (rollout,) = collect(agent, 2)
    assert rollout.observations["observation"].shape == (3, 1, 1, 4, 84, 84)
    assert (rollout.rewards.sum(), agent.envs.returns.item()) == (2, 10)


@pytest.mark.parametrize(("name", "package"), [("MinAtar/Breakout-v1", "minatar"), ("SuperMarioBros-1-1-v0", "nes_py")])
def test_games_train_and_render(name, package, tmp_path):
    pytest.importorskip(package)
    from PIL import Image

    agent_for("PPO", name, 1, n_steps=4, n_epochs=1).train(1).record(tmp_path / "game.gif", max_steps=3)
    with Image.open(tmp_path / "game.gif") as film:
        assert film.n_frames > 1
        assert min(film.size) >= 200

"""Ways to train the wrong thing without an error."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from burnish import control
from burnish.control.algorithms.replay import Replay
from burnish.control.policy import tensors
from tests.control.toys import Counter, Cue, Everything, Menu, Mortal, agent_for, collect

RAW = {"normalize_observations": False, "value_norm": "none", "gamma": 0.5, "gae_lambda": 0.5}


def value_is_ten_times_the_observation_plus_one(agent):
    policy, judge = agent.policies[0], agent.policies[0].judge
    policy.judge = lambda inputs, *rest: judge(inputs, *rest)._replace(values=10 * inputs["observation"][..., 0] + 1)


@torch.no_grad()
def batch_of(agent, steps):
    return agent.learners[0].batch_of(collect(agent, steps)[0])


@pytest.mark.parametrize(("terminates", "last_return"), [(False, 2 + 0.5 * 21), (True, 2)])
def test_a_time_limit_bootstraps_from_the_final_observation_and_cuts_the_trace(terminates, last_return):
    agent = agent_for("PPO", partial(Counter, 2, terminates), 1, **RAW)
    value_is_ten_times_the_observation_plus_one(agent)
    batch = batch_of(agent, 5)
    first_return = 1 + 0.5 * (0.5 * 11 + 0.5 * last_return)
    assert batch["returns"][batch["live"]].tolist() == [first_return, last_return] * 2


@pytest.mark.parametrize(("terminates", "discount"), [(False, 0.25), (True, 0)])
def test_a_time_limit_bootstraps_in_replay_too(terminates, discount):
    (rollout,) = collect(agent_for("DQN", partial(Counter, 2, terminates), 1, gamma=0.5), 5)
    replay = Replay(rollout, 100)
    replay.add(rollout)
    drawn = replay.transitions(np.array([0]), n_step=4)
    assert (drawn.returns.item(), drawn.discounts.item()) == (1 + 0.5 * 2, discount)
    assert replay.windows(drawn.next_slots, 1)[0]["observation"].item() == 2


@pytest.mark.parametrize("vector", ["native", "sync", "subprocess"])
def test_the_step_from_a_final_observation_to_a_reset_is_no_transition(vector):
    envs = control.make("CartPole-v1", num_envs=2, vector=vector, max_episode_steps=3)
    agent = agent_for("PPO", envs, n_steps=8)
    (rollout,) = collect(agent, 8)
    agent.close()
    assert rollout.live[:8, 0, 0].tolist() == [True, True, True, False] * 2
    assert agent.steps == 12
    assert [(episode.length, episode.returns.item()) for episode in agent.envs.finished] == [(3, 3)] * 4
    learner = agent.learners[0]
    with torch.no_grad():
        (minibatch,) = next(learner.epochs(learner.batch_of(rollout), np.random.default_rng(0)))
    assert minibatch["live"].shape[1] == minibatch["live"].sum() == 12
    assert agent.policies[0].inputs.readers[0].moments[0].tolist() == [12] * 4


def trained_weights(algorithm, env, spoil, **options):
    """After one update on a rollout that `spoil` has changed."""
    agent = agent_for(algorithm, env, **options)
    (rollout,) = collect(agent, 16)
    spoil(rollout)
    agent.learners[0].update(rollout, np.random.default_rng(0))
    return torch.cat([each.detach().ravel() for each in agent.policies[0].parameters()])


LEARNERS = [
    ("PPO", {}),
    ("PPO", {"memory": "gru"}),
    ("MAPPO", {"joint_ratio": True, "ent_coef": 0.1}),
    ("MAT", {}),
    ("DQN", {"learning_starts": 0}),
    ("DQN", {"learning_starts": 0, "prioritized": True}),
]


@pytest.mark.parametrize(("algorithm", "options"), LEARNERS)
def test_a_dying_agents_last_step_trains_and_its_later_ones_do_not(algorithm, options):
    def spoil_what_is_not_live(rollout):
        assert rollout.live[:5, 0].T.tolist() == [[True, True, False, False, False], [True, True, True, True, False]]
        assert rollout.rewards[:2, 0, 0].tolist() == [1, 7]
        assert (rollout.discounts[:4, 0] > 0).T.tolist() == [[True, False, False, False], [True] * 4]
        dead = ~rollout.live[:-1]
        rollout.rewards[dead] = 1000
        rollout.draws["action"][dead] ^= 1

    def spoil_the_last_step(rollout):
        rollout.rewards[rollout.rewards == 7] = -7

    train = partial(trained_weights, algorithm, Mortal, **options)
    clean = train(lambda rollout: None)
    assert torch.equal(train(spoil_what_is_not_live), clean)
    assert not torch.equal(train(spoil_the_last_step), clean)


@pytest.mark.parametrize(("vector", "memory"), [("native", "gru"), ("sync", "lstm"), ("subprocess", "gru")])
def test_memory_resets_at_the_starts_of_episodes_only(vector, memory):
    envs = control.make("CartPole-v1", num_envs=2, vector=vector, max_episode_steps=6)
    agent = agent_for("PPO", envs, memory=memory, n_steps=4, sequence_length=2, normalize_observations=False)
    policy, learner = agent.policies[0], agent.learners[0]
    expected = policy.blank_memory(2)
    for first in range(0, 16, 4):  # so episodes span sequences and rollouts
        (rollout,) = collect(agent, 4)
        with torch.no_grad():
            batch = learner.batch_of(rollout)
            for time in range(4):
                if (first + time) % 7 == 0:
                    expected = policy.blank_memory(2)
                if time % 2 == 0:
                    learned_from = batch["memory"][0, time : time + 2, :, : expected.shape[-1]]
                    torch.testing.assert_close(learned_from, expected)
                seen = tensors({"observation": rollout.observations["observation"][time : time + 1]}, "cpu")
                _, expected = policy(seen, expected, torch.ones(1, 2, 1, dtype=torch.bool))
        torch.testing.assert_close(agent.collector._actors[0].memory, expected)
        assert expected.any()
    agent.close()


def test_replay_starts_memory_afresh_with_each_episode():
    agent = agent_for("DQN", partial(Counter, 3), 1, memory="gru")
    (rollout,) = collect(agent, 8)
    replay = Replay(rollout, 100)
    replay.add(rollout)

    def values(slot, length):
        observations, live = replay.windows(np.array([[slot]]), length)
        return agent.policies[0].last_values(tensors(observations, "cpu"), torch.from_numpy(live))

    torch.testing.assert_close(values(5, 6), values(1, 2))  # the second step of the second episode, and of the first
    assert not torch.allclose(values(5, 6), values(5, 1))


@pytest.mark.parametrize("source", ["info", "list", "observation", "method"])
@pytest.mark.parametrize("algorithm", ["PPO", "MAT", "DQN"])
def test_masks_apply_in_sampling_and_evaluation(algorithm, source):
    agent = agent_for(
        algorithm, partial(Menu, source), **{"learning_starts": 20} if algorithm == "DQN" else {"n_epochs": 1}
    )
    agent.train(60)  # the environment refuses an illegal action
    assert agent.evaluate(4)["mean_length"] == agent.evaluate(4, deterministic=False)["mean_length"] == 3


def test_masks_apply_in_the_loss():
    agent = agent_for("PPO", Menu, ent_coef=0.1, n_epochs=1)
    (rollout,) = collect(agent, 8)
    rollout.observations["action_mask"][:] = [True, False, True, False]
    rollout.draws["action"] = rollout.draws["action"] // 2 * 2
    head = agent.policies[0].actor.head
    before = head.last_layer.clone()
    agent.learners[0].update(rollout, np.random.default_rng(0))
    assert (head.last_layer != before).any(0).tolist() == [True, False, True, False]
    assert agent.learners[0].metrics()["entropy"] == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize("double", [False, True])
def test_masks_apply_in_the_target_of_dqn(double):
    options = {"learning_starts": 0, "gamma": 0.5, "n_step": 1, "gradient_steps": 1, "learning_rate": 0.0}
    agent = agent_for("DQN", Menu, double=double, dueling=False, **options)
    (rollout,) = collect(agent, 2)
    rollout.observations["action_mask"][:] = [True, True, False, False]
    rollout.rewards[:] = 0
    learner = agent.learners[0]
    for policy in (learner.policy, learner.target):
        policy.actor.head.last_layer.zero_()[-1] = torch.tensor([2.0, 4, 100, 100])
    learner.update(rollout, np.random.default_rng(0))
    assert learner._last[1].unique().tolist() == [0.5 * 4]


def test_a_mask_is_demanded_and_checked():
    agent = agent_for("PPO", Menu)
    observation = np.zeros(2, np.float32)
    assert agent.act(observation, {"action_mask": [0, 0, 1, 0]}) == 2
    for info, message in (({}, "has none"), ({"action_mask": [0] * 4}, "no legal"), ({"action_mask": [1]}, "4 values")):
        with pytest.raises(ValueError, match=message):
            agent.act(observation, info)


def session_of(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path)


def test_saving_loading_acting_and_export_share_the_frozen_normalisation(tmp_path):
    agent = agent_for("PPO", Everything, n_steps=16, n_epochs=2, learning_rate=0.03).train(100)
    policy = agent.policies[0]
    moments = {name: each.clone() for name, each in policy.inputs.state_dict().items()}
    assert policy.inputs.readers[-1].centre.tolist() == pytest.approx([300, 300], abs=3)
    (rollout,) = collect(agent, 3)
    leaves = {name: each.reshape(8, *each.shape[3:]) for name, each in rollout.observations.items()}
    observations = {name: leaves[f"observation.{name}"] for name in ("picture", "table", "wide")}
    observations["parts"] = (leaves["observation.parts.0"], leaves["observation.parts.1"])
    with torch.no_grad():
        draws, _ = policy(tensors(rollout.observations, "cpu"), policy.blank_memory(2), torch.from_numpy(rollout.live))
    expected = {name: each.flatten(0, 2).numpy() for name, each in policy.actions.decode(draws).items()}

    agent.evaluate(2)
    agent.save(tmp_path)
    loaded = control.load(tmp_path)
    session = session_of(*loaded.export(tmp_path / "policy.onnx"))
    found = [dict(zip(policy.team.acted, session.run(list(policy.team.acted), leaves), strict=True))]
    for each in (agent, loaded):
        actions = each.act(observations)
        found.append({"action.amounts": actions["amounts"], "action.buttons": actions["buttons"]})
        found[-1] |= {f"action.dials.{index}": dial for index, dial in enumerate(actions["dials"])}
        torch.testing.assert_close(each.policies[0].inputs.state_dict(), moments, rtol=0, atol=0)
    for actions in found:
        for name, leaf in expected.items():
            assert actions[name].dtype == leaf.dtype
            np.testing.assert_allclose(actions[name], leaf, atol=1e-4)
    assert b"/src/burnish" not in (tmp_path / "policy.onnx").read_bytes()


def test_masks_and_memory_apply_in_export(tmp_path):
    agent = agent_for("DQN", Menu, memory="lstm", dueling=True, normalize_observations=True).train(20)
    session, env = session_of(*agent.export(tmp_path / "policy.onnx")), Menu()
    for seed in range(5):
        (observation, info), memory = env.reset(seed=seed), np.zeros((1, 32), np.float32)
        for step in range(3):
            inputs = {"observation": observation[None], "action_mask": info["action_mask"][None] > 0, "memory": memory}
            (action,), memory = session.run(["action", "next_memory"], inputs)
            assert action == agent.act(observation, info, start=step == 0)
            np.testing.assert_allclose(memory, agent._player._actors[0].memory[0], atol=1e-5)
            observation, *_, info = env.step(action)


def test_an_agent_with_memory_must_be_told_where_episodes_start():
    with pytest.raises(ValueError, match="`start`"):
        agent_for("PPO", Cue, memory="gru").act(np.zeros(2))


def test_a_vector_environment_that_hides_final_observations_is_refused():
    envs = gymnasium.vector.SyncVectorEnv([Counter], autoreset_mode="SameStep")
    with pytest.raises(ValueError, match="reset in the next step"):
        control.make(envs)

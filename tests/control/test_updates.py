"""Each algorithm's update, against Stable-Baselines3 or the formula under autograd."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from burnish.control.algorithms.learner import Progress
from burnish.control.algorithms.replay import Priorities, Replay
from burnish.control.collector import Rollout
from burnish.control.policy import tensors
from tests.control.toys import Differ, Mortal, agent_for, collect


def linears(*modules):
    return [each for module in modules for each in module.modules() if isinstance(each, nn.Linear)]


def packed(layers):
    return torch.cat([torch.cat([layer.weight.T, layer.bias[None]]).ravel() for layer in layers]).detach()


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_ppo_takes_the_steps_of_stable_baselines3(env):
    sb3 = pytest.importorskip("stable_baselines3")
    options = {"n_steps": 24, "batch_size": 24, "n_epochs": 6, "learning_rate": 0.01, "ent_coef": 0.02}
    options |= {"gamma": 0.9, "gae_lambda": 0.8, "clip_range": 0.1, "target_kl": None}
    peer = sb3.PPO("MlpPolicy", env, seed=0, device="cpu", policy_kwargs={"net_arch": [16, 16]}, **options)
    agent = agent_for("PPO", env, 1, hidden_sizes=[16, 16], normalize_observations=False, value_norm="none", **options)
    theirs, ours = peer.policy, agent.policies[0]
    pairs = [
        (ours.actor.head.packed, linears(theirs.mlp_extractor.policy_net, theirs.action_net)),
        (ours.critic.head.packed, linears(theirs.mlp_extractor.value_net, theirs.value_net)),
    ]
    for own, layers in pairs:
        own.data.copy_(packed(layers))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peer, "train", lambda: None)
        peer.learn(24)

    # Where an episode of CartPole ends, a final observation goes in between.
    buffer = peer.rollout_buffer
    (starts,) = np.append(buffer.episode_starts[1:, 0], peer._last_episode_starts).nonzero()
    spaced = partial(np.insert, obj=starts + 1, values=0, axis=0)
    discounts = np.full((24, 1, 1), 0.9, np.float32)
    discounts[starts] = 0
    actions = spaced(buffer.actions)[:, :, None]
    rollout = Rollout(
        {"observation": spaced(np.concatenate([buffer.observations, peer._last_obs[None]]))[:, :, None]},
        spaced(np.ones((25, 1, 1), bool)),
        {"action": actions.astype(np.int64 if env == "CartPole-v1" else np.float32)},
        spaced(buffer.rewards)[..., None],
        spaced(discounts),
    )
    assert len(starts) == (env == "CartPole-v1")
    agent.learners[0].update(rollout, np.random.default_rng(0))
    peer.train()
    assert agent.learners[0].metrics()["clip_fraction"] > 0
    for own, layers in pairs:
        torch.testing.assert_close(own.detach(), packed(layers), atol=2e-4, rtol=0)


def test_dqn_takes_the_steps_of_stable_baselines3(monkeypatch):
    sb3 = pytest.importorskip("stable_baselines3")
    options = {"batch_size": 8, "learning_rate": 0.01, "gamma": 0.9, "max_grad_norm": 0.3}
    peer = sb3.DQN("MlpPolicy", "CartPole-v1", seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **options)
    own = {"adam_epsilon": 1e-8, "n_step": 1, "learning_starts": 0, "gradient_steps": 5}
    agent = agent_for("DQN", "CartPole-v1", 1, dueling=False, huber_delta=1.0, **options, **own)
    learner, (rollout,) = agent.learners[0], collect(agent, 60)
    for policy in (learner.policy, learner.target):
        policy.actor.head.packed.data.copy_(packed(linears(peer.q_net)))
    peer.learn(0)
    (times,), seen = rollout.live[:-1, 0, 0].nonzero(), rollout.observations["observation"][:, 0]
    for time in times:
        step = (rollout.draws["action"][time, 0], rollout.rewards[time, 0], rollout.discounts[time, 0] == 0)
        peer.replay_buffer.add(seen[time], seen[time + 1], *step, [{}])
    picks = np.resize(np.arange(len(times))[::-1], (5, 8))
    assert (rollout.discounts[times[picks]] == 0).any()
    batches = iter(picks)
    monkeypatch.setattr(peer.replay_buffer, "sample", lambda *_, **__: peer.replay_buffer._get_samples(next(batches)))
    monkeypatch.setattr(Replay, "uniform", lambda *_: times[picks].ravel())
    peer.train(5, 8)
    learner.update(rollout, None)
    torch.testing.assert_close(
        learner.policy.actor.head.packed.detach(), packed(linears(peer.q_net)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {"dual_clip": 1.3, "clip_range_vf": 0.05}),
        ("PPO", {"shared_critic": True, "memory": "lstm", "sequence_length": 4}),
        ("MAPPO", {"joint_ratio": True}),
        ("MAPPO", {"joint_ratio": True, "share_policy": False}),
        ("MAT", {"num_blocks": 2, "num_heads": 2}),
    ],
)
def test_the_gradient_is_that_of_the_papers_loss(algorithm, options):
    agent = agent_for(algorithm, Mortal, ent_coef=0.1, vf_coef=0.7, **options)
    learner, policy = agent.learners[0], agent.policies[0]
    with torch.no_grad():
        (batch,) = next(learner.epochs(learner.batch_of(collect(agent, 16)[0]), np.random.default_rng(0)))
        torch.manual_seed(0)
        for each in policy.parameters():
            each += 0.2 * torch.randn_like(each)
        found = learner.gradients(batch)

    live, advantages, returns = batch["live"], batch["advantages"], batch["returns"]
    outputs, values, _ = policy.judge(batch, batch, batch["memory"][0] if "memory" in batch else learner._memory, live)
    choice = torch.distributions.Categorical(logits=outputs)
    ratio = (choice.log_prob(batch["action"][..., 0]) - batch["logps"]).exp()
    if options.get("joint_ratio"):
        assert (advantages[..., 0] == advantages[..., 1])[live.all(2)].all()
        ratio = ratio.where(live, 1).prod(2, keepdim=True)
    assert ((ratio - 1).abs() > 0.2).any()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    errors = (values - returns) ** 2
    if "dual_clip" in options:
        assert ((ratio > 1.3) & (advantages < 0)).any()
        gain = gain.where(advantages > 0, torch.maximum(gain, 1.3 * advantages))
        errors = torch.maximum(errors, (batch["values"] + (values - batch["values"]).clamp(-0.05, 0.05) - returns) ** 2)
    (0.7 * errors - gain - 0.1 * choice.entropy())[live].mean().backward()
    for each in policy.parameters():
        torch.testing.assert_close(found[each], each.grad, atol=1e-4, rtol=1e-3)


def test_target_kl_ends_an_update():
    agents = [agent_for("PPO", "CartPole-v1", target_kl=limit).train(1) for limit in (None, 1e-6)]
    assert [agent.learners[0].optimizer.steps.item() for agent in agents] == [8, 1]


def test_only_a_central_critic_sees_the_other_agents():
    for algorithm, central in (("PPO", False), ("MAPPO", True)):
        agent = agent_for(algorithm, Mortal)
        policy, (rollout,) = agent.policies[0], collect(agent, 1)
        seen = tensors(rollout.observations, "cpu")
        assert ("state" in seen) == central
    assert seen["state"][1, 0, 0].tolist() == [1, 1]
    before, after = (
        policy.judge(seen | {"state": seen["state"] + shift}, {}, policy.blank_memory(2), torch.ones(2, 2, 2) > 0)
        for shift in (0, 1)
    )
    assert torch.equal(before.outputs, after.outputs)
    assert (before.values != after.values).all()


@pytest.mark.parametrize("continuous", [False, True])
@torch.no_grad()
def test_mat_learns_under_the_outputs_by_which_it_chose_in_turn(continuous):
    agent = agent_for("MAT", partial(Differ, continuous), num_blocks=2)
    policy, live = agent.policies[0], torch.ones(1, 50, 2, dtype=torch.bool)
    torch.manual_seed(0)
    for each in policy.parameters():
        each += 0.3 * torch.randn_like(each)
    seen, noise = (
        {"observation": torch.randn(1, 50, 2, 1)},
        torch.from_numpy(policy.noise(np.random.default_rng(0), 1, 50)),
    )
    draws, memory = policy(seen, policy.blank_memory(50), live, noise)
    outputs = policy.judge(seen, draws, memory, live).outputs
    torch.testing.assert_close(policy.actions.draw(outputs, noise, None), draws)
    changed = policy.judge(seen, {"action": 1 - draws["action"]}, memory, live).outputs
    assert torch.equal(changed[:, :, 0], outputs[:, :, 0])
    assert not torch.allclose(changed[:, :, 1], outputs[:, :, 1])


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_double_duelling_prioritised_dqn_follows_the_formula(memory, monkeypatch):
    options = {"double": True, "dueling": True, "prioritized": True, "n_step": 2, "gradient_steps": 1, "batch_size": 16}
    agent = agent_for(
        "DQN", "CartPole-v1", 1, learning_starts=0, memory=memory, sequence_length=1, huber_delta=2, **options
    )
    learner, random, (rollout,) = agent.learners[0], np.random.default_rng(0), collect(agent, 8)
    learner.prepare(Progress(0, 100))
    learner.update(rollout, random)  # which makes the networks, and the priorities, differ
    online, priorities = copy.deepcopy(learner.policy), learner._priorities.values.copy()
    times, found = np.arange(16) % 6, {}
    monkeypatch.setattr(Priorities, "draw", lambda *_: times)
    monkeypatch.setattr(learner.optimizer, "step", lambda gradients, rate: found.update(gradients))
    with torch.no_grad():
        learner._learn(learner._replay, 1, random)

    def values(policy, times):
        seen = {"observation": torch.from_numpy(rollout.observations["observation"][times, 0])[None]}
        outputs = policy.actor(seen, policy.blank_memory(16), torch.ones(1, 16, 1) > 0)[0][0, :, 0]
        return outputs[:, 2:] + outputs[:, :2] - outputs[:, :2].mean(1, keepdim=True)

    best = values(online, times + 2).argmax(1)
    targets = 1 + 0.99 + 0.99**2 * values(learner.target, times + 2)[range(16), best]
    taken = values(online, times)[range(16), rollout.draws["action"][times, 0, 0, 0]]
    weights = torch.from_numpy(priorities[times] ** -0.4)
    (weights / weights.max() * nn.functional.huber_loss(taken, targets, "none", delta=2)).mean().backward()
    for own, reference in zip(learner.policy.parameters(), online.parameters(), strict=True):
        torch.testing.assert_close(found[own], reference.grad, atol=1e-5, rtol=1e-4)
    np.testing.assert_allclose(learner._priorities.values[times], (taken - targets).abs().detach() ** 0.6, rtol=1e-4)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 5), st.integers(1, 6), st.integers(3, 20))
def test_replay_sums_rewards_to_the_end_of_an_episode_or_of_the_ring(seed, n_step, rollouts, capacity):
    random, steps = np.random.default_rng(seed), 3 * rollouts
    live, (rewards, discounts) = random.random((steps + 1, 2, 2)) < 0.8, random.random((2, steps, 2, 2), np.float32)
    clock = np.broadcast_to(np.arange(steps + 1)[:, None, None], live.shape)
    for start in range(0, steps, 3):
        own, more = slice(start, start + 3), slice(start, start + 4)
        rollout = Rollout(
            {"time": clock[more]}, live[more], {"action": clock[own, ..., None]}, rewards[own], discounts[own]
        )
        replay = Replay(rollout, 2 * capacity) if start == 0 else replay  # noqa: F821
        replay.add(rollout)
    places = np.unique(replay.uniform(1000, random))
    drawn = replay.transitions(places, n_step)
    now, later = (replay.windows(slots, 1)[0]["time"][0] for slots in (drawn.slots, drawn.next_slots))
    assert drawn.live.sum() == live[max(0, steps - capacity - 1) : steps].sum()
    for row, member in np.argwhere(drawn.live):
        time, agent = now[row, member], (places[row] % 2, member)
        total, discount, end = 0, 1, time
        while end < min(time + n_step, steps) and live[(end, *agent)]:
            total, discount, end = (
                total + discount * rewards[(end, *agent)],
                discount * discounts[(end, *agent)],
                end + 1,
            )
        found = (
            drawn.returns[row, member],
            drawn.discounts[row, member],
            later[row, member],
            drawn.choices[row, member],
        )
        assert found == pytest.approx((total, discount, end, time), rel=1e-5)


def test_places_are_drawn_in_proportion_to_their_priorities():
    priorities, wanted = Priorities(11), np.array([0, 1, 0, 0, 0, 0, 0, 0, 5, 0, 4])
    priorities.set(np.arange(11), np.ones(11))
    priorities.set(np.arange(11), wanted)
    counts = np.bincount(priorities.draw(20_000, np.random.default_rng(0)))
    assert (counts > 0).tolist() == (wanted > 0).tolist()
    assert counts / 2000 == pytest.approx(wanted, abs=0.1)


def test_dqn_explores_with_the_chance_epsilon():
    agent = agent_for("DQN", "Acrobot-v1", learning_starts=10, exploration_fraction=0.5, exploration_final_eps=0.2)
    policy, chances = agent.policies[0], []
    for steps in (9, 25, 50, 90):
        agent.learners[0].prepare(Progress(steps, 100))
        chances.append(policy.epsilon)
    assert chances == pytest.approx([1, 0.6, 0.2, 0.2])
    noise = torch.from_numpy(policy.noise(np.random.default_rng(0), 20_000, 1))
    draws = policy.actions.draw(torch.tensor([1e6, 0, 0]), noise, torch.tensor([True, True, False]))["action"]
    assert (draws.ravel().bincount() / 20_000).tolist() == pytest.approx([0.9, 0.1], abs=0.01)

"""The hand-written parts, against torch's own."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn

from burnish import control
from burnish.control import hardware
from burnish.control.actors import Actor, PlainActor
from burnish.control.algorithms.actor_critic import SeparateCritic, SharedCritic
from burnish.control.algorithms.adam import Adam
from burnish.control.algorithms.dqn import Greedy
from burnish.control.algorithms.value_scale import ValueScale
from burnish.control.networks.actions import Actions
from burnish.control.networks.dense import Dense
from burnish.control.networks.encoders import Encoder
from burnish.control.networks.inputs import Standardised
from burnish.control.options import DQNOptions, PPOOptions
from burnish.control.spaces import Team
from tests.control.toys import Everything, Spot, agent_for, box

SEEDS = st.integers(0, 1000)


@settings(max_examples=20)
@given(SEEDS, st.lists(st.sampled_from([1, 3, 200]), min_size=2, max_size=4), st.sampled_from(["tanh", "relu"]))
def test_dense_layers_and_their_gradients_are_torchs(seed, sizes, activation):
    torch.manual_seed(seed)
    dense, inputs = Dense(sizes, activation), torch.randn(2, 32, sizes[0], requires_grad=True)
    nn.init.normal_(dense.packed, std=0.1)
    slopes, expected = torch.randn(2, 32, sizes[-1]), dense.by_torch(inputs)
    wanted = torch.autograd.grad((expected * slopes).sum(), [inputs, dense.packed])
    found = torch.autograd.grad((dense(inputs) * slopes).sum(), [inputs, dense.packed])
    outputs, pullback = dense.traced(inputs.detach())
    torch.testing.assert_close(
        [outputs, *found, pullback(slopes)[dense.packed]], [expected, *wanted, wanted[1]], atol=1e-4, rtol=1e-4
    )


def reference_odds(actions, outputs, draws, mask):
    """For `Everything`'s actions, whose logits come first."""
    *logits, means = outputs.split([2, 2, 2, 3, 2, 2], -1)
    masks = mask.split([2, 2, 2, 3, 2], -1)
    parts = [
        distributions.Categorical(logits=each.masked_fill(~legal, -1e9))
        for each, legal in zip(logits, masks, strict=True)
    ]
    choices = torch.cat([draws[f"action.{name}"] for name in ("buttons", "dials.0", "dials.1")], -1).unbind(-1)
    normal = distributions.Normal(means, actions.parts[-1].log_std.exp())
    log_prob = sum(part.log_prob(choice) for part, choice in zip(parts, choices, strict=True))
    entropy = sum(part.entropy() for part in parts)
    return log_prob + normal.log_prob(draws["action.amounts"]).sum(-1), entropy + normal.entropy().sum(-1)


@settings(max_examples=15)
@given(SEEDS, st.booleans())
def test_odds_and_their_slopes_are_those_of_torch_distributions(seed, shared):
    torch.manual_seed(seed)
    actions = Actions(Team(box(1), Everything.action_space, ("a", "b")), shared)
    log_std = nn.init.normal_(actions.parts[-1].log_std)
    outputs, mask = torch.randn(2, 3, 2, 13, requires_grad=True), torch.rand(2, 3, 2, 11) < 0.6
    mask[..., [0, 3, 4, 7, 10]] = True
    of_log_prob, of_entropy = torch.randn(2, 2, 3, 2)
    with torch.no_grad():
        draws = actions.draw(outputs, torch.from_numpy(actions.noise(np.random.default_rng(seed), (2, 3, 2))), mask)
        odds = actions.odds(outputs, draws, mask)
        of_outputs, gradients = odds.slopes(of_log_prob, of_entropy)
    log_prob, entropy = reference_odds(actions, outputs, draws, mask)
    expected = torch.autograd.grad((log_prob * of_log_prob + entropy * of_entropy).sum(), [outputs, log_std])
    torch.testing.assert_close(
        [odds.log_prob, odds.entropy(), of_outputs, gradients[log_std]],
        [log_prob, entropy, *expected],
        atol=1e-4,
        rtol=1e-4,
    )


def test_draws_follow_the_distribution():
    actions = Actions(Team(box(1), spaces.Tuple([box(1), spaces.Discrete(3)])))
    nn.init.constant_(actions.parts[-1].log_std, np.log(2))
    outputs = torch.tensor([*np.log([0.2, 0.5, 0.3]), 7]).float()
    noise = torch.from_numpy(actions.noise(np.random.default_rng(0), (20_000, 1)))
    draws = actions.draw(outputs, noise, torch.tensor([True, False, True]))
    assert (draws["action.1"].ravel().bincount() / 20_000).tolist() == pytest.approx([0.4, 0, 0.6], abs=0.01)
    assert torch.std_mean(draws["action.0"]) == pytest.approx((2, 7), abs=0.05)


def test_a_box_is_spanned_and_clipped():
    actions = Actions(Team(box(1), Everything.action_space["amounts"]))
    decoded = actions.decode({"action": torch.tensor([[0.0, -9], [0.5, 1], [3, 3]])})
    assert decoded["action"].tolist() == [[5, -9], [7.5, 1], [10, 2]]


@pytest.mark.parametrize("max_norm", [0, 0.5])
def test_adam_is_torchs(max_norm):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.randn(5))]
    theirs = [nn.Parameter(each.detach().clone()) for each in ours]
    adam, reference = Adam(ours, 1e-5, max_norm), torch.optim.Adam(theirs, 0.1, eps=1e-5)
    for scale in (1, 0.01, 3):
        for each in theirs:
            each.grad = scale * torch.randn_like(each)
        norm = adam.step({own: other.grad.clone() for own, other in zip(ours, theirs, strict=True)}, 0.1)
        assert norm == pytest.approx(nn.utils.clip_grad_norm_(theirs, max_norm or np.inf))
        reference.step()
    with pytest.raises(FloatingPointError):
        adam.step({each: torch.full_like(each, torch.nan) for each in ours}, 0.1)
    torch.testing.assert_close(ours, theirs)


@settings(max_examples=20)
@given(SEEDS, st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_running_moments_are_those_of_all_rows(seed, counts):
    rows = 1e4 + torch.randn(sum(counts), 2, generator=torch.Generator().manual_seed(seed))
    layer = Standardised((2,))
    for part in rows.split(counts):
        layer.observe(part)
    torch.testing.assert_close(layer.centre, rows.double().mean(0).float())
    torch.testing.assert_close(layer.scale, (rows.double().var(0, correction=0) + 1e-8).rsqrt().float())


def test_popart_keeps_values_still_while_the_scale_moves():
    scale, dense, inputs = ValueScale(), Dense([3, 4, 1]).requires_grad_(False), torch.randn(5, 3)
    scale.observe(torch.tensor([1.0, 3]))
    assert scale.affine == (2, 1)
    before = scale.restored(dense(inputs))
    scale.observe(torch.tensor([100.0, 300]), [dense.last_layer[:, 0]])
    returns, weights = np.array([1, 3, 100, 300]), [0.95, 0.95, 1, 1]
    mean = np.average(returns, weights=weights)
    assert scale.affine == pytest.approx((mean, np.average((returns - mean) ** 2, weights=weights) ** 0.5))
    torch.testing.assert_close(scale.restored(dense(inputs)), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("leaf", "kind", "width"),
    [
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "Convolutional", 3136),
        (spaces.Box(0, 255, (2, 36, 40, 3), np.uint8), "Convolutional", 64),
        (spaces.Box(0, 1, (10, 10, 10), bool), "Convolutional", 1024),
        (spaces.Box(0, 255, (16, 20), np.uint8), "Convolutional", 16 * 14 * 18),
        (box(5, 3), "Attentive", 64),
        (box(3, 3, 2), "Flat", 18),
        (box(), "Flat", 1),
    ],
)
def test_the_encoder_is_chosen_from_the_space(leaf, kind, width):
    encoder = Encoder({"observation": leaf}, "auto", 1)
    assert type(encoder.branches[0]).__name__ == kind
    observations = torch.from_numpy(np.zeros((2, 3, 1, *leaf.shape), leaf.dtype))
    assert encoder({"observation": observations}).shape == (2, 3, 1, width)


def test_a_picture_is_read_alike_with_its_channels_first_or_last():
    pictures, features = torch.randint(256, (1, 2, 1, 3, 6, 7), dtype=torch.uint8), []
    for each in (pictures, pictures.movedim(3, -1)):
        torch.manual_seed(0)
        encoder = Encoder({"observation": spaces.Box(0, 255, each.shape[3:], np.uint8)}, "auto", 1)
        features.append(encoder({"observation": each}))
    expected = encoder.branches[0].layers(pictures[0, :, 0] / 255).permute(0, 2, 3, 1).reshape(1, 2, 1, -1)
    torch.testing.assert_close(features, [expected] * 2)


def test_spaces_survive_strict_json():
    odd = spaces.Dict([("z", spaces.Box(0, 1, (2, 2), bool)), ("a", spaces.Box(-0.1, np.inf, (), np.float32))])
    team = Team(Everything.observation_space, Everything.action_space, ("a",), True, odd)
    found = Team.from_json(json.loads(json.dumps(team.to_json(), allow_nan=False)))
    assert found == team
    assert list(found.state_space) == ["z", "a"]


def test_a_users_module_trains_but_for_its_frozen_parts(tmp_path):
    module = nn.Sequential(nn.Flatten(), nn.Linear(72, 8).requires_grad_(False), nn.Dropout(), nn.Linear(8, 8))
    agent = agent_for("PPO", Spot, module=module, n_steps=8).train(8)
    trained = agent.policies[0].actor.encoder.custom.module
    assert torch.equal(trained[1].weight, module[1].weight)
    assert not torch.equal(trained[3].weight, module[3].weight)
    agent.save(tmp_path)
    with pytest.raises(ValueError, match="`module`"):
        control.load(tmp_path)
    assert control.load(tmp_path, Spot, module=module).evaluate() == agent.evaluate()


def test_a_large_network_gets_the_freest_gpu_and_a_small_one_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: ([5, 9, 7][index], 10))
    large = [hardware.is_large(agent_for("PPO", env).policies[0]) for env in ("CartPole-v1", Spot)]
    assert [str(hardware.choose_device("auto", each)) for each in large] == ["cpu", "cuda:1"]
    assert [str(hardware.choose_device(name, False)) for name in ("cuda", "cuda:2")] == ["cuda:1", "cuda:2"]
    with pytest.raises(ValueError, match="this machine has"):
        hardware.choose_device("cuda:3", True)


@pytest.mark.parametrize("explores", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "space"),
    [
        (SeparateCritic, PPOOptions(), spaces.Box(np.array([[-1, 0]]), np.array([[3, np.inf]]), dtype=np.float64)),
        (SharedCritic, PPOOptions(activation="relu"), spaces.Discrete(5, start=-2)),
        (Greedy, DQNOptions(dueling=True, exploration_final_eps=0.5), spaces.Discrete(5)),
    ],
)
def test_the_plain_actor_gives_torchs_actions_and_follows_the_policy(kind, options, space, explores):
    random, masked = np.random.default_rng(0), isinstance(space, spaces.Discrete)
    leaves = {
        "dials": spaces.MultiDiscrete([2, 3], start=[4, 0]),
        "door": spaces.Discrete(3, start=-1),
        "flags": spaces.MultiBinary(2),
        "place": spaces.Box(-np.inf, np.inf, (3,), np.float64),
    }
    team = Team(spaces.Dict(leaves, seed=0), space, masked=masked)
    policy, live = kind(team, options), np.ones((64, 1), bool)
    actors = PlainActor(policy, 64), Actor(policy, 64)
    policy.actor.head.packed.data.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    policy.inputs.observe({"observation.place": random.normal(1, 0.1, (1, 64, 1, 3))}, live[None])
    seen = {name: np.array([[leaf.sample()] for _ in live]) for name, leaf in team.seen.items()}
    seen |= {"action_mask": (random.random((64, 1, 5)) < 0.5) | (np.arange(5) == 4)} if masked else {}
    noise = policy.noise(random, 1, 64)[0] if explores else None
    assert PlainActor.suits(policy)
    for quick, usual in zip(*(actor.act(seen, live, noise) for actor in actors), strict=True):
        np.testing.assert_allclose(quick["action"], usual["action"], atol=1e-5, strict=True)
        assert len(np.unique(usual["action"])) > 2


@pytest.mark.parametrize(
    ("algorithm", "options"), [("MAT", {}), ("PPO", {"module": nn.Tanh}), ("DQN", {"memory": "gru"})]
)
def test_other_policies_are_left_to_torch(algorithm, options):
    assert not PlainActor.suits(agent_for(algorithm, "CartPole-v1", **options).policies[0])

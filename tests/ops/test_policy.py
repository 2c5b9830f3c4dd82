import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.ops.advantages import generalised_advantages, group_relative, leave_one_out, whitened
from burnish.ops.policy import SamplerCorrection, clipped_loss, clipped_slope, clipped_value_loss, kl_estimate

NAN = math.nan


def group(*rewards):
    return torch.tensor([rewards], dtype=torch.float64)


@pytest.mark.parametrize("value", [1.0, 0.1, -1e9 / 3])
def test_equal_rewards_give_no_advantage_at_all(value):
    rewards = group(value, NAN, value, value)
    for advantages in (
        *(group_relative(rewards, scale) for scale in ("none", "group", "batch")),
        leave_one_out(rewards),
        group_relative(rewards, softness=0.3),
    ):
        assert advantages.nan_to_num().tolist() == [[0, 0, 0, 0]]


def test_baselines_by_hand():
    rewards = group(0, 1, NAN, 5)
    assert group_relative(rewards)[0, [0, 1, 3]].tolist() == [-2, -1, 3]
    assert group_relative(rewards, "group")[0, 3] == pytest.approx(3 / (7**0.5 + 1e-4))
    assert leave_one_out(rewards)[0, [0, 1, 3]].tolist() == [-3, -1.5, 4.5]
    baseline = 2 * math.log((1 + math.exp(0.5) + math.exp(2.5)) / 3)
    assert group_relative(rewards, softness=2)[0, 1] == pytest.approx(1 - baseline)
    assert group_relative(group(0, 1e6), softness=1e-3).isfinite().all()


@given(st.integers(0, 1000), st.integers(1, 9))
def test_gae_is_the_discounted_sum_of_residuals(seed, steps):
    rewards, values, next_values, discounts, traces = torch.rand(
        5, steps, 2, generator=torch.Generator().manual_seed(seed)
    )
    residuals = rewards + discounts * next_values - values
    expected = [
        sum(residuals[later] * (discounts * traces)[time:later].prod(0) for later in range(time, steps))
        for time in range(steps)
    ]
    torch.testing.assert_close(
        generalised_advantages(rewards, values, next_values, discounts, traces), torch.stack(expected)
    )


def test_clipping_by_hand():
    ratio, advantages = torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0])
    assert clipped_loss(ratio, advantages, 0.25, 0.5).tolist() == [-1.5, 2, -0.5, 0.75]
    assert clipped_loss(ratio, advantages, 0.25, 0.5, ceiling=1.75).tolist() == [-1.5, 1.75, -0.5, 0.75]
    losses, binds = clipped_value_loss(torch.tensor([2.0, -2.0]), torch.zeros(2), torch.tensor([3.0, 3.0]), 1.0)
    assert (losses.tolist(), binds.tolist()) == ([2, 12.5], [True, False])


@given(st.integers(0, 1000), st.sampled_from([None, 1.5]))
def test_the_clipped_slope_is_the_gradient_of_the_clipped_loss(seed, ceiling):
    log_ratio, advantages = torch.randn(2, 50, generator=torch.Generator().manual_seed(seed))
    log_ratio[0] = 0
    (expected,) = torch.autograd.grad(
        clipped_loss(log_ratio.requires_grad_().exp(), advantages, 0.2, 0.3, ceiling).sum(), log_ratio
    )
    torch.testing.assert_close(clipped_slope(log_ratio.exp(), advantages, 0.2, 0.3, ceiling), expected)


def test_both_estimators_average_to_the_divergence():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    for estimator in ("k1", "k3"):
        estimate = policy @ kl_estimate(policy.log(), reference.log(), estimator)
        assert estimate == pytest.approx(policy @ (policy / reference).log())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("token_truncate", [3, 2, 0.6]), ("token_mask", [0, 2, 0]), ("sequence_truncate", [3]), ("sequence_mask", [0])],
)
def test_sampler_weights_by_hand(mode, expected):
    correction = SamplerCorrection.of(torch.tensor([[4, 2, 0.5]]).log(), mode, 0.6, 3.0)
    assert correction.weights[0].tolist() == pytest.approx(expected)


def test_whitening_ignores_what_is_masked():
    values, mask = torch.tensor([1.0, 99.0, 3.0, 5.0]), torch.tensor([True, False, True, True])
    assert whitened(values, mask).tolist() == pytest.approx([-1, 0, 0, 1])
    assert whitened(values, mask, keep_mean=True).tolist() == pytest.approx([2, 0, 3, 4])

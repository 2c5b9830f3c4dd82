import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.ops.divergence import divergences
from burnish.ops.softmax import LogitTransform


def plain(student, teacher, beta):
    p, q = student.softmax(-1), teacher.softmax(-1)

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    if beta in (0, 1):
        return kl(p, q) if beta else kl(q, p)
    mixture = (1 - beta) * p + beta * q
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


@given(st.integers(0, 999), st.sampled_from([0, 0.2, 0.5, 1]), st.sampled_from([1, 0.4]), st.sampled_from([None, 2.0]))
def test_values_and_gradients_equal_the_formula(seed, beta, scale, cap):
    torch.manual_seed(seed)
    student, teacher, weights = 3 * torch.randn(5, 40), 3 * torch.randn(5, 40), torch.randn(5)
    exact = student.double().requires_grad_()
    transformed = exact * scale if cap is None else cap * (exact * scale / cap).tanh()
    expected = plain(transformed, teacher.double(), beta)
    (expected * weights).sum().backward()

    found = divergences(student.requires_grad_().clone(), LogitTransform(scale, cap), teacher, beta)
    (found[:, 0] * weights).sum().backward()
    entropy = torch.distributions.Categorical(logits=transformed).entropy()
    torch.testing.assert_close(found, torch.stack([expected, entropy], 1).float(), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(student.grad, exact.grad.float(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("beta", "expected"), [(0, math.log(2)), (0.5, 0.75 * math.log(4 / 3))])
def test_tokens_that_cannot_occur(beta, expected):
    student = torch.tensor([[0, 0, -math.inf]], requires_grad=True)
    found = divergences(student.clone(), LogitTransform(), torch.tensor([[0, -math.inf, -math.inf]]), beta)
    found[0, 0].backward()
    assert found[0].tolist() == pytest.approx([expected, math.log(2)])
    assert student.grad.isfinite().all()

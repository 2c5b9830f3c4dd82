import math

import pytest
import torch

from burnish.ops.preference import F_DIVERGENCES, PAIR_LOSSES, Pairs, Side, answer_logps


def softplus(x):
    return math.log1p(math.exp(x))


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


# One pair with log-ratios 2 and -1 over 4 and 2 tokens, at beta 0.5 and smoothing 0.2: the margin is 1.5.
WORKED = {
    "sigmoid": softplus(-1.5),
    "sigmoid_norm": softplus(-0.5),
    "hinge": 0.0,
    "ipo": (2 / 4 + 1 / 2 - 1) ** 2,
    "discopop": math.exp(-1.5),
    "exo_pair": sigmoid(1.5) * math.log(sigmoid(1.5) / 0.8) + sigmoid(-1.5) * math.log(sigmoid(-1.5) / 0.2),
    "robust": (0.8 * softplus(-1.5) - 0.2 * softplus(1.5)) / 0.6,
    "udpo": -3 * math.log(sigmoid(1.5) + 0.25 * sigmoid(-1.5)),
    "nca_pair": softplus(-1) + softplus(1) / 2 + softplus(-0.5) / 2,
    "bco_pair": softplus(-1) + softplus(-0.5),
    "sppo_hard": 1.0,
    "apo_zero": sigmoid(-1) + sigmoid(-0.5),
    "apo_down": sigmoid(1) + sigmoid(-1.5),
    "aot": 0.8 * softplus(-1.5) + 0.2 * softplus(1.5),
    "aot_unpaired": 0.8 * softplus(-1.5) + 0.2 * softplus(1.5),
}


@pytest.mark.parametrize("name", PAIR_LOSSES)
def test_loss_of_a_worked_pair(name):
    chosen = Side(torch.tensor([-3.0]), torch.tensor([-5.0]), torch.tensor([4]))
    rejected = Side(torch.tensor([-7.0]), torch.tensor([-6.0]), torch.tensor([2]))
    loss = PAIR_LOSSES[name].compute(Pairs(chosen, rejected, beta=0.5, label_smoothing=0.2))
    assert loss.item() == pytest.approx(WORKED[name], abs=1e-6)


@pytest.mark.parametrize("name", F_DIVERGENCES)
def test_a_divergence_scores_agreement_as_zero(name):
    assert F_DIVERGENCES[name](torch.zeros(1), 0.5).item() == pytest.approx(0, abs=1e-7)


def test_ld_alpha_discounts_only_tokens_past_the_shorter_answer():
    logps = torch.tensor([[-1.0, -2.0, -4.0], [-8.0, 0.0, 0.0]])
    assert answer_logps(logps, torch.tensor([3, 1]), ld_alpha=0.5).tolist() == [-4.0, -8.0]

"""Checks that hold for a stand-in and for vLLM itself."""

import numpy as np
import torch

from burnish.generation.protocol import Request, Sampling

PROMPT = np.arange(10, 45)  # long enough to fill blocks of the prefix cache
PLAIN = Sampling()


def complete(generator, sampling=PLAIN, max_tokens=6, **fields):
    with generator.session():
        return generator.generate([Request(PROMPT, max_tokens, sampling, **fields)])[0]


@torch.no_grad()
def nudge(model):
    """Like a large optimizer step, and the same on every rank."""
    torch.manual_seed(torch.initial_seed() + 1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))


@torch.no_grad()
def assert_current(model, completion, sampling=PLAIN, tolerance=1e-4):
    ids = torch.from_numpy(np.concatenate([PROMPT, completion.ids])).to(model.device)
    logits = model(input_ids=ids[None]).logits[0, len(PROMPT) - 1 : -1].float()
    logps = (logits / sampling.scoring_temperature).log_softmax(-1)
    expected = logps.gather(1, ids[len(PROMPT) :, None])[:, 0]
    np.testing.assert_allclose(completion.logps, expected.cpu().numpy(), atol=tolerance)

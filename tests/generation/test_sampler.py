import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation

from burnish.generation import sampler
from burnish.generation.protocol import Request, Sampling
from burnish.generation.sampler import Draft, sample
from tests import tiny


def transformers_distribution(logits, prompt, sampling):
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        generation.TemperatureLogitsWarper(float(sampling.temperature)),
        generation.TopKLogitsWarper(sampling.top_k or len(logits)),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ]
    return generation.LogitsProcessorList(steps)(torch.from_numpy(prompt)[None], logits[None].clone())[0].softmax(-1)


@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1.0, 2.0]),
        top_k=st.sampled_from([0, 1, 20, 5000]),
        top_p=st.sampled_from([0.01, 0.8, 0.97, 1.0]),
        min_p=st.sampled_from([0.0, 0.1]),
        repetition_penalty=st.sampled_from([1.0, 1.8]),
    ),
    st.integers(0, 100),
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_has(sampling, seed):
    logits = 2 * torch.randn(1000, generator=torch.Generator().manual_seed(seed))
    prompt, seen = np.append(logits.topk(3).indices, logits.argmin()), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "_draw", lambda weights, _: seen.append(weights[0]) or weights.argmax(-1, keepdim=True))
        sample([Draft(Request(prompt, 1, sampling), None)], logits[None].clone())
    torch.testing.assert_close(seen[0] / seen[0].sum(), transformers_distribution(logits, prompt, sampling))


def test_frequencies_follow_the_probabilities():
    probabilities = torch.tensor([0.0, 0.5, 0.0, 0.3, 0.2, 0.0])
    drafts = [Draft(Request(np.array([0]), 1, seed=seed), None) for seed in range(4000)]
    sample(drafts, probabilities.log().expand(len(drafts), -1))
    counts = np.bincount([draft.completion.ids[0] for draft in drafts], minlength=6)
    assert counts[[0, 2, 5]].sum() == 0
    np.testing.assert_allclose(counts / len(drafts), probabilities, atol=0.025)
    assert drafts[0].completion.entropies[0] == pytest.approx(1.029653)


def forced(tokens, sampling, max_tokens=99):
    """The completion of a model that wants to say `tokens`, and otherwise token 9."""
    draft = Draft(Request(np.array([0]), max_tokens, sampling), tiny.tokenizer())
    while not draft.completion:
        logits = torch.zeros(1, tiny.VOCABULARY)
        logits[0, 9], logits[0, tokens[draft.count]] = 50, 100
        sample([draft], logits)
    return draft.completion.ids.tolist(), draft.completion.stop


def test_each_stop_id_and_the_length_end_a_completion():
    two_stops = Sampling(stop_ids=(3, 7))
    assert forced([5, 3, 5], two_stops) == ([5, 3], "stop_id")
    assert forced([5, 5, 7], two_stops, max_tokens=3) == ([5, 5, 7], "stop_id")
    assert forced([5, 5, 7], two_stops, max_tokens=2) == ([5, 5], "length")


def test_banned_tokens_and_early_stops_are_never_drawn():
    assert forced([3, 5, 3], Sampling(stop_ids=(3,), min_tokens=2, banned_ids=(5,))) == ([9, 9, 3], "stop_id")


@pytest.mark.parametrize("stop", [" cat sat", "t s", "é", "<|start|>"])
def test_a_stop_string_may_span_tokens_or_end_inside_one(stop):
    tokenizer = tiny.tokenizer()
    ids, reason = forced(tokenizer.encode("the cat sat é<|start|> on the mat"), Sampling(stop_strings=("xyz", stop)))
    assert reason == "stop_string"
    assert stop in tokenizer.decode(ids) and stop not in tokenizer.decode(ids[:-1])


def test_rows_of_a_batch_may_sample_differently():
    drafts = [Draft(Request(np.array([0]), 1, Sampling(0, banned_ids=banned)), None) for banned in ((), (2,), ())]
    sample(drafts, torch.tensor([[0.0, 1, 2], [0, 1, 2], [2, 1, 0]]))
    assert [draft.completion.ids[0] for draft in drafts] == [2, 1, 0]


def test_broken_logits_are_an_error():
    with pytest.raises(FloatingPointError, match="not finite"):
        sample([Draft(Request(np.array([0]), 1), None)], torch.tensor([[0.0, torch.nan]]))

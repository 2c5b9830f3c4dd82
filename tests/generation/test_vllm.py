"""Both modes against vLLM's schemas and signatures, with a stand-in for its GPU engine."""

import asyncio
import os
import random
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import set_seed

from burnish.extras import MissingExtraError
from burnish.generation.protocol import Request, Sampling
from burnish.generation.vllm import sampling as translation
from burnish.rollout.service import GeneratorService
from tests import tiny
from tests.generation import vllm_mocks, vllm_source
from tests.generation.vllm_checks import PROMPT, assert_current, complete, nudge
from tests.generation.vllm_mocks import MAX_LENGTH, connect
from tests.generation.vllm_server import call, serving
from tests.online.runs import build, record_episodes
from tests.trainers.runs import logged

PLAIN, GREEDY = Sampling(), Sampling(temperature=0)
in_both_modes = pytest.mark.parametrize("mode", ["colocate", "server"])


@pytest.fixture(scope="module")
def vllm():
    with vllm_source.imported() as module:
        module.LLM = vllm_mocks.LLM
        yield module


@pytest.fixture
def start(vllm, model, model_dir):
    """Gives a generator and the engine behind it."""
    with ExitStack() as servers:

        def start(mode, sampling=PLAIN, extras=None, **options):
            if mode == "server":
                server = servers.enter_context(serving(model_dir, translation.best_logprobs_mode(sampling)))
                return call(server, model, sampling, extras, **options), server.engine
            generator = connect(model, sampling, extras, vllm_enable_sleep_mode=mode == "sleep", **options)
            return generator, generator._llm.engine

        yield start


@pytest.mark.parametrize("mode", ["colocate", "sleep", "server"])
def test_each_session_has_the_current_weights(mode, start, model):
    generator, engine = start(mode)
    for _ in range(3):
        assert bool(engine.asleep) == (mode == "sleep")
        nudge(model)
        assert_current(model, complete(generator))
    generator.close()
    assert_current(model, complete(generator))
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize("mode", ["colocate", "sleep", "server"])
def test_a_failed_load_raises_and_the_next_repairs_it(mode, start, model):
    generator, engine = start(mode)
    complete(generator)
    nudge(model)
    engine.fails_to_load = True
    with pytest.raises(RuntimeError, match="cannot load"):
        complete(generator)
    with pytest.raises(RuntimeError, match="inside a session"):
        generator.add(Request(PROMPT, 1))
    engine.fails_to_load = False
    assert_current(model, complete(generator))


@in_both_modes
@pytest.mark.parametrize(
    "sampling",
    [GREEDY, Sampling(temperature=0.7), Sampling(top_p=0.8, min_tokens=3, stop_ids=(3,), banned_ids=(5, 6))],
)
def test_logps_are_those_of_training(mode, sampling, start, model, caplog):
    assert_current(model, complete(start(mode, sampling)[0], sampling), sampling)
    assert "corrected" not in caplog.text


@in_both_modes
@pytest.mark.parametrize(
    ("sampling", "extras", "regex"),
    [
        (Sampling(temperature=0.7, top_p=0.8), {}, None),
        (Sampling(temperature=0.7, min_tokens=2), {}, None),
        (Sampling(temperature=0.7), {"presence_penalty": 0.5}, None),
        (PLAIN, {}, "yes|no"),
    ],
)
def test_logps_that_would_be_biased_are_left_out(mode, sampling, extras, regex, start, caplog):
    generator, _ = start(mode, sampling, extras, vllm_structured_outputs_regex=regex)
    assert complete(generator, sampling).logps is None
    assert caplog.text.count("will not be corrected") == 1


@in_both_modes
def test_stops(mode, start, tokenizer):
    generator, _ = start(mode)
    seen = []
    free = complete(generator, seed=2**63 - 1, on_token=seen.append)
    assert (free.ids.tolist(), free.stop, len(set(seen))) == (seen, "length", 6)

    def cut(**rules):
        completion = complete(generator, Sampling(**rules), seed=2**63 - 1)
        return completion.ids.tolist(), completion.stop

    assert cut(stop_ids=(seen[4], seen[2])) == cut(stop_ids=(seen[2], seen[4])) == (seen[:3], "stop_id")
    assert cut(stop_strings=(tokenizer.decode(seen[:4]),)) == (seen[:4], "stop_string")
    assert seen[0] not in cut(stop_ids=(seen[0],), min_tokens=100)[0]
    assert seen[0] not in cut(banned_ids=(seen[0],))[0]


@in_both_modes
def test_any_of_sixteen_stop_strings_ends_a_completion(mode, start, tokenizer):
    generator, _ = start(mode)
    unstopped = complete(generator, seed=2**63 - 1)
    ids, absent = unstopped.ids.tolist(), [f"absent {index}" for index in range(14)]
    early, late = tokenizer.decode(ids[:2]), tokenizer.decode(ids[:5])
    for strings in ([early, *absent, late], [late, *absent, early], [*absent, late, early]):
        streamed, sampling = [], Sampling(stop_strings=tuple(strings), stop_ids=(ids[-1],))
        completion = complete(generator, sampling, seed=2**63 - 1, on_token=streamed.append)
        assert (completion.ids.tolist(), streamed, completion.stop) == (ids[:2], ids[:2], "stop_string")
        np.testing.assert_array_equal(completion.logps, unstopped.logps[:2])
    completion = complete(generator, Sampling(stop_strings=(*absent, late), stop_ids=(ids[4],)), seed=2**63 - 1)
    assert (completion.ids.tolist(), completion.stop) == (ids[:5], "stop_id")


@in_both_modes
def test_a_service_thread_uses_the_engines_stream_and_survives_an_invalid_request(mode, start, model):
    generator, _ = start(mode)
    default_stream = torch.cpu.current_stream()
    assert mode == "server" or generator._llm.stream is not default_stream

    async def send_requests():
        service = GeneratorService(generator)
        with pytest.raises(ValueError, match=r"temperature must be in \[0, 2\]"):
            await service.generate(Request(PROMPT, 2, Sampling(temperature=3)))
        response = await service.generate(Request(PROMPT, 2))
        await service.close()
        return response.completion

    assert_current(model, asyncio.run(send_requests()))
    assert torch.cpu.current_stream() is default_stream


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_building_an_engine_preserves_the_state_of_training(precision, start):
    def sample_from_each_rng():
        return random.random(), np.random.random(), torch.rand(()).item()

    torch.backends.fp32_precision = precision  # as the option `tf32` does
    set_seed(5)
    expected = sample_from_each_rng()
    set_seed(5)
    torch.set_num_threads(2)
    try:
        start("colocate")
        assert (torch.backends.cuda.matmul.fp32_precision, torch.get_num_threads()) == (precision, 2)
        assert sample_from_each_rng() == expected
    finally:
        torch.set_num_threads(1)


def test_a_thinking_budget_configures_the_reasoning_delimiters(vllm, model, tokenizer):
    with pytest.raises(ValueError, match="needs a reasoning model"):
        connect(model, PLAIN, {"thinking_token_budget": 0})
    tokenizer.add_tokens(["[THINK]", "[/THINK]"])
    for candidate, end in ((tokenizer, "[/THINK]"), (tiny.tokenizer(tiny.FORGETFUL_TEMPLATE), "</think>")):
        generator = connect(model, PLAIN, {"thinking_token_budget": 0}, candidate)
        assert_current(model, complete(generator))
        expected = {"reasoning_start_str": end.replace("/", ""), "reasoning_end_str": end}
        assert generator._llm.arguments["reasoning_config"] == expected
        assert generator._llm.engine.tokenizer.get_vocab() == candidate.get_vocab()


@in_both_modes
def test_the_tokenizers_eos_does_not_stop_unless_it_is_a_stop_id(mode, start, tokenizer):
    generator, _ = start(mode, extras={"logit_bias": {tokenizer.eos_token_id: 100}})
    assert complete(generator).ids.tolist() == [tokenizer.eos_token_id] * 6


@in_both_modes
def test_the_length_limit(mode, start):
    generator, _ = start(mode)
    with generator.session():
        (completion,) = generator.generate([Request(np.full(MAX_LENGTH - 2, 7), 100)])
        with pytest.raises(ValueError, match="vllm_max_model_length"):
            generator.add(Request(np.full(MAX_LENGTH, 7), 1))
    assert (generator.max_length, len(completion.ids), completion.stop) == (MAX_LENGTH, 2, "length")


def test_requests_left_in_a_session_end_with_it(start):
    generator, _ = start("colocate")
    with generator.session():
        for seed in range(3):
            generator.add(Request(PROMPT, 2, seed=seed))
        assert len(generator.step()) == 1
    with generator.session():
        assert generator.step() == [] and not generator._llm.running


def test_colocation_refuses_what_it_cannot_build(vllm, model):
    with pytest.raises(ValueError, match="vllm_tensor_parallel_size"):
        connect(model, PLAIN, vllm_tensor_parallel_size=2)
    with pytest.raises(ValueError, match="presence_penalty must be"):
        connect(model, PLAIN, {"presence_penalty": 5})
    with pytest.raises(ValueError, match="directory or the Hub"):
        connect(tiny.model(), PLAIN)
    model.resize_token_embeddings(448, mean_resizing=False)
    with pytest.raises(ValueError, match="`vocab_size` is 448"):
        connect(model, PLAIN)


def test_mistakes_are_named_without_vllm(model):
    with pytest.raises(ValueError, match="has num_beams, seed"):
        connect(model, PLAIN, {"seed": 1, "num_beams": 2})
    with pytest.raises(ValueError, match="vllm_mode"):
        connect(model, PLAIN, vllm_mode="remote")
    with mock.patch.dict(sys.modules, vllm=None), pytest.raises(MissingExtraError, match=r"burnish\[vllm\]"):
        connect(model, PLAIN)


def test_an_aborted_request_is_an_error():
    with pytest.raises(RuntimeError, match="'abort'"):
        translation.Translator({}, translation.RAW, 8, None, 4).build_completion(
            Request(PROMPT, 4), [5], None, "abort", None
        )


@in_both_modes
@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_a_trainer_keeps_vllm_current(mode, method, vllm, model_dir, tmp_path):
    with serving(model_dir) as server, mock.patch("burnish.generation.vllm.connect.torch"):
        options = {"use_vllm": True, "vllm_mode": mode, "vllm_server_port": server.server_port, "temperature": 1.0}
        options |= {"vllm_enable_sleep_mode": mode == "colocate", "rows": tiny.rows("prompts")}
        trainer = build(method, model_dir, tmp_path, **options)
        batches = record_episodes(trainer)
        trainer.train()
    assert trainer.generator.max_length == MAX_LENGTH and len(batches) == 3
    assert min(logged(trainer, "grad_norm")) > 0.1
    if method == "GRPO":  # stale weights would show as a gap
        assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4

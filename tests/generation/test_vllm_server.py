"""Server mode against a mock that keeps to vLLM's routes and schemas."""

import os
import socket
import threading

import pytest

from burnish.generation.protocol import Request, Sampling
from burnish.generation.vllm import sampling as translation
from tests.generation import vllm_source
from tests.generation.vllm_checks import PROMPT, assert_current, complete, nudge
from tests.generation.vllm_mocks import connect
from tests.generation.vllm_server import call, serving

PLAIN = Sampling()


@pytest.fixture(scope="module")
def vllm():
    with vllm_source.imported() as module:
        yield module


@pytest.fixture
def server(vllm, model_dir):
    with serving(model_dir) as running:
        yield running


def test_a_server_in_the_wrong_logprobs_mode_is_named(server, model, caplog):
    cool = Sampling(temperature=0.7)
    assert complete(call(server, model, cool), cool).logps is None
    assert "--logprobs-mode processed_logprobs" in caplog.text


def test_extra_options_mean_the_same_in_both_modes(server, model):
    extras = {
        "stop": "yes",
        "stop_token_ids": [9],
        "min_tokens": 2,
        "ignore_eos": True,
        "frequency_penalty": 0.25,
        "presence_penalty": 0.5,
        "logit_bias": {"7": 1.0},
        "allowed_token_ids": [7, 8],
        "bad_words": ["no"],
        "thinking_token_budget": 4,
        "structured_outputs": {"regex": "a+"},
        "include_stop_str_in_output": True,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
    }
    assert set(extras) == set(translation.EXTRA_NAMES)
    sampling = Sampling(0.9, 5, 0.8, 0.1, 1.2, stop_ids=(3,), stop_strings=("two",), banned_ids=(8,))
    with pytest.raises(ValueError, match="--reasoning-parser"):
        call(server, model, sampling, extras)
    server.config["reasoning_config"] = {"reasoning_parser": "qwen3"}
    generator = call(server, model, sampling, extras)
    complete(generator, sampling, seed=11)
    fields = generator.translator.fields(Request(PROMPT, 6, sampling, seed=11))
    expected = extras | {"stop": ["two", "yes"], "logit_bias": {7: 1.0, 8: -100.0}, "seed": 11, "max_tokens": 6}
    expected |= {"temperature": 0.9, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2}
    del expected["structured_outputs"]
    for params in (server.params, translation.build_sampling_params(fields)):
        assert {name: getattr(params, name) for name in expected} == expected
        assert params.structured_outputs.regex == "a+"


def test_the_servers_sampling_defaults_do_not_apply(server, model):
    complete(call(server, model, PLAIN))
    assert (server.params.top_p, server.params.presence_penalty) == (1, 0)


def test_requests_are_in_flight_together(server, model):
    generator = call(server, model, PLAIN)
    server.before["/v1/completions"] = threading.Barrier(120, timeout=10).wait
    with generator.session():
        completions = generator.generate([Request(PROMPT, 1, seed=seed % 60) for seed in range(120)])
    tokens = [int(each.ids[0]) for each in completions]
    assert tokens[:60] == tokens[60:] and len(set(tokens)) > 10


@pytest.mark.parametrize("state", ["asleep", "paused", "updating"])
def test_a_server_that_an_earlier_run_left_behind(state, server, model):
    complete(call(server, model, PLAIN))
    server.paused = True
    {"asleep": server.engine.sleep, "updating": server.engine.start_update, "paused": lambda: None}[state]()
    nudge(model)
    assert_current(model, complete(call(server, model, PLAIN)))


def test_weights_replaced_by_a_restart_or_another_run_are_noticed(server, model):
    generator = call(server, model, PLAIN)
    with pytest.raises(RuntimeError, match="no longer has"), generator.session():
        server.engine.version = "default"
        generator.generate([Request(PROMPT, 1)])
    with pytest.raises(RuntimeError, match="no longer has"):
        complete(generator)


def test_the_api_key(server, model):
    server.key = "test-key"
    with pytest.raises(RuntimeError, match="VLLM_API_KEY"):
        call(server, model, PLAIN)
    os.environ["VLLM_API_KEY"] = server.key
    url = f"http://127.0.0.1:{server.server_port}/"
    assert_current(model, complete(connect(model, PLAIN, vllm_mode="server", vllm_server_base_url=url)))


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda server: vars(server).update(dev_mode=False), "VLLM_SERVER_DEV_MODE=1"),
        (lambda server: vars(server).update(release="0.30.1"), "same release"),
        (lambda server: server.config.update(weight_transfer_config=None), "--weight-transfer-config"),
        (lambda server: server.config["model_config"].update(quantization="fp8"), "dense model"),
        (
            lambda server: server.config["model_config"].update(multimodal_config={"language_model_only": False}),
            "--language-model-only",
        ),
    ],
)
def test_a_server_with_the_wrong_flags_is_refused(spoil, advice, server, model):
    spoil(server)
    with pytest.raises((RuntimeError, ValueError), match=advice):
        call(server, model, PLAIN)


def test_a_stuck_server_times_out(server, model):
    freed = threading.Event()
    server.before["/is_sleeping"] = lambda: freed.wait(10)
    with pytest.raises(TimeoutError, match=r"is_sleeping.*restart the server"):
        call(server, model, PLAIN, vllm_server_timeout=2)
    freed.set()


def test_no_server(vllm, model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises((ConnectionError, TimeoutError), match="vllm_server_timeout"):
            connect(model, PLAIN, vllm_mode="server", vllm_server_port=deaf.getsockname()[1], vllm_server_timeout=0.2)

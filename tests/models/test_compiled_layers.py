"""Compiled layers against plain rows. Most cases stop before code generation, which takes many seconds on a CPU."""

import logging
import shutil

import numpy as np
import pytest
import torch

from burnish.data.sample import Sample
from burnish.generation.protocol import Sampling
from burnish.models import compiled_layers
from burnish.models.compiled_layers import CompileOptions
from burnish.models.head import Needs
from burnish.models.scorer import Scorer
from tests import tiny
from tests.generation.test_engine import assert_plain_logps, generate, requests
from tests.models import families
from tests.models.test_scorer import ROOMY, check_against_plain_rows

TRACED = CompileOptions("aot_eager")
INDUCTOR = CompileOptions()
# Tracing the backward pass takes two thirds of the time. These families differ from another one outside their layers'
# operators, or have it traced in a test of their own below.
FORWARD_TRACED = {
    *("tied embeddings", "multiplied logits", "divided logits", "biased head", "length-dependent rotation"),
    *("sliding window", "wide enough for oneDNN", "transposed weights on oneDNN"),
}


def skip_if_untraceable(name):
    """The oldest supported libraries run these layers eagerly."""
    import transformers.integrations.moe  # noqa: F401 (registers the operators)

    if name in ("experts", "attention sinks") and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        pytest.skip("this transformers cannot trace the backward pass of fp32 experts")


def assert_compiled(scorer, max_graph_count):
    assert scorer.compiled_layers.fallback_reason is None
    assert 1 <= scorer.compiled_layers.graph_count <= max_graph_count


def check_family(name, options, device="cpu", **settings):
    skip_if_untraceable(name)
    scorer = check_against_plain_rows(families.build(name).to(device), compile_options=options, **settings)
    # Layers differ in their window, or in a scale that depends on their index.
    assert_compiled(scorer, 2 if "sliding_attention" in str(scorer.model.config) or name == "learned positions" else 1)


@pytest.mark.parametrize("name", [name for name in families.ON_TREE if name != "per-layer head size"])
def test_compiled_layers_give_the_logps_and_gradients_of_plain_rows(name):
    check_family(name, CompileOptions("eager") if name in FORWARD_TRACED else TRACED)


@pytest.mark.parametrize("name", ["wide enough for oneDNN", "transposed weights on oneDNN"])
def test_compiled_layers_call_onednn_where_eager_layers_do(name, monkeypatch):
    monkeypatch.setattr("burnish.ops.onednn._BEATS_MKL", True)
    check_family(name, TRACED, samples=tiny.branching_samples(scale=30))


def sample_pack(rng):
    """Rows of random lengths that share random parts of one prefix."""
    prefix = rng.integers(4, tiny.VOCABULARY, 40)
    sizes = rng.integers(0, 40, (rng.integers(1, 6), 2))
    rows = [np.append(prefix[:shared], rng.integers(4, tiny.VOCABULARY, added + 2)) for shared, added in sizes]
    return [Sample(row, row) for row in rows]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_inductor_compiles_once_for_200_random_pack_shapes():
    model, rng = families.build("sliding window"), np.random.default_rng(0)
    scorer = check_against_plain_rows(model, compile_options=INDUCTOR, checkpointed=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(200):
            samples = sample_pack(rng)
            with scorer.forward(samples, Needs()) as scores:
                scores.tokens.logps.sum().backward()
            torch.testing.assert_close(scores[:1].tokens.logps, tiny.plain_logps(model, samples[0]))
    assert_compiled(scorer, 1)


def test_router_logits_leave_the_compiled_layers():
    skip_if_untraceable("experts")
    model, samples = families.build("experts"), tiny.branching_samples()

    def compute_usage(scorer):
        with scorer.forward(samples, Needs(experts_per_token=2), checkpointed=True) as scores:
            scores.expert_usage.square().sum().backward()
        return scores.expert_usage, tiny.take_gradient(model)

    scorer = Scorer(model, ROOMY, compile_options=TRACED)
    torch.testing.assert_close(compute_usage(scorer), compute_usage(Scorer(model, ROOMY)), rtol=1e-4, atol=1e-3)
    assert_compiled(scorer, 1)


def scale_output(graph, _inputs):
    return lambda *inputs: [1.01 * output for output in graph(*inputs)]


def scale_gradient(graph, _inputs):
    return lambda *inputs: [output + 0.01 * (output - output.detach()) for output in graph(*inputs)]


def fail_to_compile(_graph, _inputs):
    raise OSError("no compiler")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [(scale_output, "output 0 differs"), (scale_gradient, "the gradient of"), (fail_to_compile, "no compiler")],
)
def test_a_wrong_or_failing_compiler_selects_the_eager_layers(backend, reason, caplog):
    with caplog.at_level(logging.WARNING, "burnish"):
        check_against_plain_rows(tiny.model().eval(), compile_options=CompileOptions(backend), checkpointed=True)
    assert caplog.text.count("without compilation") == 1
    assert reason in caplog.text


def test_layers_that_exchange_state_run_eagerly():
    scorer = check_against_plain_rows(families.build("per-layer head size"), compile_options=TRACED, checkpointed=True)
    assert "mutable argument" in scorer.compiled_layers.fallback_reason


def test_a_failure_in_a_later_layer_leaves_earlier_checkpoints_valid(monkeypatch):
    monkeypatch.setattr(compiled_layers, "_MAX_GRAPHS", 1)
    scorer = check_against_plain_rows(
        families.build("local and global layers"), compile_options=TRACED, checkpointed=True
    )
    assert "more than 1 graphs" in scorer.compiled_layers.fallback_reason


def test_the_check_does_not_change_the_input_of_a_layer_that_works_in_place(monkeypatch):
    model, samples = tiny.model().eval(), tiny.branching_samples()
    layer_class, forward = type(model.model.layers[0]), type(model.model.layers[0]).forward
    monkeypatch.setattr(
        layer_class, "forward", lambda layer, states, **kwargs: forward(layer, states.mul_(2), **kwargs)
    )
    scorer = Scorer(model, ROOMY, compile_options=TRACED)
    with torch.no_grad():
        expected = tiny.plain_logps(model, samples[0])
        with scorer.forward(samples, Needs()) as scores:
            torch.testing.assert_close(scores[:1].tokens.logps, expected)
    assert_compiled(scorer, 1)


def test_a_hook_that_is_added_after_compilation_runs():
    model, samples = tiny.model().eval(), tiny.branching_samples()
    scorer = check_against_plain_rows(model, compile_options=TRACED)
    model.model.layers[1].mlp.register_forward_hook(lambda _module, _inputs, output: 3 * output)
    expected = tiny.plain_logps(model, samples[0])
    with scorer.forward(samples, Needs()) as scores:
        torch.testing.assert_close(scores[:1].tokens.logps, expected)
    assert_compiled(scorer, 1)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", ["local and global layers", "wide enough for oneDNN"])
def test_prefill_and_decoding_use_the_compiled_layers(name, caplog):
    if "oneDNN" in name and torch.__version__ < "2.16":
        pytest.skip("tracing weights in oneDNN's layout fails in PyTorch 2.10, and is known to work in 2.16")
    model, batch, graphs = families.build(name), requests(Sampling(), copies=2), []

    def record_graph(graph, _inputs):
        graphs.append(graph)
        return graph

    with caplog.at_level(logging.WARNING, "burnish"):
        assert_plain_logps(model, batch, generate(model, batch, compile_options=CompileOptions(record_graph)))
    assert not caplog.text
    assert 1 <= len(graphs) <= 6  # for each kind of layer: prefill, several rows, and one row

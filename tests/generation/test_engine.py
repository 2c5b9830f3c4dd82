import gc
import logging
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.data.packer import Budget
from burnish.data.sample import IGNORE, Sample
from burnish.generation import decode, engine, graphs, scheduler
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Request, Sampling
from burnish.models.head import Needs
from burnish.models.scorer import Scorer
from tests import tiny
from tests.models import families

GREEDY = Sampling(temperature=0)
BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # of the tiny Llama


def prompts():
    """They share all, some or none of a prefix, and one is a single token."""
    return [sample.input_ids for sample in tiny.branching_samples()] + [np.array([7])]


def requests(sampling=GREEDY, copies=1):
    repeated = [prompt for prompt in prompts() for _ in range(copies)]
    return [Request(prompt, 3 + index % 7, sampling, seed=index) for index, prompt in enumerate(repeated)]


def generate(model, asked, **options):
    generator = BuiltInGenerator(model, tiny.tokenizer(), **options)
    with generator.session():
        return generator.generate(asked)


def plain_greedy(model, request, **options):
    ids = torch.from_numpy(request.prompt).to(model.device)[None]
    settings = {"max_new_tokens": request.max_tokens, "do_sample": False, "eos_token_id": None, **options}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()


def as_sample(request, completion):
    labels = np.append(np.full(len(request.prompt), IGNORE), completion.ids)
    return Sample(np.append(request.prompt, completion.ids), labels)


@torch.no_grad()
def assert_plain_logps(model, asked, completions, tolerance=1e-4):
    for request, completion in zip(asked, completions, strict=True):
        expected = tiny.plain_logps(model, as_sample(request, completion)).cpu()
        np.testing.assert_allclose(completion.logps, expected, atol=tolerance)


def assert_same(found, expected):
    assert [each.ids.tolist() for each in found] == [each.ids.tolist() for each in expected]
    np.testing.assert_allclose(*(np.concatenate([each.logps for each in run]) for run in (found, expected)), atol=1e-4)


@pytest.fixture(autouse=True)
def share_short_prefixes(monkeypatch):
    monkeypatch.setattr(scheduler, "_SMALLEST_SAVING", 4)


@pytest.mark.parametrize("name", [*families.ON_TREE, *families.ON_ROWS])
def test_greedy_output_equals_generate(name, caplog):
    model, asked = families.build(name), requests()
    with caplog.at_level(logging.WARNING, "burnish"):
        completions = generate(model, asked)
    assert [each.ids.tolist() for each in completions] == [plain_greedy(model, each) for each in asked]
    on_engine = name in families.ON_TREE and name != "length-dependent rotation"
    assert caplog.text.count("through `generate`") == (not on_engine)
    if on_engine:
        assert_plain_logps(model, asked, completions)


@pytest.mark.parametrize("name", ["wide enough for oneDNN", "transposed weights on oneDNN"])
@pytest.mark.parametrize("intel", [False, True])
def test_either_vendors_products_serve_many_rows_and_the_last_few(name, intel, monkeypatch):
    monkeypatch.setattr("burnish.generation.layers.IS_INTEL", intel)
    model, asked = families.build(name), requests()
    assert_plain_logps(model, asked, generate(model, asked))


def test_logps_and_entropies_equal_the_training_pass_whatever_the_filters():
    model = tiny.model().eval()
    asked = requests(Sampling(temperature=0.7, top_p=0.8, top_k=30, repetition_penalty=1.3), copies=3)
    completions = generate(model, asked)
    samples, needs = list(map(as_sample, asked, completions)), Needs(statistics=True, temperature=0.7)
    scorer = Scorer(model, Budget(4096, 4096, 4096))
    scored = scorer.score(samples, scorer.plan(samples, [range(len(samples))], needs), needs).tokens
    np.testing.assert_allclose(np.concatenate([each.logps for each in completions]), scored.logps, atol=1e-4)
    np.testing.assert_allclose(np.concatenate([each.entropies for each in completions]), scored.entropy, atol=1e-4)


def test_memory_batching_and_route_change_nothing(monkeypatch):
    model, asked = tiny.model().eval(), requests(Sampling(stop_ids=tuple(range(40))), copies=4)
    expected = generate(model, asked)
    assert len({tuple(each.ids) for each in expected}) > len(asked) * 0.8
    assert_same([generate(model, [each])[0] for each in asked[::5]], expected[::5])
    assert_same(generate(model, asked, generate_options={"bad_words_ids": [[0] * 9]}), expected)
    monkeypatch.setitem(engine._PREFILL_TOKENS, "cpu", 7)
    monkeypatch.setitem(engine._MAX_ROWS, "cpu", 5)
    assert_same(generate(model, asked), expected)

    generator = BuiltInGenerator(model, cache_bytes=60 * BYTES_PER_TOKEN)
    with generator.session():
        assert_same(generator.generate(asked), expected)
        assert sum(layer.nbytes for layer in generator._engine._store._layers) <= 60 * BYTES_PER_TOKEN
        with pytest.raises(ValueError, match="generation_cache_gb"):
            generator.add(Request(np.arange(50), 20))


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def test_each_distinct_token_is_computed_once_over_groups_and_turns():
    model, system = tiny.model().eval(), np.arange(10, 60)
    counts, generator = count_tokens(model), BuiltInGenerator(model)
    first = [Request(np.append(system, [question] * 10), 5, seed=seed) for question in (70, 71) for seed in range(4)]
    with generator.session():
        counts.clear()
        completions = generator.generate(first)
        assert counts == [50 + 2 * 9] + [8] * 5
        second = [
            replace(request, prompt=np.concatenate([request.prompt, completion.ids, [80, 81, 82]]))
            for request, completion in zip(first, completions, strict=True)
        ]
        counts.clear()
        completions = generator.generate(second)
        assert counts[0] <= 8 * 3
    assert_plain_logps(model, second, completions)


def test_finished_rows_leave_and_waiting_ones_enter(monkeypatch):
    monkeypatch.setitem(engine._MAX_ROWS, "cpu", 2)
    model = tiny.model().eval()
    counts, generator = count_tokens(model), BuiltInGenerator(model)
    with generator.session():
        counts.clear()
        generator.generate([Request(np.array([5]), length) for length in (6, 1, 2, 1)])
    assert counts == [2, 2, 2, 2, 1, 1]


def test_a_new_session_has_the_new_weights_and_leaves_the_model_as_it_was():
    model, asked = tiny.model(attention_dropout=0.5).train(), requests()
    generator, before = BuiltInGenerator(model), (model.config._attn_implementation, model.generation_config)
    for _ in range(2):
        with generator.session():
            completions = generator.generate(asked)
        assert model.training
        assert (model.config._attn_implementation, model.generation_config) == before
        assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
        assert_plain_logps(model.eval(), asked, completions)
        model.train().model.layers[0].self_attn.k_proj.weight.data.normal_()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_an_adapter_generates_and_its_base_stays_bit_identical(options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(families.build("wide enough for oneDNN"), config).eval()
    before, asked = {name: each.clone() for name, each in model.state_dict().items()}, requests(Sampling())
    assert_plain_logps(model, asked, generate(model, asked), tolerance=1e-3)
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def test_prompt_tuning_generates_through_generate():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    asked = requests()[:1]
    assert generate(model.eval(), asked)[0].ids.tolist() == plain_greedy(model, asked[0])


def test_mixed_precision_stays_near_fp32():
    model, asked = tiny.model().eval(), requests(Sampling())
    assert_plain_logps(model, asked, generate(model, asked, autocast_dtype=torch.bfloat16), tolerance=0.1)


def test_options_that_only_generate_has_are_honoured():
    model, asked = tiny.model().eval(), [Request(np.array([5, 6]), 60, GREEDY)]
    (completion,) = generate(model, asked, generate_options={"no_repeat_ngram_size": 1})
    assert completion.ids.tolist() == plain_greedy(model, asked[0], no_repeat_ngram_size=1)
    assert_plain_logps(model, asked, [completion])
    for name in ("typical_p", "num_beams", "no_such_option"):
        with pytest.raises(ValueError, match=name):
            BuiltInGenerator(model, generate_options={name: 2})


def test_a_model_that_cannot_be_captured_goes_on_without_the_buffers_of_the_attempt(monkeypatch):
    model, asked = families.build("grouped heads"), requests(Sampling(), copies=2)
    expected = generate(model, asked)
    monkeypatch.setattr(graphs, "_capture", lambda *_: None)
    monkeypatch.setattr(engine, "can_run_triton", lambda device: True)
    assert_same(generate(model, asked), expected)


def check_padded_steps(model):
    """As on a GPU, but for capturing: the kernel, on buffers with room to spare."""
    asked = requests(Sampling(), copies=2)[::3] + requests(Sampling(), copies=2)[:2]
    expected, captured = generate(model, asked), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_SMALLEST_SAVING", 4)
        patch.setattr(graphs, "_capture", lambda step: captured.append(step) or step)
        for module in (decode, engine):
            patch.setattr(module, "can_run_triton", lambda device: True)
        assert_same(generate(model, asked), expected)
    assert 1 <= len(captured) <= 2


@pytest.mark.parametrize("name", ["grouped heads", "normed queries", "local and global layers", "learned positions"])
def test_a_step_on_the_kernel_never_waits_for_the_device(name, monkeypatch):
    """Nor does it copy from the host. Either would keep it out of a CUDA graph."""
    operations = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            operations.add(function.overloadpacket.__name__)
            return function(*arguments, **options or {})

    def watched(step):
        with Watch():
            step()
        return step

    monkeypatch.setattr(graphs, "_capture", watched)
    monkeypatch.setattr(
        decode._KernelReader, "__call__", lambda _, query, *__: torch.ones(2, *query.shape[:2], query.shape[2] + 1)
    )
    for module in (decode, engine):
        monkeypatch.setattr(module, "can_run_triton", lambda device: True)
    generate(families.build(name), requests())
    assert "index_copy_" in operations
    assert not operations & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "lift_fresh"}


def test_the_cache_is_freed_with_the_session_and_not_at_a_later_collection():
    generator = BuiltInGenerator(tiny.model())
    gc.disable()
    try:
        with generator.session():
            generator.generate(requests())
            store = weakref.ref(generator._engine._store)
        assert store() is None
    finally:
        gc.enable()


def test_the_gpu_path_equals_the_portable_one_in_tritons_interpreter():
    from tests.ops.test_softmax import run_python

    pytest.importorskip("triton")
    code = """
from tests.generation.test_engine import check_padded_steps, families
for name in ("capped scores and logits", "attention sinks", "latent attention"):
    check_padded_steps(families.build(name))
"""
    run_python(code, TRITON_INTERPRET="1")


@pytest.mark.parametrize(("capability", "dtype", "dim", "tile"), [(80, "bf16", 128, 64), (90, "fp32", 256, 16)])
def test_the_kernel_compiles_and_fits_in_shared_memory(capability, dtype, dim, tile, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from burnish.generation.decode_triton import _attention_kernel as kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"CAPPED": True, "KEY_HEADS": 4, "GROUP": 7, "QUERIES": tile, "KEYS": tile}
    constants |= dict.fromkeys(("KEY_DIM", "VALUE_DIM", "DIMS"), dim)
    types = {name: "*i64" if name.endswith("_ptr") else "i32" for name in kernel.arg_names}
    types |= {
        "query_ptr": f"*{dtype}",
        "stored_ptr": f"*{dtype}",
        "results_ptr": "*fp32",
        "scale": "fp32",
        "cap": "fp32",
    }
    source = triton.compiler.ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
    assert compiled.metadata.shared <= 96 * 1024

import logging

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only
from transformers import LlamaForCausalLM

from burnish.data.packer import Budget
from burnish.data.sample import Sample
from burnish.models import activations, attention_kernels, cpu, cpu_attention, head, tree_attention
from burnish.models.compiled_layers import CompileOptions
from burnish.models.head import Needs
from burnish.models.heap import GradientBuffers
from burnish.models.memory import choose_budget
from burnish.models.scorer import Scorer
from tests import tiny
from tests.models import families

ROOMY = Budget(4096, 4096, 4096)


def check_against_plain_rows(model, samples=None, tolerance=2e-5, checkpointed=False, budget=ROOMY, **options):
    samples = samples or tiny.branching_samples()
    weights = [torch.randn(len(sample.predicting), device=model.device) for sample in samples]
    expected = [tiny.plain_logps(model, sample) for sample in samples]
    sum(logps @ weight for logps, weight in zip(expected, weights, strict=True)).backward()
    expected_gradient = tiny.take_gradient(model)

    scorer = Scorer(model, budget, exact=tolerance < 1e-3, **options)
    for pack in scorer.plan(samples, [[index] for index in range(len(samples))], Needs()):
        with scorer.forward([samples[member] for member in pack.members], Needs(), checkpointed) as scores:
            (scores.tokens.logps @ torch.cat([weights[member] for member in pack.members])).backward()
        found = scores.tokens.logps
        assert tiny.relative_error(found, torch.cat([expected[member] for member in pack.members])) < tolerance
    assert tiny.relative_error(tiny.take_gradient(model), expected_gradient) < 5 * tolerance
    return scorer


@pytest.mark.parametrize("name", families.ON_TREE)
def test_a_tree_gives_the_logps_and_gradients_of_plain_rows(name):
    scorer = check_against_plain_rows(families.build(name))
    assert scorer.uses_tree
    assert scorer.traits.head is not None


@pytest.mark.parametrize("name", families.ON_ROWS)
def test_other_models_run_on_rows_and_say_so_once(name, caplog):
    with caplog.at_level(logging.WARNING, "burnish"):
        assert not check_against_plain_rows(families.build(name)).uses_tree
    assert caplog.text.count("runs on ordinary rows") == 1


@pytest.mark.parametrize("name", ["grouped heads", "attention sinks", "learned positions", "ALiBi"])
def test_checkpointing_and_small_packs_change_nothing(name):
    check_against_plain_rows(families.build(name), checkpointed=True, budget=Budget(30, 30, 30))


@pytest.mark.parametrize("name", ["wide enough for oneDNN", "experts", "local and global layers", "recurrent"])
def test_activations_that_a_large_pack_makes_again_change_nothing(name, monkeypatch):
    remade, unpack = [], activations._unpack
    monkeypatch.setattr(activations, "_unpack", lambda kept: remade.append(not torch.is_tensor(kept)) or unpack(kept))
    check_against_plain_rows(families.build(name), budget=Budget(4, 4096, 4096))
    assert any(remade)


@pytest.mark.parametrize("name", ["grouped heads", "sliding window"])
@pytest.mark.parametrize("onednn", [True, False])
def test_long_branches(name, onednn, monkeypatch):
    monkeypatch.setattr(cpu_attention, "HAS_ONEDNN", onednn and cpu.HAS_ONEDNN)
    for scale in (4, 30):
        check_against_plain_rows(families.build(name), tiny.branching_samples(scale))


@pytest.mark.skipif(not cpu.HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(
    "name", ["grouped heads", "learned positions", "latent attention", "one key head", "wide enough for oneDNN"]
)
@pytest.mark.parametrize("beats_mkl", [False, True])
def test_attention_from_onednn_products(name, beats_mkl, monkeypatch):
    monkeypatch.setattr("burnish.ops.onednn._BEATS_MKL", beats_mkl)
    monkeypatch.setattr(cpu_attention, "_SMALLEST_TILE", 0)
    monkeypatch.setattr(cpu_attention, "_BLOCK", 8)
    monkeypatch.setattr(tree_attention, "BranchKernel", None)
    assert check_against_plain_rows(families.build(name), checkpointed=True).uses_tree


def test_many_branches_on_one_prefix():
    prefix = np.arange(4, 104)
    sequences = [np.append(prefix, [200 + row, 7, 9]) for row in range(12)]
    check_against_plain_rows(tiny.model().eval(), [Sample(ids, ids) for ids in sequences])


def test_labels_need_not_be_the_inputs():
    check_against_plain_rows(tiny.model().eval(), [Sample(np.arange(5, 15), np.arange(10) + at) for at in (20, 40)])


@pytest.mark.parametrize("name", ["biased head", "capped scores and logits", "wide enough for oneDNN"])
def test_logits_are_never_whole(name, monkeypatch):
    monkeypatch.setitem(head._CHUNK_ELEMENTS, "cpu", 16 * tiny.VOCABULARY)
    heights, summarise = [], head.summarise
    monkeypatch.setattr(
        head, "summarise", lambda logits, *rest: heights.append(len(logits)) or summarise(logits, *rest)
    )
    check_against_plain_rows(families.build(name))
    assert max(heights) == 16


@pytest.mark.parametrize("name", ["wide enough for oneDNN", "transposed weights on oneDNN"])
@pytest.mark.parametrize("beats_mkl", [False, True])
def test_gradients_add_up_in_lent_buffers(name, beats_mkl, monkeypatch):
    monkeypatch.setattr("burnish.ops.onednn._BEATS_MKL", beats_mkl)
    monkeypatch.setattr("burnish.ops.onednn._TILE", 2**14)
    model, samples = families.build(name), tiny.branching_samples()
    model.unused = torch.nn.Parameter(torch.ones(3))
    sum(tiny.plain_logps(model, sample).sum() for sample in samples).backward()
    expected = tiny.take_gradient(model)
    scorer, buffers = Scorer(model, ROOMY), GradientBuffers()
    for _ in range(2):
        with buffers.lent_to(model.parameters()), scorer.forward(samples, Needs()) as scores:
            scores.tokens.logps.sum().backward()
        assert model.unused.grad is None
        assert tiny.relative_error(tiny.take_gradient(model), expected) < 1e-4


@pytest.mark.parametrize("after_accumulating", [False, True])
def test_hooks_on_weights_get_their_whole_gradients(after_accumulating):
    model, samples = tiny.model("llama", hidden_size=256, intermediate_size=4224), tiny.branching_samples()
    frozen_rows = torch.arange(0, 256, 2)

    def freeze_accumulated(weight):
        weight.grad.index_fill_(0, frozen_rows, 0)

    for weight in (model.model.embed_tokens.weight, model.model.layers[0].mlp.up_proj.weight):
        if after_accumulating:
            weight.register_post_accumulate_grad_hook(freeze_accumulated)
        else:
            weight.register_hook(lambda gradient: gradient.index_fill(0, frozen_rows, 0))
    sum(tiny.plain_logps(model, sample).sum() for sample in samples).backward()
    expected = tiny.take_gradient(model)
    with GradientBuffers().lent_to(model.parameters()), Scorer(model, ROOMY).forward(samples, Needs()) as scores:
        scores.tokens.logps.sum().backward()
    assert tiny.relative_error(tiny.take_gradient(model), expected) < 1e-4


def test_changing_one_row_leaves_the_other_unchanged():
    scorer = Scorer(tiny.model().eval(), ROOMY)
    watched = np.array([5, 6, 7, 90, 91, 92])

    def logps(other):
        with scorer.forward([Sample(other, other), Sample(watched, watched)], Needs()) as scores:
            return scores[1:].tokens.logps

    assert torch.equal(logps(np.array([5, 6, 7, 10, 11, 12])), logps(np.array([5, 6, 7, 20, 21, 22])))


class OddLogits(LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs["logits"] = outputs.logits.clamp(min=-1) + torch.arange(tiny.VOCABULARY) / 100
        return outputs


def test_an_unknown_treatment_of_logits_is_left_to_the_model():
    scorer = check_against_plain_rows(OddLogits(tiny.model().config).eval())
    assert scorer.uses_tree
    assert scorer.traits.head is None


def test_even_a_faint_leak_between_tokens_is_found_in_half_precision():
    model = tiny.model().bfloat16().eval()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-6 * output.roll(1, dims=1))
    assert Scorer(model, ROOMY, exact=False).traits.obstacle == "it mixes tokens outside attention"


def test_a_model_that_padding_disturbs_runs_row_by_row():
    model = tiny.model().eval()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    assert not check_against_plain_rows(model).traits.ignores_padding


@pytest.mark.parametrize(
    ("kind", "options", "on_tree"),
    [
        ("LoraConfig", {"target_modules": "all-linear", "init_lora_weights": False}, True),
        ("LoraConfig", {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False, "use_dora": True}, True),
        ("LoraConfig", {"modules_to_save": ["lm_head", "embed_tokens"]}, True),
        ("PromptTuningConfig", {"num_virtual_tokens": 3}, False),
        ("PrefixTuningConfig", {"num_virtual_tokens": 3}, False),
    ],
)
def test_adapters(kind, options, on_tree):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny.model(), getattr(peft, kind)(task_type="CAUSAL_LM", **options)).eval()
    samples = tiny.branching_samples()
    expected = torch.cat([tiny.plain_logps(model, sample) for sample in samples])
    expected.sum().backward()
    expected_gradient = tiny.take_gradient(model)
    scorer = Scorer(model.get_base_model(), ROOMY, wrapped=model)
    with scorer.forward(samples, Needs()) as scores:
        scores.tokens.logps.sum().backward()
    assert scorer.uses_tree == on_tree
    torch.testing.assert_close(scores.tokens.logps, expected)
    assert tiny.relative_error(tiny.take_gradient(model), expected_gradient) < 1e-4


def test_the_model_is_ordinary_again_after_a_pack_even_if_it_fails():
    model = tiny.model().eval()
    scorer = Scorer(model, ROOMY)
    with pytest.raises(KeyboardInterrupt), scorer.forward(tiny.branching_samples(), Needs(), checkpointed=True):
        raise KeyboardInterrupt
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("name", ["grouped heads", "local and global layers"])
def test_the_call_to_flash_attention_asks_for_the_right_thing(name, monkeypatch):
    """Runs the CUDA route on the CPU, with the kernel replaced by what FlashAttention documents."""
    calls = {}

    def attend(query, key, value, options):
        query_offsets, key_offsets = options["cum_seq_q"], options["cum_seq_k"]
        assert (query_offsets.diff().max(), key_offsets.diff().max()) == (options["max_q"], options["max_k"])
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        left, right = options["window_size_left"], options["window_size_right"]
        outputs = []
        for q, k, v in zip(
            query.split(query_offsets.diff().tolist()),
            *(states.repeat_interleave(2, dim=1).split(key_offsets.diff().tolist()) for states in (key, value)),
            strict=True,
        ):
            behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
            hidden = (behind < -right) | ((behind > left) & (left >= 0))
            scores = torch.einsum("qhd,khd->hqk", q, k).mul(options["scale"]).masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        return torch.cat(outputs)

    def run_forward(*inputs, **options):
        calls["_flash_forward"] = inputs, options
        return attend(*inputs, options), torch.zeros(inputs[0].shape[1], len(inputs[0]))

    def run_backward(grad_output, *inputs, **options):
        calls["_flash_backward"] = (grad_output, *inputs), options
        states = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        with torch.enable_grad():
            return torch.autograd.grad(attend(*states, options), states, grad_output)

    operators = {name: getattr(attention_kernels, name) for name in ("_flash_forward", "_flash_backward")}
    monkeypatch.setattr(attention_kernels, "_flash_forward", run_forward)
    monkeypatch.setattr(attention_kernels, "_flash_backward", run_backward)
    monkeypatch.setattr(tree_attention, "supports_flash", lambda query, value: True)
    assert check_against_plain_rows(families.build(name)).uses_tree
    scorer = check_against_plain_rows(families.build(name), compile_options=CompileOptions("eager"))
    assert scorer.compiled_layers.fallback_reason is None

    # The real operators take these arguments, on tensors without data.
    for operator_name, operator in operators.items():
        inputs, options = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), calls[operator_name])
        output = operator(inputs[0].detach().requires_grad_(), *inputs[1:], **options)[0]
        assert output.shape == inputs[0].shape
        assert operator_name == "_flash_backward" or output.grad_fn.name() == "FlashAttentionBackward0"


def test_the_budget_follows_free_memory(monkeypatch):
    with torch.device("meta"):
        model = tiny.model(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)

    def budget(gigabytes, **options):
        monkeypatch.setattr("burnish.models.memory.free_bytes", lambda device: gigabytes * 2**30)
        return choose_budget([model], torch.device("cuda"), mixed_precision=True, **options)

    assert 256 <= budget(16).uncheckpointed < budget(80).uncheckpointed < budget(80).limit
    assert budget(80).target <= budget(80).uncheckpointed
    assert budget(80, checkpointing=False).limit == budget(80).uncheckpointed
    assert budget(80, max_tokens=100).limit == 100

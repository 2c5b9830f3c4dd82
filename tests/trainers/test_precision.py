"""Half-precision weights: trainable ones lose no update, and frozen ones take two bytes."""

import copy
import importlib.util

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import get_gradient_edge
from transformers import AutoModelForCausalLM, PreTrainedModel

from burnish.models import weight_cache
from burnish.models.frozen_weights import is_narrowed
from burnish.ops.master_values import compute_master, store_master
from burnish.trainers import master_weights, setup
from burnish.trainers.master_weights import add_master_weights
from tests import tiny
from tests.online import runs as online
from tests.ops.test_softmax import run_python
from tests.trainers.runs import assert_same_run, build, logged, train, weights

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(scope="module")
def bf16_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bf16")
    tiny.model().bfloat16().save_pretrained(directory)
    tiny.tokenizer().save_pretrained(directory)
    return str(directory)


@given(st.lists(st.floats(2**-10, 2**10, width=32), min_size=1), st.sampled_from([torch.bfloat16, torch.float16]))
def test_a_weight_and_its_residual_hold_an_fp32_value(values, dtype):
    master = torch.tensor([*values, *(-value for value in values), 0.0])
    weight, residual = torch.empty_like(master, dtype=dtype), torch.empty_like(master, dtype=torch.int16)
    store_master(master, weight, residual)
    assert torch.equal(weight, master.to(dtype))
    torch.testing.assert_close(compute_master(weight, residual), master, rtol=2**-23, atol=0)  # one ulp, at a tie
    assert not compute_master(weight.zero_(), residual).any()


def check_optimizer(optimizer_class, dtype, device="cpu", **options):
    """With equal gradients, the master values equal fp32 weights, through a skipped step and a reload."""
    generator = torch.Generator(device).manual_seed(0)
    shapes = [(70, 50), (3,), (40, 5)]
    actual = [nn.Parameter(torch.randn(shape, device=device, generator=generator).to(dtype)) for shape in shapes]
    expected = [nn.Parameter(weight.detach().float()) for weight in actual]

    def create_optimizer():
        add_master_weights(optimizer := optimizer_class(actual, lr=1e-4, **options))
        return optimizer

    accumulator = get_gradient_edge(actual[0]).node  # to which DDP attaches its hook
    optimizer, reference = create_optimizer(), optimizer_class(expected, lr=1e-4, **options)
    for step in range(12):
        for half, full in zip(actual, expected, strict=True):
            half.grad = (1 + torch.randn(half.shape, device=device, generator=generator)).to(dtype)
            full.grad = half.grad.float()
        if options.get("fused"):
            optimizer.found_inf = reference.found_inf = torch.tensor(float(step == 3), device=device)
        optimizer.step()
        reference.step()
        optimizer.zero_grad()
        if step == 6:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), create_optimizer()
            optimizer.load_state_dict(state)
    assert get_gradient_edge(actual[0]).node is accumulator
    residuals = optimizer.state_dict()["weight_residuals"].values()
    for half, residual, full in zip(actual, residuals, expected, strict=True):
        assert half.dtype == dtype
        torch.testing.assert_close(compute_master(half, residual), full, rtol=2e-6, atol=1e-6)


class CountingSGD(torch.optim.SGD):
    """Its state spans its parameters, so its step must not be split."""

    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 1.1
        super().step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [(torch.optim.AdamW, {"fused": True}), (torch.optim.Adafactor, {}), (CountingSGD, {"momentum": 0.9})],
)
def test_any_optimizer_updates_half_precision_weights_as_it_does_fp32(optimizer_class, options, dtype, monkeypatch):
    monkeypatch.setattr(master_weights, "_CHUNK_ELEMENTS", 1000)
    check_optimizer(optimizer_class, dtype, **options)


@needs_triton
def test_the_adamw_kernel_equals_pytorch_in_tritons_interpreter():
    code = """
import torch
from burnish.trainers import master_weights
from tests.trainers.test_precision import check_optimizer
master_weights.can_run_triton = lambda device: True
check_optimizer(torch.optim.AdamW, torch.float16, fused=True, weight_decay=0.5)
assert master_weights._check_kernel.cache_info().hits and master_weights._check_kernel(torch.device("cpu"), torch.half)
"""
    run_python(code, TRITON_INTERPRET="1")


@needs_triton
def test_the_adamw_kernel_compiles(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from burnish.ops.adamw_triton import _BLOCK, _adamw_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = {name: "*fp32" if name.endswith("_ptr") else "fp32" for name in _adamw_kernel.arg_names}
    types |= {"weight_ptr": "*bf16", "grad_ptr": "*bf16", "residual_ptr": "*i16", "element_count": "i32"}
    source = triton.compiler.ASTSource(_adamw_kernel, types | {"BLOCK": "constexpr"}, {"BLOCK": _BLOCK})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_a_bf16_model_object_follows_the_fp32_run_and_resumes_exactly(bf16_dir, tmp_path):
    def run(model, **options):
        options |= {"optim": "adamw_torch_fused", "learning_rate": 1e-6, "max_grad_norm": 1.0, "max_steps": 10}
        return train("DPO", model, tiny.rows("chat_pairs"), tmp_path, save_strategy="steps", save_steps=5, **options)

    def compute_masters(trainer):
        residuals = trainer.optimizer.optimizer.master_weights._residuals
        return torch.cat([compute_master(each, residuals[each]).flatten() for each in trainer.model.parameters()])

    initial = torch.cat([each.flatten() for each in AutoModelForCausalLM.from_pretrained(bf16_dir).parameters()])
    expected, actual = run(bf16_dir), run(AutoModelForCausalLM.from_pretrained(bf16_dir))
    assert actual.model.dtype == torch.bfloat16
    assert tiny.relative_error(compute_masters(actual) - initial, weights(expected) - initial) < 0.15
    resumed = run(AutoModelForCausalLM.from_pretrained(bf16_dir), resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert torch.equal(compute_masters(resumed), compute_masters(actual))
    assert logged(resumed) == logged(actual)


def list_frozen_linear_sizes(model):
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return {module.weight.element_size() for module in linears if not module.weight.requires_grad}


@pytest.fixture
def loaded_sizes(monkeypatch):
    """For each model that is loaded, the element sizes of its layers' matrices as `from_pretrained` returns it."""
    sizes, load = [], PreTrainedModel.from_pretrained.__func__

    def load_and_record(cls, *args, **kwargs):
        result = load(cls, *args, **kwargs)
        layers = (result[0] if isinstance(result, tuple) else result).model.layers
        sizes.append({weight.element_size() for weight in layers.parameters() if weight.dim() == 2})
        return result

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(load_and_record))
    return sizes


def disable_narrowing(monkeypatch):
    monkeypatch.setattr(setup, "select_narrowing", lambda *_: "never")


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_lora_base_takes_two_bytes_and_results_are_unchanged(options, bf16_dir, tmp_path, loaded_sizes, monkeypatch):
    peft = pytest.importorskip("peft")

    def run():
        arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", **options)}
        return train("DPO", bf16_dir, tiny.rows("chat_pairs"), tmp_path, trainer=arguments, bf16=True)

    actual = run()
    assert loaded_sizes == [{2}]
    assert list_frozen_linear_sizes(actual.model) == {2}
    actual.save_model(tmp_path / "adapter")
    assert list_frozen_linear_sizes(
        build("SFT", str(tmp_path / "adapter"), tiny.rows("text"), tmp_path, bf16=True).model
    ) == {2}
    assert loaded_sizes == [{2}, {2}]
    disable_narrowing(monkeypatch)
    expected = run()
    assert_same_run(actual, expected, tolerance=0)

    # Outside autocast, and after a merge, the model is the fp32 one.
    input_ids = torch.arange(4, 20)[None]
    for convert in (lambda model: model.get_base_model(), lambda model: model.merge_and_unload()):
        logits = [convert(trainer.model)(input_ids).logits for trainer in (actual, expected)]
        assert torch.equal(*logits)


def test_a_lora_base_from_an_fp32_checkpoint_keeps_its_values(model_dir, tmp_path):
    peft = pytest.importorskip("peft")
    arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer = build("SFT", model_dir, tiny.rows("text"), tmp_path, trainer=arguments, bf16=True)
    assert list_frozen_linear_sizes(trainer.model) == {4}


@pytest.mark.parametrize("role", ["copied reference", "named reference", "teacher", "reward"])
def test_other_frozen_models_take_two_bytes_and_results_are_unchanged(
    role, model_dir, tmp_path, loaded_sizes, monkeypatch
):
    for part in (tiny.classifier(), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "reward")

    def run():
        options = {"bf16": True, "max_steps": 2}
        if role == "reward":
            return online.train("GRPO", model_dir, tmp_path / "run", str(tmp_path / "reward"), **options)
        if role == "teacher":
            options |= {"trainer": {"teacher_model": tiny.save(tmp_path / "teacher", seed=1)}, "lmbda": 0.0}
            return train("GKD", model_dir, tiny.rows("messages"), tmp_path / "run", **options)
        options |= {"trainer": {"ref_model": model_dir if role == "named reference" else None}}
        return train("DPO", model_dir, tiny.rows("chat_pairs"), tmp_path / "run", **options)

    actual = run()
    (frozen,) = (scorer.model for scorer in actual._scorers.values() if scorer.model is not actual.model)
    assert list_frozen_linear_sizes(frozen.model if role == "reward" else frozen) == {2}
    assert loaded_sizes.count({2}) == (role != "copied reference")
    assert not any(map(is_narrowed, actual.model.modules()))
    disable_narrowing(monkeypatch)
    assert_same_run(actual, run(), tolerance=0, ignoring=("time",))


def test_a_model_that_reads_its_weights_directly_keeps_them_in_fp32(bf16_dir, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    mlp_class = type(tiny.model().model.layers[0].mlp)
    monkeypatch.setattr(mlp_class, "forward", lambda mlp, inputs: mlp.down_proj(inputs @ mlp.up_proj.weight.T))
    arguments = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer = train("SFT", bf16_dir, tiny.rows("text"), tmp_path, trainer=arguments, bf16=True)
    assert trainer.model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=1).shape == (1, 3)


def test_weights_are_cast_once_for_all_packs_of_a_step(model_dir, tmp_path, monkeypatch):
    def run():
        return train("SFT", model_dir, tiny.rows("messages"), tmp_path, bf16=True, max_tokens_per_pack=60)

    expected = run()
    monkeypatch.setattr(weight_cache, "_MIN_EAGER_ELEMENTS", 0)
    with torch.profiler.profile(record_shapes=True) as profiler:
        actual = run()
    assert_same_run(actual, expected, tolerance=0)
    events = profiler.events()
    assert sum(event.name == "aten::_foreach_copy_" for event in events) == 3
    assert sum(event.name == "_CachedLinear" for event in events) > 3 * 15

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from burnish.ops.softmax import LogitTransform, Summary, summarise

TRANSFORMS = [LogitTransform(), LogitTransform(scale=0.25), LogitTransform(scale=2.0, cap=3.0)]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")


def check_against_formulas(transform, vocabulary, dtype=torch.float32, device="cpu", tokens=23):
    torch.manual_seed(0)
    raw = (4 * torch.randn(tokens, vocabulary, device=device)).to(dtype).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[:3] = raw[:3].argmax(-1)
    weights = torch.randn(tokens, 3, device=device)

    logits = raw.double() * transform.scale
    logits = logits if transform.cap is None else transform.cap * torch.tanh(logits / transform.cap)
    logps = logits - logits.exp().sum(-1, keepdim=True).log()
    expected = Summary(
        logps=logps[range(tokens), targets],
        mean_logp=logps.mean(-1),
        mean_logit=logits.mean(-1),
        entropy=-(logps.exp() * logps).sum(-1),
        log_collision=logps.exp().square().sum(-1).log(),
        is_top1=(logits.argmax(-1) == targets).double(),
    )
    expected = torch.stack(expected, dim=1)
    found = summarise(raw.clone(), targets, transform)
    compared = 5 if transform.cap else 6  # the cap makes ties of the largest logits
    torch.testing.assert_close(found[:, :compared], expected[:, :compared].float(), atol=5e-5, rtol=1e-5)
    gradients = [torch.autograd.grad((each[:, [0, 1, 3]] * weights).sum(), raw)[0] for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("vocabulary", "dtype"), [(7, torch.float32), (50_000, torch.float32), (300, torch.bfloat16)])
def test_summary_and_gradient_follow_the_formulas(transform, vocabulary, dtype):
    check_against_formulas(transform, vocabulary, dtype)


def test_forbidden_tokens_leave_the_entropy_finite():
    summary = Summary(*summarise(torch.tensor([[0.0, 0.0, -torch.inf]]), torch.tensor([0]), LogitTransform())[0])
    assert summary.entropy.item() == pytest.approx(0.693147)


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True)


@needs_triton
def test_gpu_kernels_follow_the_formulas_in_tritons_interpreter():
    code = """
import torch
from burnish.ops import softmax
from tests.ops.test_softmax import TRANSFORMS, check_against_formulas
softmax.can_run_triton = lambda device: True
for transform in TRANSFORMS:
    check_against_formulas(transform, 9001, tokens=5)
check_against_formulas(TRANSFORMS[0], 300, torch.float16, tokens=5)
"""
    run_python(code, TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_gpu_kernels_compile(capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from burnish.ops import softmax_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"VOCABULARY": 151_936, "CAPPED": True, "BLOCK": softmax_triton._BLOCK}
    types = {"logits_ptr": "*bf16", "targets_ptr": "*i64", "scale": "fp32", "cap": "fp32"}
    types |= dict.fromkeys(constants, "constexpr")
    for kernel in (softmax_triton._summary_kernel, softmax_triton._gradient_kernel):
        source = triton.compiler.ASTSource(
            kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants
        )
        assert triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8}).asm["cubin"]

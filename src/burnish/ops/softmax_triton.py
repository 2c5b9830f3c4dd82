"""`softmax.summarise` on a GPU: each kernel reads a row of logits once, and works in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WARPS = 8


@triton.jit
def _transform(raw: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * scale
    if CAPPED:
        logits = cap * (2 * tl.sigmoid(2 * logits / cap) - 1)  # tanh
    return logits


@triton.jit
def _summary_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    normaliser_ptr: tl.tensor,
    scale: float,
    cap: float,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * VOCABULARY
    target = tl.load(targets_ptr + row)

    # Sums are kept relative to the running maximum, and rescaled when it rises.
    peak = tl.full((), -1e30, tl.float32)
    peak_at = tl.zeros((), tl.int32)
    mass = tl.zeros((), tl.float32)
    squared_mass = tl.zeros((), tl.float32)
    weighted = tl.zeros((), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        logits = _transform(tl.load(logits_ptr + columns, mask=inside, other=0.0), scale, cap, CAPPED)
        total += tl.sum(logits)
        logits = tl.where(inside, logits, -float("inf"))
        block_peak, block_peak_at = tl.max(logits, 0, return_indices=True)
        peak_at = tl.where(block_peak > peak, start + block_peak_at, peak_at)
        new_peak = tl.maximum(peak, block_peak)
        rescale = tl.exp(peak - new_peak)
        shifted = logits - new_peak
        exps = tl.exp(shifted)
        weighted = rescale * (weighted + (peak - new_peak) * mass) + tl.sum(tl.where(exps > 0, shifted, 0.0) * exps)
        mass = rescale * mass + tl.sum(exps)
        squared_mass = rescale * rescale * squared_mass + tl.sum(exps * exps)
        peak = new_peak

    normaliser = peak + tl.log(mass)
    tl.store(normaliser_ptr + row, normaliser)
    summary_ptr += row * 6  # in the order of `Summary`
    tl.store(summary_ptr, _transform(tl.load(logits_ptr + target), scale, cap, CAPPED) - normaliser)
    tl.store(summary_ptr + 1, total / VOCABULARY - normaliser)
    tl.store(summary_ptr + 2, total / VOCABULARY)
    tl.store(summary_ptr + 3, tl.log(mass) - weighted / mass)
    tl.store(summary_ptr + 4, tl.log(squared_mass) - 2 * tl.log(mass))
    tl.store(summary_ptr + 5, (peak_at == target).to(tl.float32))


@triton.jit
def _gradient_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    normaliser_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    scale: float,
    cap: float,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < VOCABULARY
    pointers = logits_ptr + row * VOCABULARY + columns
    terms_ptr += 4 * row

    logits = _transform(tl.load(pointers, mask=inside, other=0.0), scale, cap, CAPPED)
    logps = tl.maximum(logits - tl.load(normaliser_ptr + row), -1e30)
    gradient = (tl.load(terms_ptr) + tl.load(terms_ptr + 1) * logps) * tl.exp(logps) + tl.load(terms_ptr + 2)
    gradient += tl.where(columns == tl.load(targets_ptr + row), tl.load(terms_ptr + 3), 0.0)
    if CAPPED:
        gradient *= 1 - (logits / cap) * (logits / cap)
    tl.store(pointers, gradient.to(logits_ptr.dtype.element_ty), mask=inside)


def summarise(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """The `[tokens, 6]` summary, and the `[tokens]` log-sum-exp that the gradient needs."""
    tokens, vocabulary = logits.shape
    summary = logits.new_empty((tokens, 6), dtype=torch.float32)
    normaliser = logits.new_empty(tokens, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _summary_kernel[(tokens,)](
            logits, targets, summary, normaliser, scale, cap or 1.0, vocabulary, bool(cap), _BLOCK, num_warps=_WARPS
        )
    return summary, normaliser


def overwrite_with_gradient(
    logits: Tensor, targets: Tensor, normaliser: Tensor, terms: Tensor, scale: float, cap: float | None
) -> None:
    """`terms` is `[tokens, 4]`, as `softmax._Summarise.backward` makes it."""
    tokens, vocabulary = logits.shape
    with torch.cuda.device_of(logits):
        _gradient_kernel[(tokens, triton.cdiv(vocabulary, _BLOCK))](
            logits, targets, normaliser, terms, scale, cap or 1.0, vocabulary, bool(cap), _BLOCK, num_warps=_WARPS
        )

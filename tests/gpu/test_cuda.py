"""The CUDA kernels against the portable path and plain rows."""

import copy
import math

import numpy as np
import pytest
import torch

from burnish.data.packer import Budget
from burnish.models import tree_attention
from burnish.models.head import Needs
from burnish.models.scorer import Scorer
from burnish.ops import softmax
from tests import tiny
from tests.models import families
from tests.models.test_scorer import ROOMY, check_against_plain_rows
from tests.ops.test_softmax import TRANSFORMS, check_against_formulas
from tests.trainers.runs import assert_same_run, logged, train

pytestmark = pytest.mark.gpu

METHODS = [("SFT", "messages"), ("DPO", "chat_pairs")]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_head_follows_the_formulas(transform, dtype):
    assert softmax.can_run_triton(torch.device("cuda"))
    check_against_formulas(transform, 151_936, dtype, "cuda")


@pytest.mark.parametrize("name", [*families.ON_TREE, *families.ON_ROWS])
def test_fp32_equals_plain_rows(name):
    scorer = check_against_plain_rows(families.build(name).cuda(), tolerance=2e-3)
    assert scorer.uses_tree == (name in families.ON_TREE)


def logps_and_gradient(model, samples, dtype=None):
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        scorer = Scorer(model, ROOMY, exact=False)
        with scorer.forward(samples, Needs()) as scores, torch.autocast("cuda", enabled=False):
            scores.tokens.logps.sum().backward()
    assert scorer.uses_tree
    return scores.tokens.logps.detach().cpu(), tiny.take_gradient(model).cpu()


@pytest.mark.parametrize("name", ["grouped heads", "sliding window", "local and global layers", "learned positions"])
@pytest.mark.parametrize("scale", [1, 25])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_attention_equals_the_portable_path(name, scale, dtype, monkeypatch):
    model, samples = families.build(name), tiny.branching_samples(scale)
    on_gpu = copy.deepcopy(model).cuda()
    expected = logps_and_gradient(model, samples)
    monkeypatch.setattr(tree_attention, "_attend_with_sdpa", None)  # so that only flash attention can pass
    found = logps_and_gradient(on_gpu, samples, dtype)
    assert tiny.relative_error(found[0], expected[0]) < 1e-2
    assert tiny.relative_error(found[1], expected[1]) < 6e-2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_grows_linearly_with_a_pack(dtype):
    model = tiny.model(max_position_embeddings=2**16).to("cuda", dtype).eval()
    scorer = Scorer(model, Budget(2**17, 2**17, 2**17), exact=False)

    def peak(scale):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with scorer.forward(tiny.branching_samples(scale), Needs()) as scores:
            scores.tokens.logps.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(800) < 10 * peak(100)


@pytest.mark.parametrize(("method", "kind"), METHODS)
def test_training_in_fp32_equals_the_cpu(method, kind, model_dir, tmp_path):
    on_cpu = train(method, model_dir, tiny.rows(kind), tmp_path)
    on_gpu = train(method, model_dir, tiny.rows(kind), tmp_path, use_cpu=False, max_tokens_per_pack=70)
    assert on_gpu.model.device.type == "cuda"
    on_gpu.model.cpu()
    assert_same_run(on_gpu, on_cpu, metrics=False, tolerance=2e-3)


@pytest.mark.parametrize(("method", "kind"), METHODS)
@pytest.mark.parametrize("precision", [{"bf16": None}, {"fp16": True}], ids=["default", "fp16"])
def test_mixed_precision_stays_close_to_fp32(method, kind, precision, model_dir, tmp_path):
    options = {"use_cpu": False, "learning_rate": 1e-4}
    full = train(method, model_dir, tiny.rows(kind), tmp_path, **options)
    half = train(method, model_dir, tiny.rows(kind), tmp_path, **options, **precision)
    assert half.accelerator.mixed_precision != "no"
    assert logged(half) == pytest.approx(logged(full), abs=0.03)
    assert method == "SFT" or logged(half)[0] == pytest.approx(math.log(2), abs=1e-4)


def test_running_out_of_real_memory_shrinks_the_packs_and_changes_nothing(tmp_path, caplog):
    folder = tiny.save(tmp_path / "model", intermediate_size=8192)
    rows = [{"input_ids": ids} for ids in np.random.default_rng(0).integers(4, 384, (64, 256)).tolist()]
    options = {"use_cpu": False, "per_device_train_batch_size": 64, "max_tokens_per_pack": 2**14}
    torch.cuda.reset_peak_memory_stats()
    expected = train("SFT", folder, rows, tmp_path, **options)
    room = 0.4 * torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties().total_memory)
    try:
        found = train("SFT", folder, rows, tmp_path, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "did not fit in memory" in caplog.text
    assert_same_run(found, expected, tolerance=2e-3)

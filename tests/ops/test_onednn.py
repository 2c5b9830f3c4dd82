import runpy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.ops import onednn

pytestmark = pytest.mark.skipif(not onednn.HAS_ONEDNN, reason="needs oneDNN")


@pytest.mark.parametrize("beats_mkl", [False, True])
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 3))
def test_transposing_and_multiplying_any_shape_or_slice(beats_mkl, rows, columns, skipped):
    matrix = (torch.arange(rows * (columns + skipped)) % 23).float().view(rows, -1)[:, skipped:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onednn, "_BEATS_MKL", beats_mkl)
        left = onednn.transposed(matrix)
        assert torch.equal(left, matrix.T)
        assert left.is_contiguous() or not beats_mkl
        assert torch.equal(onednn.product(left, matrix.T), matrix.T @ matrix)


@pytest.mark.parametrize("system", ["linux", "win32"])
@pytest.mark.parametrize(
    ("vendor", "instructions", "chosen"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_chosen_only_for_amd_with_avx512(system, vendor, instructions, chosen):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.backends.cpu.get_cpu_capability", lambda: instructions)
        patch.setattr("sys.platform", system)
        if system == "linux":
            patch.setattr("pathlib.Path.read_text", lambda _: f"processor\t: 0\nvendor_id\t: {vendor}\n")
        else:
            patch.setattr("platform.processor", lambda: f"AMD64 Family 25 Model 17 Stepping 1, {vendor}")
        found = runpy.run_path(onednn.__file__)
    assert found["IS_INTEL"] == (vendor == "GenuineIntel")
    assert found["_BEATS_MKL"] == chosen

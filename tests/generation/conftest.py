import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM


@pytest.fixture(autouse=True)
def environment():
    """Connecting to vLLM reads and sets variables."""
    with mock.patch.dict(os.environ):
        os.environ.pop("VLLM_API_KEY", None)
        yield
    torch.set_float32_matmul_precision("highest")  # a colocated engine sets it, which overrides the global default
    for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        backend.fp32_precision = "none"


@pytest.fixture
def model(model_dir):
    return AutoModelForCausalLM.from_pretrained(model_dir)

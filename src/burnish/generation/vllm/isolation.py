"""Keep vLLM's thread-local and global PyTorch state apart from that of training."""

import importlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class EngineStream:
    """The device and stream of all calls into vLLM, on whichever thread makes them.

    vLLM keeps the stream on which it was built. On a thread where none is set, it would create and select another.
    """

    def __init__(self, device: torch.device) -> None:
        importlib.import_module("vllm.utils.torch_utils")  # patches `torch.cuda.set_stream` to track the stream
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream(device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Work inside is ordered after the calling thread's earlier work, and before its later work."""
        caller_stream = self._backend.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        try:
            with self._backend.stream(self._stream):
                yield
        finally:
            caller_stream.wait_stream(self._stream)


@contextmanager
def preserve_process_state(device: torch.device) -> Iterator[None]:
    """Building an engine sets the fp32 matmul precision, limits PyTorch to one thread, and reseeds every RNG."""
    # Restoring the precision afterwards would mix PyTorch's two TF32 interfaces, which makes its getters raise.
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    os.environ["VLLM_FLOAT32_MATMUL_PRECISION"] = "high" if uses_tf32 else "highest"
    thread_count, python_state, numpy_state = torch.get_num_threads(), random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(thread_count)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

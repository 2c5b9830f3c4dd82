"""Start ranks without importing PyTorch for each: one interpreter imports everything, and then forks them."""

import gc
import importlib
import importlib.util
import multiprocessing
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

ON_GPU = torch.cuda.device_count() >= 2
TIMEOUT = 600
# DeepSpeed looks for ninja on the path.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
if not ON_GPU:
    ENVIRONMENT |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_fork_server(modules):
    """Yield `run_ranks(function, arguments, rank_count, environment)`. Each rank starts with `modules` imported."""

    def run_ranks(function, arguments, rank_count, environment):
        exit_codes = server.submit(_run_ranks, function, arguments, rank_count, environment).result()
        assert exit_codes == [0] * rank_count

    # The `forkserver` start method has one server for the whole process, which other tests would inherit.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:
        with mock.patch.dict(os.environ, ENVIRONMENT):
            server.submit(_import_modules, modules).result()
        yield run_ranks


def _import_modules(modules):
    for name in modules:
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    gc.freeze()  # or each rank's first collection would copy every page


def _run_ranks(function, arguments, rank_count, environment):
    context = multiprocessing.get_context("fork" if sys.platform == "linux" and not ON_GPU else "spawn")
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    group |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(rank_count))
    processes = [context.Process(target=function, args=arguments) for _ in range(rank_count)]
    for rank, process in enumerate(processes):
        variables = group | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if rank_count > 1 else {}
        with mock.patch.dict(os.environ, environment | variables):
            process.start()
    for process in processes:
        process.join(TIMEOUT)
        process.kill()
    return [process.exitcode for process in processes]

"""Where workers live: in Ray's actors, or in this process. A worker is a plain object with async methods."""

import asyncio
import copy
import logging
import math
import os
import secrets
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from burnish.background import within
from burnish.cluster.options import ClusterOptions
from burnish.declare import check
from burnish.extras import require
from burnish.signals import exiting_on_sigterm

_MOST_CALLS = 100_000  # at once, on one actor
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_require_ray = partial(require, "ray", extra="cluster", feature="`burnish run`")


class WorkerDied(ChildProcessError):
    """Its process or its node is gone, or the cluster has no room for it."""


class Demand(NamedTuple):
    """Of each worker in a role. None leaves it to the host."""

    workers: int
    cpus: float | None
    gpus: float | None


class Worker(ABC):
    @abstractmethod
    async def call(self, method: str, *arguments: Any) -> Any: ...

    @abstractmethod
    async def watch(self) -> None:
        """Raises `WorkerDied` when it does."""

    @abstractmethod
    def kill(self) -> None: ...

    async def stop(self, patience: float) -> None:
        """Call its `close`, and kill it once that is done or has taken too long."""
        try:
            with suppress(WorkerDied, asyncio.TimeoutError):
                await within(patience, self.call("close"))
        finally:
            self.kill()


class Host(ABC):
    has_own_gpus = False  # whether each worker has a whole GPU to itself

    @abstractmethod
    async def start(self, role: str, factory: Callable[..., Any], *arguments: Any) -> Worker: ...


class LocalHost(Host):
    def __init__(self) -> None:
        self._loading = asyncio.Lock()  # transformers changes global state while it loads a model

    async def start(self, role: str, factory: Callable[..., Any], *arguments: Any) -> Worker:
        async with self._loading:
            return _LocalWorker(await asyncio.to_thread(factory, *arguments))


class _Holder:
    def __init__(self, inner: Any = None) -> None:
        self._inner = inner

    async def call(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._inner, method)(*arguments)

    async def watch(self) -> None:
        await asyncio.Event().wait()


class _LocalWorker(_Holder, Worker):
    def kill(self) -> None:
        self._inner = None


class _Actor(_Holder):
    async def settle(self, folder: str, paths: list[str], variables: Mapping[str, str]) -> None:
        """Before anything heavy is imported."""
        os.environ.update(variables)
        if Path(folder).is_dir():
            os.chdir(folder)
        sys.path += [path for path in paths if path not in sys.path]

    async def build(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._inner = await asyncio.to_thread(factory, *arguments)


class _RayWorker(Worker):
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    async def call(self, method: str, *arguments: Any) -> Any:
        return await _answer(self.actor.call.remote(method, *arguments))

    async def watch(self) -> None:
        await _answer(self.actor.watch.remote())

    def kill(self) -> None:
        sys.modules["ray"].kill(self.actor)


async def _answer(reference: Any) -> Any:
    from ray import exceptions

    try:
        return await reference
    except exceptions.RayTaskError as error:
        raise error.cause from error  # as it was raised there, with the remote traceback as its cause
    except exceptions.RayError as error:
        raise WorkerDied(str(error).strip().splitlines()[0]) from error


class RayHost(Host):
    """Refuses at once `demands`, by role, that the cluster cannot meet. `variables` are set in each worker."""

    def __init__(self, options: ClusterOptions, demands: Mapping[str, Demand], variables: Mapping[str, str]) -> None:
        import ray

        self._timeout, self._variables = options.placement_timeout, variables
        # Ray names processes and their output after the class.
        self._classes: dict[str, Any] = {role: ray.remote(type(f"burnish_{role}", (_Actor,), {})) for role in demands}
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers, gpus = sum(each.workers for each in demands.values()), sum(node.get("GPU", 0) for node in nodes)
        cpu_share = 1 if options.ray_address else math.floor(100 * nodes[0]["CPU"] / workers) / 100
        # Ranks of the trainer cannot share a GPU.
        sharing = math.ceil(workers / gpus) if gpus and options.num_trainers == 1 else 1
        gpu_share = math.floor(100 / sharing) / 100 if gpus else 0
        self._demands = {
            role: Demand(
                count, _whole_above_one(cpu_share) if cpus is None else cpus, gpu_share if own is None else own
            )
            for role, (count, cpus, own) in demands.items()
        }
        self.has_own_gpus = all((each.gpus or 0) >= 1 for each in self._demands.values())
        check_fit(self._demands, nodes, ray.available_resources())

    async def start(self, role: str, factory: Callable[..., Any], *arguments: Any) -> Worker:
        demand = self._demands[role]
        placed = self._classes[role].options(num_cpus=demand.cpus, num_gpus=demand.gpus, max_concurrency=_MOST_CALLS)
        worker = _RayWorker(placed.remote())
        variables = {"OMP_NUM_THREADS": str(max(int(demand.cpus or 1), 1)), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        variables |= {} if demand.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        settings = (str(Path.cwd()), sys.path, variables | dict(self._variables))
        try:
            try:
                await within(self._timeout, _answer(worker.actor.settle.remote(*settings)))
            except asyncio.TimeoutError:
                raise WorkerDied(f"The cluster had no room for a {role} within `placement_timeout`.") from None
            await _answer(worker.actor.build.remote(factory, *arguments))
        except BaseException:
            worker.kill()
            raise
        return worker


def _whole_above_one(amount: float) -> float:
    return math.floor(amount) if amount > 1 else amount


def check_fit(demands: Mapping[str, Demand], nodes: Sequence[Mapping[str, float]], free: Mapping[str, float]) -> None:
    """Place the largest workers first, each on the first node that has room."""
    room = [[node.get("GPU", 0), node.get("CPU", 0)] for node in nodes]
    needs = sorted(
        ((each.gpus or 0, each.cpus or 0) for each in demands.values() for _ in range(each.workers)), reverse=True
    )
    fits = all(sum(each[at] for each in needs) <= free.get(name, 0) + 1e-6 for at, name in enumerate(("GPU", "CPU")))
    for gpus, cpus in needs:
        node = next((each for each in room if each[0] + 1e-6 >= gpus and each[1] + 1e-6 >= cpus), None)
        fits &= node is not None
        if node is not None:
            node[:] = node[0] - gpus, node[1] - cpus
    wanted = " and ".join(
        f"{count} {role}s of {cpus:g} CPUs and {gpus:g} GPUs" for role, (count, cpus, gpus) in demands.items()
    )
    check(
        fits,
        f"The cluster is too small for {wanted}. It has {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs "
        f"free, on {len(nodes)} nodes. Lower `num_explorers` or `num_trainers`, or what each takes.",
    )


@contextmanager
def private_ray() -> Iterator[Any]:
    """Yields Ray. A cluster that is started inside this stays on loopback, needs a token, and reports nothing."""
    defaults = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "GLOO_SOCKET_IFNAME": _LOOPBACK}
    fixed = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with mock.patch.dict(os.environ, defaults | dict(os.environ) | fixed):
        ray = _require_ray()
        if not ray.is_initialized():  # it read the environment when it was imported, which may have been earlier
            ray._raylet.Config.initialize("")
            ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
        # Even with statistics off, the dashboard's process would ask cloud metadata services where it is running.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            _own_process_group() if os.name == "posix" else nullcontext(),
        ):
            yield ray


@contextmanager
def _own_process_group() -> Iterator[None]:
    """For Ray's processes. Its leader kills them all once this block or this process has ended.

    `timeout` sends SIGTERM to the command's whole group, where it would reach Ray before the trainer has saved. And
    left to themselves, Ray's agents outlive a command that is killed.
    """
    with subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, preexec_fn=os.setpgrp) as leader:

        def start(command: list[str], preexec_fn: Callable[[], None], **options: Any) -> Any:
            def prepare() -> None:
                os.setpgid(0, leader.pid)
                preexec_fn()

            return subprocess.Popen(command, preexec_fn=prepare, **options)

        with mock.patch("ray._private.services.ConsolePopen", start):
            yield


@contextmanager
def connected(options: ClusterOptions) -> Iterator[None]:
    """Start or join the cluster. Its actors end with this process, however that ends."""
    if not options.use_ray:
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=_LOOPBACK):
            yield
        return
    with ExitStack() as held:
        held.enter_context(exiting_on_sigterm(even_if_handled=True))  # or Ray's handler would outlast the cluster
        if options.ray_address:
            held.enter_context(_require_ray().init(options.ray_address, logging_level=logging.ERROR))
        else:
            ray = held.enter_context(private_ray())
            held.enter_context(ray.init("local", include_dashboard=False, logging_level=logging.ERROR))
        with exiting_on_sigterm(even_if_handled=True):  # in place of Ray's, which could not be held back to save
            yield


class Shared:
    """A copy of a large value, which travels by reference: through Ray's object store if there is one."""

    def __init__(self, value: Any) -> None:
        ray = sys.modules.get("ray")
        self._is_stored = ray is not None and ray.is_initialized()
        self._held = ray.put(value) if ray and self._is_stored else copy.deepcopy(value)

    def get(self) -> Any:
        if not self._is_stored:
            return self._held
        import ray

        try:
            return self._held.future().result()
        except ray.exceptions.RayError as error:
            raise ConnectionError("The process that held a value is gone.") from error

"""Weights for a server, through vLLM's own NCCL engine."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch import Tensor

from burnish.generation.vllm.client import Client, ServerError

Weights = Callable[[], Iterator[tuple[str, Tensor]]]


class Broadcaster:
    """Every rank gathers the weights, and the first sends them.

    vLLM's engine calls back the methods of its `VLLMWeightSyncClient` protocol. Its own client sends no API key.
    """

    def __init__(self, client: Client, weights: Weights, rank: int, port: int) -> None:
        self._client, self._weights, self._rank, self._port = client, weights, rank, port
        self._engine: Any = None
        self._version: str | None = None

    def send(self, version: str) -> None:
        self._version = version
        try:
            self._engine = self._engine or self._join()
            self._engine.send_weights()
        except BaseException:
            self.close()  # a broken broadcast leaves the group unusable
            raise

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.shutdown()

    def _join(self) -> Any:
        from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
        from vllm.utils.network_utils import get_ip

        weights = self._weights

        class Source(WeightSource):
            @cached_property
            def metadata(self) -> list[Any]:
                return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in weights()]

            def iter_full(self) -> Iterator[tuple[str, Tensor]]:
                return weights()

        workers = self._client.get("/get_world_size")["world_size"]
        group = NCCLTrainerInitInfo(
            rank=self._rank, master_address=get_ip(), master_port=self._port, world_size=1 + workers
        )
        return NCCLTrainerWeightTransferEngine.trainer_init(group, client=self, source=Source())

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._client.post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        try:
            self._client.post("/start_weight_update")
        except ServerError:
            # An earlier run may have left an update open. Finishing ends it even if that fails for missing weights.
            with suppress(ServerError):
                self._client.post("/finish_weight_update")
            self._client.post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        try:
            self._client.post("/update_weights", {"update_info": update_info})
        except Exception:
            # This runs beside the broadcast, which would wait for ever for a server that has stopped receiving.
            if group := self._engine and self._engine.model_update_group:
                group.destroy()
            raise

    def finish_weight_update(self) -> None:
        self._client.post("/finish_weight_update", {"weight_version": self._version})

"""Replay a decoding step as a CUDA graph, so that its time is the GPU's and not Python's."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from burnish.generation.decode import Reads
from burnish.generation.prefixes import SCRATCH_SLOT
from burnish.generation.scheduler import Level

logger = logging.getLogger(__name__)

# From `[2, rows]` tokens and positions, and the levels to read, to `[rows, vocabulary]` logits.
Forward = Callable[[Tensor, list[Reads]], Tensor]

_FILLERS = Reads(rows=-1, slots=SCRATCH_SLOT, starts=0, lengths=0)  # type: ignore[arg-type]
_FREE_ROWS = 64  # up to here a step's time is that of reading the weights, so idle rows cost nothing


class Decoder:
    """Runs each step as it comes."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._levels: list[Reads] = []

    def plan(self, levels: Sequence[Level]) -> None:
        self._levels = [Reads(*(torch.from_numpy(each).to(self._device) for each in level)) for level in levels]

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._forward(inputs.to(self._device), self._levels)

    def forget(self) -> None:
        """Call this when tensors that a step reads have moved."""


class _Graph:
    """A step with room to spare in each dimension. Rows that pad it write and read the scratch slot."""

    def __init__(self, shapes: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        self.shapes = shapes
        self.inputs = torch.zeros(2, shapes[0][0], dtype=torch.long, device=device)
        sizes = ([(runs, rows), (runs, keys), (runs,), (runs,)] for runs, rows, keys in shapes)
        self.levels = [Reads(*map(self.inputs.new_zeros, each)) for each in sizes]
        self.replay: Callable[[], Tensor] | None = None

    def suits(self, shapes: Sequence[tuple[int, int, int]]) -> bool:
        roomy = len(shapes) <= len(self.shapes) and np.all(np.array(shapes) <= self.shapes[: len(shapes)])
        return bool(roomy) and self.shapes[0][0] <= max(_FREE_ROWS, 3 * shapes[0][0])

    def load(self, levels: Sequence[Level]) -> None:
        self.inputs.zero_()
        for buffers in self.levels:
            for buffer, filler in zip(buffers, _FILLERS, strict=True):
                buffer.fill_(filler)
        for buffers, level in zip(self.levels, levels, strict=False):
            for buffer, values in zip(buffers, level, strict=True):
                buffer[tuple(map(slice, values.shape))].copy_(torch.from_numpy(values))


class GraphDecoder(Decoder):
    """Captures a step when none so far suits the plan. A model that cannot be captured runs as it comes."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        super().__init__(forward, device)
        self._graphs: list[_Graph] = []  # the one in use is the last
        self._capturable = True

    def plan(self, levels: Sequence[Level]) -> None:
        if not self._capturable:
            self.forget()  # or steps would go on reading the last graph's plan
            super().plan(levels)
            return
        shapes = [(*level.rows.shape, level.slots.shape[1]) for level in levels]
        graph = next((graph for graph in reversed(self._graphs) if graph.suits(shapes)), None)
        if graph is None:
            rounded = 2 ** np.ceil(np.log2(np.array(shapes) * [1, 1, 2])).astype(int)
            graph = _Graph(rounded.tolist(), self._device)
        self._graphs = [*(each for each in self._graphs[-7:] if each is not graph), graph]
        graph.load(levels)

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._graphs:
            return super().__call__(inputs)
        graph, rows = self._graphs[-1], inputs.shape[1]
        graph.inputs[:, :rows].copy_(inputs)
        if graph.replay is None:
            step = partial(self._forward, graph.inputs, graph.levels)
            graph.replay = _capture(step) if self._capturable else None
            self._capturable = graph.replay is not None
            graph.replay = graph.replay or step
        return graph.replay()[:rows]

    def forget(self) -> None:
        self._graphs.clear()


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
    step()  # compiles kernels; a step writes the same keys each time that it runs
    mode = torch.cuda.get_sync_debug_mode()
    try:
        torch.cuda.set_sync_debug_mode("error")
        step()
    except RuntimeError as error:
        logger.warning("Decoding runs without CUDA graphs, which is slower: %s", error)
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog and those of tools, may use the GPU meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay

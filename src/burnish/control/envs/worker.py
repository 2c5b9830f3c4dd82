"""What wraps each copy of an environment, in this process or in a worker."""

import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium

from burnish.control.processes import SECONDS_TO_CLOSE, follow_parent, outlast
from burnish.control.spaces import MASK


class WorkerError(RuntimeError):
    """An environment has failed in another process."""


class Replayable(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Seeds every episode, so that its seed and its actions are enough to play it again."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.episode_seed = 0
        self.idle_steps = 0  # to wait after a reset, so that replays of different lengths end together
        self._masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.episode_seed = (1103515245 * self.episode_seed + 12345) % 2**31 if seed is None else seed
        observation, info = self.env.reset(seed=self.episode_seed, options=options)
        self._first = observation, {**info, MASK: self._masks()} if self._masks else info
        return self._first

    def step(self, action: Any) -> Any:
        if self.idle_steps:
            self.idle_steps -= 1
            return self._first[0], 0.0, False, False, self._first[1]
        result = self.env.step(action)
        return (*result[:4], {**result[4], MASK: self._masks()}) if self._masks else result


@contextmanager
def _as_text() -> Iterator[None]:
    """An exception that cannot be pickled would never reach the parent, which would wait for it for ever."""
    try:
        yield
    except Exception:
        raise WorkerError(f"An environment failed in its worker.\n\n{traceback.format_exc()}") from None


class InWorker(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, build: Callable[[], Any], parent: int) -> None:
        if os.getpid() != parent:  # which makes a copy too, for its spaces
            follow_parent(SECONDS_TO_CLOSE)
        super().__init__(build())

    def shield(self, shielded: bool) -> None:
        if shielded:
            outlast(signal.SIGTERM)
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with _as_text():
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        with _as_text():
            return self.env.step(action)

"""The manager of simulators, and the batch of them that it lends."""

import importlib
import itertools
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from burnish.control.options import taken
from burnish.declare import check
from burnish.extras import require
from burnish.skills.options import SimulatorOptions
from burnish.skills.simulators.plant import Blueprint, Interface
from burnish.skills.simulators.sessions import InProcess, InSubprocess, Lost, OnRay, Session, SimulatorError
from burnish.terminal import printable

logger = logging.getLogger(__name__)

_SESSIONS = {"here": InProcess, "subprocess": InSubprocess, "ray": OnRay}
_SHORTEST_REST = 0.5  # seconds before a place that has failed is tried again


def _answers(sessions: Iterable[Session], seconds: float) -> Iterator[Any]:
    """Each one's result, or its `Lost`. Only an answer restarts the clock, so many hung ones cost one timeout."""
    deadline = time.monotonic() + seconds
    for session in sessions:
        try:
            started = time.monotonic()
            answer = session.receive(max(deadline - started, 0.01))
            deadline += time.monotonic() - started
        except Lost as lost:
            session.close(gently=False)
            answer = lost
        yield answer


class Simulator:
    """Starts copies of an environment as they are needed, keeps idle ones, and replaces those that die or hang.

    `source` is an id, a `module:factory` path, a factory, or one or more addresses such as `grpc://host:50051`.
    `options` are those of `SimulatorOptions`, and any others go to the environment. Copies end with the call of the
    agent that needed them, unless that is inside a `with` block of the simulator.
    """

    def __init__(self, source: Any, *, wrappers: Sequence[Any] = (), **options: Any) -> None:
        own = taken(SimulatorOptions, options)
        self.options = SimulatorOptions(**own)
        self._blueprint: Blueprint | None = None
        if isinstance(source, list | tuple) or (isinstance(source, str) and "://" in source):
            self._places = [source] if isinstance(source, str) else list(source)
            check(bool(self._places), "The list of addresses is empty.")
            check(not (wrappers or options or "where" in own), "A remote simulator is set up where it is served.")
            for address in self._places:
                self._remote().split_address(address)
        else:
            self._places = [self.options.where]
            self._blueprint = Blueprint(source, wrappers, options.pop("env_kwargs", {}) | options)
        self._described: dict[str, Any] | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._idle: list[Session] = []
        self._resting = dict.fromkeys(self._places, 0.0)  # until when
        self._users, self._turns, self._cluster = 0, itertools.count(), ExitStack()
        self._failing: set[str] = set()
        self.last_loss = ""

    def __getstate__(self) -> Any:
        return {name: vars(self)[name] for name in ("options", "_blueprint", "_places", "_described")}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __enter__(self) -> "Simulator":
        self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users:
            with self._cluster:
                while self._idle:
                    self._idle.pop().close(gently=True)

    @property
    def is_here(self) -> bool:
        return self._places == ["here"]

    @property
    def is_on_this_machine(self) -> bool:
        return self._places in (["here"], ["subprocess"])

    @property
    def interface(self) -> Interface:
        if self._described is None:
            with Batch(self, 1) as batch:
                batch.available([0])
        assert self._described is not None
        return Interface.from_json(self._described)

    @staticmethod
    def _remote() -> Any:
        require("grpc", extra="skills", feature="A remote simulator", package="grpcio")
        return importlib.import_module("burnish.skills.simulators.remote")

    def _open(self, place: str) -> Session:
        if self._blueprint is None:
            return self._remote().Remote(place, self.options)
        if place == "ray" and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            require("ray", extra="cluster", feature='`where="ray"`')
            from burnish.cluster.hosts import connected
            from burnish.cluster.options import ClusterOptions

            self._cluster.enter_context(connected(ClusterOptions(ray_address=self.options.ray_address)))
        return _SESSIONS[place](self._blueprint)

    def take(self, count: int) -> list[Session]:
        """That many copies, or as many as can be had now."""
        while len(self._idle) < count:
            if not (awake := [place for place, until in self._resting.items() if until <= time.monotonic()]):
                break
            self._start([awake[next(self._turns) % len(awake)] for _ in range(count - len(self._idle))])
        taken, self._idle = self._idle[:count], self._idle[count:]
        return taken

    def _start(self, places: Sequence[str]) -> None:
        began, sessions, ready = time.monotonic(), [], []
        try:
            for place in places:
                sessions.append(self._open(place))
                sessions[-1].send("describe")
            answers = _answers(sessions, self.options.start_timeout)
            for place, session, answer in zip(places, sessions, answers, strict=True):
                if isinstance(answer, Lost):
                    self.note_loss(f"No simulator could be started ({place}). {answer}", quietly=place in self._failing)
                    self._failing.add(place)
                    # A place that is slow to fail must not take most of the time.
                    self._resting[place] = time.monotonic() + max(_SHORTEST_REST, 10 * (time.monotonic() - began))
                    continue
                self._described = self._described or answer
                if answer != self._described:
                    raise SimulatorError(f"A simulator ({place}) has the spaces {answer}, not {self._described}.")
                ready.append(session)
                self._failing.discard(place)
        except BaseException:
            for session in sessions:
                session.close(gently=False)
            raise
        self._idle += ready

    def give_back(self, sessions: Iterable[Session]) -> None:
        self._idle += sessions

    def wake(self) -> None:
        """Let every place be tried again."""
        self._resting = dict.fromkeys(self._places, 0.0)

    def note_loss(self, message: str, quietly: bool = False) -> None:
        self.last_loss = printable(message)
        if not quietly:
            logger.warning("%s", self.last_loss)


class Batch:
    """A fixed number of slots, each with a simulator or empty. A call gives None for a slot whose simulator is lost."""

    def __init__(self, simulator: Simulator, width: int) -> None:
        self._simulator, self.width = simulator.__enter__(), width
        self._sessions: dict[int, Any] = {}
        self._losses = [0] * width  # in a row
        self._has_stepped: set[int] = set()
        self._is_here, self._is_settled = simulator.is_here, True

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        sessions, self._sessions = self._sessions.values(), {}
        if self._is_settled:
            self._simulator.give_back(sessions)
        else:  # an answer may still be on its way
            for session in sessions:
                session.close(gently=False)
        self._simulator.__exit__()

    def available(self, slots: Sequence[int]) -> list[int]:
        """Those that have a simulator, after filling what can be. It waits only if the whole batch has none."""
        simulator = self._simulator
        deadline = time.monotonic() + simulator.options.start_timeout
        while empty := [slot for slot in slots if slot not in self._sessions]:
            self._sessions.update(zip(empty, simulator.take(len(empty)), strict=False))
            if self._sessions:
                break
            if time.monotonic() + _SHORTEST_REST > deadline:
                simulator.wake()
                raise SimulatorError(f"{simulator.last_loss} Gave up after `start_timeout`.")
            time.sleep(_SHORTEST_REST)
            simulator.wake()
        return [slot for slot in slots if slot in self._sessions]

    def reset(self, slots: Sequence[int], seeds_and_scenarios: Sequence[tuple[int, dict[str, Any]]]) -> list[Any]:
        for slot in self._has_stepped.intersection(slots):  # its last episode was played to the end
            self._losses[slot] = 0
        return self._call("reset", slots, seeds_and_scenarios)

    def step(self, slots: Sequence[int], actions: Sequence[Any]) -> list[Any]:
        if self._is_here:
            return [self._sessions[slot].plant.step(action) for slot, action in zip(slots, actions, strict=True)]
        self._has_stepped.update(slots)
        return self._call("step", slots, [(action,) for action in actions])

    def _call(self, method: str, slots: Sequence[int], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        sessions, options = [self._sessions[slot] for slot in slots], self._simulator.options
        self._is_settled = False
        for session, each in zip(sessions, arguments, strict=True):
            session.send(method, *each)
        answers = list(_answers(sessions, options.timeout))
        for slot, answer in zip(slots, answers, strict=True):
            if isinstance(answer, Lost):
                del self._sessions[slot]
                self._has_stepped.discard(slot)
                self._losses[slot] += 1
                self._simulator.note_loss(f"A simulator was lost, and its episode with it. {answer}")
        self._is_settled = True
        if max(self._losses) > options.max_losses:
            raise SimulatorError(f"{self._simulator.last_loss} That is more than `max_losses` in a row.")
        return [None if isinstance(answer, Lost) else answer for answer in answers]

"""A line to one copy of a simulator. A call is sent first and answered later, so that copies work side by side."""

import signal
import sys
from contextlib import closing, suppress
from typing import Any

from burnish.control.processes import SECONDS_TO_CLOSE, outlast
from burnish.skills.processes import Child, Failure
from burnish.skills.simulators.plant import Blueprint


class SimulatorError(RuntimeError):
    """A simulator has raised an error or refused a call, or none can be kept running."""


class Lost(ConnectionError):
    """A copy has died or hung, or cannot be reached. Another can take its place."""


class Session:
    def send(self, method: str, *arguments: Any) -> None:
        """Call a method of the `Plant`."""
        raise NotImplementedError

    def receive(self, seconds: float) -> Any:
        """Its result. Raises `Lost` or `SimulatorError`."""
        raise NotImplementedError

    def close(self, gently: bool) -> None:
        raise NotImplementedError


class InProcess(Session):
    def __init__(self, blueprint: Blueprint) -> None:
        self.plant = blueprint()

    def send(self, method: str, *arguments: Any) -> None:
        self._result = getattr(self.plant, method)(*arguments)

    def receive(self, seconds: float) -> Any:
        return self._result

    def close(self, gently: bool) -> None:
        self.plant.close()


def _serve(connection: Any, blueprint: Blueprint) -> None:
    outlast(signal.SIGTERM)
    with closing(blueprint()) as plant:
        while True:
            try:
                method, arguments = connection.recv()
            except EOFError:
                return
            connection.send(getattr(plant, method)(*arguments))


class InSubprocess(Session):
    def __init__(self, blueprint: Blueprint) -> None:
        self._child = Child(_serve, blueprint, patience=SECONDS_TO_CLOSE)

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # `receive` will tell
            self._child.connection.send((method, arguments))

    def receive(self, seconds: float) -> Any:
        try:
            answered = self._child.connection.poll(seconds)
            result = self._child.connection.recv() if answered else None
        except (EOFError, OSError):
            raise Lost("Its process has died.") from None
        if not answered:
            raise Lost("It did not answer in time.")
        if isinstance(result, Failure):
            raise SimulatorError(f"A simulator failed in its process.\n\n{result.traceback}")
        return result

    def close(self, gently: bool) -> None:
        self._child.end(SECONDS_TO_CLOSE * gently)


class _Hosted:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._plant = blueprint, None

    def call(self, method: str, *arguments: Any) -> Any:
        # An error in the constructor would look like the actor's death.
        self._plant = self._plant or self._blueprint()  # type: ignore[assignment]
        return getattr(self._plant, method)(*arguments)


class OnRay(Session):
    """Ray must be connected already."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._ray = sys.modules["ray"]
        self._actor = self._ray.remote(_Hosted).remote(blueprint)

    def send(self, method: str, *arguments: Any) -> None:
        self._answer = self._actor.call.remote(method, *arguments)

    def receive(self, seconds: float) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(self._answer, timeout=seconds)
        except errors.RayTaskError as error:
            raise SimulatorError(f"A simulator failed in its actor.\n\n{error}") from None
        except errors.RayError as error:
            raise Lost(str(error).strip().partition("\n")[0]) from None

    def close(self, gently: bool) -> None:
        if gently:
            with suppress(Lost, SimulatorError):
                self.send("close")
                self.receive(SECONDS_TO_CLOSE)
        self._ray.kill(self._actor)

"""Run an agent's lessons, each after those that it needs, and independent ones side by side."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import Any, NamedTuple, TypeAlias

from burnish.control.algorithms.learner import Progress
from burnish.control.envs.worker import WorkerError
from burnish.control.monitor import Log, monitor
from burnish.control.options import AgentOptions
from burnish.signals import exiting_on_sigterm
from burnish.skills import learning
from burnish.skills.blame import Blame, SkillError
from burnish.skills.fingerprints import PYTHON
from burnish.skills.lesson import Lesson
from burnish.skills.processes import Child, Failure
from burnish.skills.simulators.manager import Simulator
from burnish.skills.syllabus import INTERRUPTED, MISSING, STALE, TRAINED, UNTRAINED, Syllabus, learners
from burnish.skills.validation import validate

Callback: TypeAlias = Callable[[str, dict[str, Any]], object]

_SECONDS_TO_SAVE = 20


class _Running(NamedTuple):
    name: str
    child: Child
    log: Log
    resources: ExitStack


def _teach_elsewhere(connection: Any, lesson: Lesson) -> None:
    learning.teach(lesson, connection.send)
    connection.send(None)


def _stop(child: Child) -> None:
    """If it is still training, it saves first. Its last metrics are read, as it would fail to send them."""
    try:
        child.process.terminate()
        with suppress(EOFError, OSError):
            while child.connection.poll(_SECONDS_TO_SAVE):
                child.connection.recv()
    finally:
        child.end()


class Training:
    """With `again`, the parts in `names` start from scratch. Whatever can be refused is, before anything is written."""

    def __init__(
        self, syllabus: Syllabus, simulator: Simulator, names: Sequence[str], again: bool, callbacks: Sequence[Callback]
    ) -> None:
        self._syllabus, self._simulator, self._callbacks = syllabus, simulator, callbacks
        scope = syllabus.closure(map(syllabus.lesson_of, names)) if names else syllabus.order
        self._again = {syllabus.lesson_of(name) for name in names} if again else set()
        self._kept = {lesson: self._frozen_members(lesson, names) for lesson in self._again}
        syllabus.refuse([name for name in scope if name not in self._again], MISSING, STALE)
        self._waiting = [name for name in scope if name in self._again or syllabus.status(name) != TRAINED]
        self._code = {name: syllabus.code_of(name) for name in self._waiting}  # before running it changes any state
        self._teams = validate(syllabus.design, simulator, syllabus.scenarios)
        for name in self._waiting:
            with Blame(str(syllabus.lessons[name].part)):
                syllabus.ledger.check_outputs(name)
                if name not in self._again and name not in syllabus.ledger.lessons:
                    syllabus.ledger.check_free(name)
                learning.untrained(self._lesson(name, with_frozen=False))  # the algorithm may refuse these spaces

    def _members(self, lesson: str) -> list[str]:
        return [each.name for each in learners(self._syllabus.lessons[lesson])]

    def _frozen_members(self, lesson: str, names: Sequence[str]) -> list[str]:
        syllabus = self._syllabus
        kept = [] if lesson in names else [each for each in self._members(lesson) if each not in names]
        if kept:
            syllabus.refuse([lesson], UNTRAINED, MISSING, INTERRUPTED)
            if any(not each.endswith(tuple(f"`{name}`" for name in names)) for each in syllabus.changes(lesson)):
                syllabus.refuse([lesson], STALE)
        return kept

    def _lesson(self, name: str, with_frozen: bool = True) -> Lesson:
        syllabus, entry = self._syllabus, self._syllabus.ledger.lessons.get(name, {})
        place, (options, algorithm_options) = syllabus.lessons[name], syllabus.options(name)
        kept = self._kept[name] if name in self._again else entry.get("kept", ())
        teams = {skill: self._teams[skill] for skill in self._members(name) if skill not in kept}
        return Lesson(
            name,
            syllabus.design,
            self._simulator,
            syllabus.curriculum(place),
            options,
            algorithm_options,
            learning.with_state(teams) if options.algorithm == "mappo" else teams,
            syllabus.sources(each for each in syllabus.skills(place) if with_frozen and each not in teams),
            syllabus.ledger.run(name),
        )

    def _enter(self, name: str) -> Lesson:
        """Leaves a checkpoint and an entry, so that a new lesson and an interrupted one go on alike."""
        syllabus, ledger = self._syllabus, self._syllabus.ledger
        if name in self._again or name not in ledger.lessons:
            lesson = self._lesson(name, with_frozen=False)
            trainer = learning.untrained(lesson)
            basis = self._code[name] | syllabus.weights_under(name)
            entry = {"trains": list(lesson.teams), "python": PYTHON, "basis": basis}
            # A kill between two steps must not pair an old entry with a new run, or make a new lesson look missing.
            if name in self._again:
                ledger.note(name, kept=ledger.set_aside(name, self._kept[name]), **entry)
                trainer.save(lesson.folder)
            else:
                trainer.save(lesson.folder, overwrite=True)
                ledger.note(name, kept={}, **entry)
        elif not syllabus.weights_under(name).items() <= ledger.lessons[name]["basis"].items():
            syllabus.refuse([name], STALE)  # a child has just trained on
        return self._lesson(name)

    def _logger(self, lesson: Lesson, resources: ExitStack) -> Log:
        quiet = AgentOptions(disable_tqdm=lesson.algorithm_options.get("disable_tqdm", False))
        if not quiet.disable_tqdm:
            print(f"Training `{lesson.name}`", file=sys.stderr)
        progress = Progress(self._syllabus.ledger.steps(lesson.name), lesson.options.steps)
        show = resources.enter_context(monitor(quiet, lesson.name, progress))

        def log(metrics: Mapping[str, Any]) -> None:
            show(metrics)
            for callback in self._callbacks:
                callback(lesson.name, dict(metrics))

        return log

    def run(self, workers: int) -> None:
        syllabus, waiting, running = self._syllabus, self._waiting, dict[Any, _Running]()
        with exiting_on_sigterm(), ExitStack() as everything:
            while waiting or running:
                unfinished = {*waiting, *(each.name for each in running.values())}
                ready = [
                    name for name in waiting if unfinished & {*syllabus.lessons_for(syllabus.lessons[name])} == {name}
                ]
                stays_here = not running and min(workers, len(ready)) == 1
                for name in ready[: workers - len(running)]:
                    waiting.remove(name)
                    lesson, resources = self._enter(name), everything.enter_context(ExitStack())
                    log = self._logger(lesson, resources)
                    if stays_here:
                        with resources:
                            learning.teach(lesson, log)
                    else:
                        child = Child(_teach_elsewhere, lesson)
                        resources.callback(_stop, child)
                        running[child.connection] = _Running(name, child, log, resources)
                for connection in wait(running) if running else ():
                    if self._has_finished(running[connection]):
                        running.pop(connection).resources.close()

    def _has_finished(self, lesson: _Running) -> bool:
        try:
            message = lesson.child.connection.recv()
        except EOFError:
            raise WorkerError(
                f"The process that trained `{lesson.name}` has died. `train` goes on from its checkpoint."
            ) from None
        if isinstance(message, Failure):
            raise SkillError(message.message) from WorkerError(message.traceback)
        if message is not None:
            lesson.log(message)
        return message is None

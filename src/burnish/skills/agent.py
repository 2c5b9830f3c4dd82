"""An agent: its parts, its simulator and its folder."""

import importlib
import logging
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from burnish.control.options import check_counts
from burnish.declare import check
from burnish.skills import exported, fingerprints, records
from burnish.skills.design import Design
from burnish.skills.ledger import Ledger, get_directory
from burnish.skills.parts import Part
from burnish.skills.player import Player
from burnish.skills.report import Report
from burnish.skills.runner import EVALUATION, Runner, Ticket
from burnish.skills.scenarios import as_curriculum
from burnish.skills.sensors import Perceptor, Sensor
from burnish.skills.simulators.manager import Batch, Simulator
from burnish.skills.simulators.plant import Interface
from burnish.skills.syllabus import INTERRUPTED, MISSING, STALE, UNTRAINED, Syllabus, check_option_names
from burnish.skills.teachers import as_teacher, check_teacher
from burnish.skills.validation import validate

logger = logging.getLogger(__name__)


class Agent:
    """`simulator` is a `Simulator`, or what one takes. `scenarios` and `options` are the defaults for every part.

    All that it has learned is in `output_dir`, so an agent that is made again with that folder goes on from there.
    Making one starts nothing and reads nothing.
    """

    def __init__(
        self,
        simulator: Any,
        root: Part,
        *,
        sensors: Sequence[Sensor | str] = (),
        perceptors: Sequence[Perceptor] = (),
        scenarios: Any = None,
        output_dir: str | Path | None = None,
        **options: Any,
    ) -> None:
        check_option_names(options)
        named = not isinstance(sensors, str) and all(isinstance(each, Sensor | str) for each in sensors)
        check(named, "`sensors` must be a list, each item a `Sensor` or a name.")
        check(all(isinstance(each, Perceptor) for each in perceptors), "`perceptors` must be a list of `Perceptor`.")
        self.simulator = simulator if isinstance(simulator, Simulator) else Simulator(simulator)
        self.root, self.sensors, self.perceptors, self.options = root, list(sensors), list(perceptors), options
        self.curriculum, self.output_dir = as_curriculum(scenarios), None if output_dir is None else Path(output_dir)
        self._same: dict[str, str] = {}

    @contextmanager
    def _open(self, simulates: bool = False, writes: bool = False) -> Iterator[Syllabus]:
        """Unless it `simulates`, the simulator is started only if the folder does not have its spaces."""
        with self.simulator, ExitStack() as stack:
            folder = self.output_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if writes:
                check(self.output_dir is not None, "The agent needs an `output_dir`, to keep what it learns.")
                stack.enter_context(get_directory(folder).lock())
            ledger = Ledger(folder)
            if simulates or ledger.spaces is None:
                ledger.spaces = self.simulator.interface.to_json()
            design = Design(self.root, self.sensors, self.perceptors, Interface.from_json(ledger.spaces))
            syllabus = Syllabus(design, ledger, self.curriculum, self.options, self._same)

            def prints() -> list[str]:
                found = [self.behaviour(design), *map(syllabus.code_of, syllabus.lessons)]
                return [each[name] for each in found for name in sorted(each)]

            before = prints()
            try:
                yield syllabus
            finally:
                # Code that alters a value as it runs, such as a list of its calls, is still the same code.
                self._same.update(zip(prints(), before, strict=True))

    def behaviour(self, design: Design) -> dict[str, str]:
        """Fingerprints of the code that it acts by."""
        prints = fingerprints.of_sensing(design) | fingerprints.of_behaviour(design, design.everywhere)
        return {name: self._same.get(each, each) for name, each in prints.items()}

    def validate(self) -> None:
        """Raise a `SkillError` if a part is at fault. `train` does this first."""
        with self._open(simulates=True) as syllabus:
            validate(syllabus.design, self.simulator, self.curriculum)

    def status(self) -> dict[str, str]:
        """For each learned part, in the order of training: untrained, interrupted, trained, stale or missing."""
        with self._open() as syllabus:
            return {name: syllabus.status(name) for name in syllabus.order}

    def train(
        self, *names: str, workers: int | None = None, callbacks: Sequence[Callable[..., object]] = ()
    ) -> "Agent":
        """Train what is untrained or interrupted: all of it, or these parts and what they need.

        Up to `workers` independent parts train at once, each in a process. A callback gets a part's name and each line
        of its metrics.
        """
        return self._train(names, False, workers, callbacks)

    def retrain(
        self, *names: str, workers: int | None = None, callbacks: Sequence[Callable[..., object]] = ()
    ) -> "Agent":
        """Train these from scratch while all others stay frozen. Their old runs move to `output_dir/replaced`."""
        check(bool(names), "Name the parts to train again.")
        return self._train(names, True, workers, callbacks)

    def _train(self, names: Sequence[str], again: bool, workers: int | None, callbacks: Sequence[Any]) -> "Agent":
        check_counts(workers=1 if workers is None else workers)
        check(
            workers in (None, 1) or self.simulator.options.where != "ray",
            "With simulators on Ray, `workers` must be 1.",
        )
        with self._open(simulates=True, writes=True) as syllabus:
            training = _with_torch("training").Training(syllabus, self.simulator, names, again, callbacks)
            training.run(workers or self._workers())
        for complaint in syllabus.complaints(syllabus.order, [STALE]):
            logger.warning("%s", complaint)
        return self

    def _workers(self) -> int:
        """Servers and clusters have limits of their own, and some code cannot be sent to another process."""
        try:
            cloudpickle.dumps((self.root, self.perceptors, self.curriculum, self.simulator, self.options))
        except (TypeError, pickle.PicklingError):
            return 1
        return (os.cpu_count() or 1) if self.simulator.is_on_this_machine else 1

    def accept(self, *names: str) -> "Agent":
        """Keep these stale parts as they are, and count them as trained against the agent as it now is."""
        check(bool(names), "Name the parts to accept.")
        with self._open(writes=True) as syllabus:
            lessons = list(map(syllabus.lesson_of, names))
            syllabus.refuse(syllabus.closure(lessons), UNTRAINED, MISSING)
            for name in lessons:
                basis = syllabus.code_of(name) | syllabus.weights_under(name)
                syllabus.ledger.note(name, basis=basis, python=fingerprints.PYTHON)
        return self

    def evaluate(
        self,
        name: str | None = None,
        *,
        episodes: int = 20,
        scenarios: Any = None,
        teacher: Any = None,
        seed: int = 0,
        traces: int = 4,
        max_steps: int = records.KEPT_STEPS,
        num_envs: int = 16,
    ) -> Report:
        """Play `episodes` that training has not seen in each scenario, with the best actions.

        It is of the whole agent, or of the part `name`, with that part's scenarios and teacher unless others are given.
        """
        check_counts(episodes=episodes, max_steps=max_steps, num_envs=num_envs)
        check_counts(0, seed=seed, traces=traces)
        if teacher is not None:
            check_teacher(teacher := as_teacher(teacher))
        with self._open(simulates=True) as syllabus:
            design, place = syllabus.design, syllabus.design.place(name)
            check(not place.agents, f"{place.part} acts only with its team. Evaluate that.")
            brains, notes = self._brains(syllabus, name)
            chosen = (syllabus.curriculum(place) if scenarios is None else as_curriculum(scenarios)).scenarios
            keys = {scenario: (EVALUATION, seed, zlib.crc32(scenario.name.encode())) for scenario in chosen}
            tickets = [Ticket(scenario, (*key, index)) for scenario, key in keys.items() for index in range(episodes)]
            with Batch(self.simulator, min(num_envs, len(tickets))) as batch:
                played = Runner(design, place, brains, batch, teacher).play(tickets, max_steps)
                found = {episode.ticket: episode.record for episode in played}
        groups = records.by_scenario([found[ticket] for ticket in tickets])
        return Report(place.name, {key: records.summary(own, traces) for key, own in groups.items()}, notes)

    def _brains(self, syllabus: Syllabus, name: str | None) -> tuple[dict[str, Any], list[str]]:
        """With a warning for each part that is not as training would leave it."""
        place = syllabus.design.place(name)
        lessons = syllabus.lessons_for(place)
        syllabus.refuse(lessons, UNTRAINED, MISSING)
        notes = syllabus.complaints(lessons, [STALE, INTERRUPTED])
        for note in notes:
            logger.warning("%s", note)
        sources = syllabus.sources(syllabus.skills(place))
        return _with_torch("brains").brains(sources, self.options.get("device", "auto")) if sources else {}, notes

    def player(self) -> Player:
        """The agent as it is now, to act on observations that you give it."""
        with self._open() as syllabus:
            syllabus.refuse(syllabus.order, STALE, INTERRUPTED)
            return Player(syllabus.design, self._brains(syllabus, None)[0])

    def export(self, folder: str | Path, *, code: str | None = None, overwrite: bool = False) -> Path:
        """Write a manifest, and an ONNX graph for each learned skill, for `load`.

        `code` is `module:name` of this agent, or of a function that makes it, which `load` may be allowed to import.
        """
        exported.check_free(folder := Path(folder), overwrite)
        check(code is None or (isinstance(code, str) and ":" in code), "`code` must be text, as in `my_plant:agent`.")
        with self._open() as syllabus:
            syllabus.refuse(syllabus.order, UNTRAINED, MISSING, STALE, INTERRUPTED)
            design = syllabus.design
            record = exported.structure(design) | {"code": code, "fingerprints": self.behaviour(design)}
            brains = _with_torch("brains").brains(syllabus.sources(syllabus.skills(design.root)), "cpu")
            exported.write(folder, record, brains)
        return folder


def _with_torch(module: str) -> Any:
    return importlib.import_module(f"burnish.skills.{module}")

"""What an agent has to learn, in which order, and how much of that its folder holds."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from burnish.control.options import ALGORITHM_OPTIONS, taken
from burnish.declare import check
from burnish.skills import fingerprints
from burnish.skills.blame import Blame, SkillError, not_among
from burnish.skills.design import Design, Place
from burnish.skills.ledger import Ledger, Source
from burnish.skills.options import LessonOptions
from burnish.skills.parts import Together
from burnish.skills.scenarios import Curriculum

UNTRAINED, MISSING, STALE, INTERRUPTED, TRAINED = "untrained", "missing", "stale", "interrupted", "trained"

_OWN = [each.name for each in fields(LessonOptions)]
_KNOWN = {name: {each.name for each in fields(kind)} for name, kind in ALGORITHM_OPTIONS.items()}
_CHECKPOINTS = 10  # in a lesson, by default
_REFUSED = ("output_dir", "eval_steps", "eval_episodes", "stop_at_return")
# These may change between sessions of one run.
_FREE = ("steps", "num_envs", "device", "logging_steps", "save_steps", "report_to", "disable_tqdm", "module")


def check_option_names(options: Iterable[str]) -> None:
    known = sorted({*_OWN, "module"}.union(*_KNOWN.values()) - set(_REFUSED))
    for name in set(options) - set(known):
        raise ValueError(f"Skills have no option {not_among(name, known)}")


def learners(place: Place) -> list[Place]:
    """Those whose policies are trained in the lesson at this place."""
    candidates = place.children if isinstance(place.part, Together) else [place]
    return [each for each in candidates if each.part.has_policy]


class Syllabus:
    """`same` maps a fingerprint to an earlier one that it stands for."""

    def __init__(
        self, design: Design, ledger: Ledger, scenarios: Curriculum, options: Mapping[str, Any], same: Mapping[str, str]
    ) -> None:
        self.design, self.ledger, self.scenarios, self._options, self._same = design, ledger, scenarios, options, same
        self.lessons = {name: place for name, place in design.places.items() if not place.agents and learners(place)}
        self._owners: dict[str, str] = {}  # the lesson of each learned skill
        for place in design.everywhere:
            for skill in learners(place) if not place.agents else ():
                if self._owners.setdefault(skill.name, place.name) != place.name:
                    raise SkillError(f"{skill.part} is a member of a team, so it cannot be used anywhere else.")
        for name in self.lessons:
            self.options(name)
        self.order = list(self.lessons)  # each is after those that it needs

    def curriculum(self, place: Place) -> Curriculum:
        return place.lead.part.curriculum or self.scenarios

    def _given(self, lesson: str) -> dict[str, Any]:
        """The part's own options, over those of the agent that its algorithm has."""
        own = self.lessons[lesson].part.options
        algorithm = LessonOptions(algorithm=({**self._options, **own}).get("algorithm", "ppo")).algorithm
        return {key: each for key, each in self._options.items() if key in {*_OWN, "module", *_KNOWN[algorithm]}} | own

    def options(self, lesson: str) -> tuple[LessonOptions, dict[str, Any]]:
        """Its own, and the keyword arguments of its algorithm."""
        part = self.lessons[lesson].part
        with Blame(str(part)):
            check_option_names(part.options)
            given, is_team = self._given(lesson), isinstance(part, Together)
            own = LessonOptions(**taken(LessonOptions, given))
            check(is_team or own.algorithm in ("ppo", "dqn"), f"`{own.algorithm}` is for a set or a population.")
            declared = {name: each for name, each in given.items() if name != "module"} | {"output_dir": lesson}
            seed = ALGORITHM_OPTIONS[own.algorithm].of(declared, is_team, False).seed
        saving = {"save_steps": math.ceil(own.steps / _CHECKPOINTS)}
        return own, saving | given | {"seed": zlib.crc32(f"{seed} {lesson}".encode())}

    def lesson_of(self, name: str) -> str:
        if name not in self._owners and name not in self.lessons:
            raise SkillError(f"The agent has no learned part {not_among(name, self._owners | self.lessons)}")
        return self._owners.get(name, name)

    def skills(self, place: Place) -> list[str]:
        """The learned ones that act when this one does."""
        return list(dict.fromkeys(each.name for each in place.lead.needs() if each.part.has_policy))

    def lessons_for(self, place: Place) -> list[str]:
        return list(dict.fromkeys(self._owners[skill] for skill in self.skills(place)))

    def closure(self, lessons: Iterable[str]) -> list[str]:
        """These and all that they need, in order."""
        wanted = set(lessons)
        for name in reversed(self.order):
            wanted.update(self.lessons_for(self.lessons[name]) if name in wanted else ())
        return [name for name in self.order if name in wanted]

    def source(self, skill: str) -> Source | None:
        return self.ledger.source(self._owners[skill], skill)

    def sources(self, skills: Iterable[str]) -> dict[str, tuple[Source, Any]]:
        """Each with the `module` that loading it takes."""
        found = {}
        for skill in skills:
            if (source := self.source(skill)) is None:
                raise SkillError(f"`{skill}` has not been trained. Call `train`.")
            found[skill] = source, self._given(self._owners[skill]).get("module")
        return found

    def code_of(self, lesson: str) -> dict[str, str]:
        design, place = self.design, self.lessons[lesson]
        leaders = [each for leader in place.neighbours()[0] for each in leader.family() if not each.part.has_policy]
        options = {name: each for name, each in self._given(lesson).items() if name not in _FREE}
        prints = (
            fingerprints.of_sensing(design)
            | fingerprints.of_behaviour(design, leaders + place.needs())
            | fingerprints.of_teaching(place.part, self.curriculum(place), options)
        )
        return {name: self._same.get(each, each) for name, each in prints.items()}

    def weights_under(self, lesson: str) -> dict[str, str | None]:
        below = {
            skill: self.source(skill) for skill in self.skills(self.lessons[lesson]) if self._owners[skill] != lesson
        }
        return {
            f"the weights of `{name}`": each.digest() if each and each.exists else None for name, each in below.items()
        }

    def changes(self, lesson: str) -> list[str]:
        """Since it was trained. A sensor that has come or gone matters only if a policy sees it."""
        before, now = self.ledger.lessons[lesson]["basis"], self.code_of(lesson) | self.weights_under(lesson)
        return [
            name
            for name in before | now
            if before.get(name) != now.get(name)
            and (name in before.keys() & now.keys() or not name.startswith(("the sensor", "the perceptor")))
        ]

    def status(self, lesson: str) -> str:
        if lesson not in self.ledger.lessons:
            return UNTRAINED
        if self._lost(lesson):
            return MISSING
        if self.changes(lesson):
            return STALE
        return INTERRUPTED if self.ledger.steps(lesson) < self.options(lesson)[0].steps else TRAINED

    def _lost(self, lesson: str) -> list[Source]:
        entry = self.ledger.lessons[lesson]
        sources = (self.ledger.source(lesson, skill) for skill in (*entry["trains"], *entry["kept"]))
        return [each for each in sources if each and not each.exists]

    def complaint(self, lesson: str, status: str) -> str:
        part, retrain = self.lessons[lesson].part, f'`retrain("{lesson}")`'
        if status == MISSING:
            folder = self._lost(lesson)[0].folder
            return f"{part}: Its checkpoint is missing from {folder}. Put it back, or call {retrain}."
        if status == STALE:
            python = self.ledger.lessons[lesson]["python"]
            other = f" It was trained under {python}, whose bytecode differs too." * (python != fingerprints.PYTHON)
            return (
                f"{part} is stale. Changed since it was trained: {', '.join(self.changes(lesson))}.{other} "
                f'Call {retrain}, or `accept("{lesson}")` to keep its weights.'
            )
        return f"{part} is {status}. Call `train`."

    def complaints(self, lessons: Iterable[str], statuses: Sequence[str]) -> list[str]:
        return [self.complaint(name, status) for name in lessons if (status := self.status(name)) in statuses]

    def refuse(self, lessons: Iterable[str], *statuses: str) -> None:
        if complaints := self.complaints(lessons, statuses):
            raise SkillError("\n".join(complaints))

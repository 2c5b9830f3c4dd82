"""Tell whether users' code has changed, with the values that it refers to."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from burnish.skills.design import Design, Place
from burnish.skills.goals import Goal
from burnish.skills.parts import Part, Selector, Together
from burnish.skills.scenarios import Curriculum
from burnish.skills.simulators.plant import space_to_json
from burnish.skills.teachers import ACTING, JUDGING

PYTHON = sys.implementation.cache_tag  # bytecode can be compared only under the same
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice)
_DEEPEST = 40  # references that are followed


@cache
def _is_library(module: str | None, home: str | None) -> bool:
    """`home` is the package of the code that the user gave, which is theirs even where it is installed."""
    package = _package(module)
    if package in ("burnish", *sys.stdlib_module_names):
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_installed = file and any(Path(file).is_relative_to(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
    return bool(is_installed) and home not in (None, package)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _of_function(function: FunctionType, home: str) -> list[Any]:
    code, names = function.__code__, sorted(set(_names(function.__code__)))
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]  # unless it is empty
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    # Of a user's own module, only what the function may read counts.
    modules = [each for each in used + cells if isinstance(each, ModuleType) and not _is_library(each.__name__, home)]
    used += [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return [code, function.__defaults__, function.__kwdefaults__, cells, used]


def _of_object(value: Any, home: str) -> list[Any]:
    kind = value if isinstance(value, type) else type(value)
    members = [
        (name, each)
        for base in kind.__mro__
        if not _is_library(base.__module__, home)
        for name, each in vars(base).items()
        if not name.endswith("__") or isinstance(each, FunctionType)
    ]
    if value is kind:
        return [sorted(members, key=itemgetter(0))]
    slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
    return [getattr(value, "__dict__", {}), slots, sorted(members, key=itemgetter(0))]


def _of_data(value: Any) -> Any:
    """What it holds, or None if it is no container."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype == object else [value.dtype.str, value.shape, value.tobytes()]
    if isinstance(value, Mapping) and not isinstance(value, Space):
        return [each for pair in sorted(value.items(), key=lambda pair: repr(pair[0])) for each in pair]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Space | Goal):
        return [value.to_json() if isinstance(value, Goal) else space_to_json(value)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    return value if isinstance(value, list | tuple) else [] if isinstance(value, ModuleType) else None


def _contents(value: Any, home: str | None) -> tuple[Any, str | None]:
    if (data := _of_data(value)) is not None:
        return data, home
    source = value if isinstance(value, FunctionType | type) else type(value)
    if _is_library(source.__module__, home):  # its name and settings, and not its workings, which a release may change
        own = {} if value is source else getattr(value, "__dict__", {})
        if "__wrapped__" in own:  # as by `functools.cache`
            return [own["__wrapped__"]], home
        plain = (*_PLAIN, tuple, np.ndarray)
        return [source.__name__, {key: own[key] for key in own if key[0] != "_" and isinstance(own[key], plain)}], home
    home = home or _package(source.__module__)
    return (_of_function if isinstance(value, FunctionType) else _of_object)(value, home), home


def fingerprint(*values: Any) -> str:
    """The same in every process, wherever the code stands in its file, and whatever its comments.

    These are stored, so a change to how they are made turns every saved agent stale.
    """
    digest = hashlib.sha256()
    seen: dict[int, tuple[int, Any]] = {}  # the values are kept, so that their ids are not used again

    def add(value: Any, depth: int, home: str | None) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, _PLAIN):
            digest.update(value + b";" if isinstance(value, bytes) else f"{value!r};".encode())
        elif id(value) in seen:
            digest.update(f"@{seen[id(value)][0]};".encode())
        elif depth < _DEEPEST:
            if not isinstance(value, tuple | frozenset | CodeType):  # the compiler shares these as it likes
                seen[id(value)] = len(seen), value
            contents, home = _contents(value, home)
            digest.update(b"(")
            for each in contents:
                add(each, depth + 1, home)
            digest.update(b")")

    add(values, 0, None)
    return digest.hexdigest()[:16]


def _of_acting(part: Part) -> list[Any]:
    teacher = part.teacher
    members = {agent: each.name for agent, each in part.seats(()).items()} if isinstance(part, Together) else {}
    goal = teacher.goal.to_json() if teacher.goal is not None and teacher.goal.progress() else None
    functions = [part.function, *(getattr(teacher, name) for name in ACTING)]
    children = [child.name for child in part.children]
    return [part.kind, part.hold, children, members, teacher.sensors, teacher.action_space, goal, functions]


def _of_judging(part: Part, functions: tuple[str, ...] = JUDGING) -> list[Any]:
    teacher = part.teacher
    goal = None if teacher.goal is None else teacher.goal.to_json()
    return [goal, teacher.max_steps, *(getattr(teacher, name) for name in functions)]


def of_sensing(design: Design) -> dict[str, str]:
    """Here and below, the keys are what an error calls the thing that has changed."""
    found: dict[str, list[Any]] = {}
    for sensor in design.sensors:
        found.setdefault(f"the sensor `{sensor.name}`", []).append(sensor.to_json())
    for perceptor in design.perceptors:
        found.setdefault(f"the perceptor `{perceptor.name}`", []).append([perceptor.function, perceptor.agents])
    return {name: fingerprint(values) for name, values in found.items()}


def of_behaviour(design: Design, places: Sequence[Place]) -> dict[str, str]:
    """All that decides how these act, besides their weights."""
    found = {}
    for place in places:
        part = place.part
        seen = design.visible(place) if part.has_policy and part.teacher.observe is None else None
        found[f"the {part.kind} `{part.name}`"] = fingerprint(_of_acting(part), seen)
        if isinstance(part, Selector) and part.hold != 1:
            for child in place.children:
                found[f"the end of `{child.name}`"] = fingerprint(_of_judging(child.lead.part, ("terminate",)))
    return found


def of_teaching(part: Part, curriculum: Curriculum, options: Mapping[str, Any]) -> dict[str, str]:
    stages = [[(each.name, each.values) for each in stage] for stage in curriculum.stages]
    members = {each for each in part.seats(("",)).values() if each.has_policy} if isinstance(part, Together) else ()
    return {
        f"the {'coach' if members else 'teacher'} of `{part.name}`": fingerprint(_of_judging(part)),
        **{f"the teacher of `{each.name}`": fingerprint(_of_judging(each)) for each in members},
        f"the scenarios of `{part.name}`": fingerprint(stages, curriculum.success_rate, curriculum.episodes),
        f"the options of `{part.name}`": fingerprint(sorted(options.items())),
    }

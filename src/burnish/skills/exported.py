"""An agent as a manifest and ONNX graphs. Loading and playing it needs no torch."""

import hashlib
import pkgutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from burnish.control.spaces import Array, Arrays, Team
from burnish.declare import check
from burnish.extras import require
from burnish.skills.blame import not_among
from burnish.skills.design import Design, Place
from burnish.skills.fingerprints import PYTHON
from burnish.skills.goals import Goal
from burnish.skills.ledger import read_json, write_json
from burnish.skills.parts import CoordinatedSet, Group, Part, Population, Selector, Skill
from burnish.skills.player import Player
from burnish.skills.sensors import Sensor
from burnish.skills.simulators.plant import Interface, space_from_json, space_to_json
from burnish.skills.teachers import ACTING, Coach, Teacher, written

if TYPE_CHECKING:
    from burnish.skills.agent import Agent

MANIFEST = "manifest.json"
_KEYS = ("root", "parts", "sensors", "perceptors", "spaces", "graphs", "needs_code", "code", "python", "fingerprints")


def _described(design: Design, place: Place, is_watched: bool) -> dict[str, Any]:
    part = place.part
    acting = place.children[0] if isinstance(part, Population) else place
    teacher = acting.part.teacher
    record: dict[str, Any] = {
        "kind": part.kind,
        "hold": part.hold,
        "children": [child.name for child in part.children],
        "members": {agent: child.name for child in place.children for agent in child.agents},
    }
    if acting.part.has_policy:
        space = teacher.action_space
        record["sensors"] = None if teacher.observe else design.visible(acting)
        record["action_space"] = None if space is None else space_to_json(space)
        if teacher.goal is not None and teacher.goal.progress():
            record["goal"] = teacher.goal.to_json()
    if is_watched:
        goal = part.teacher.goal
        record["ends"] = {"goal": None if goal is None else goal.to_json(), "max_steps": part.teacher.max_steps}
    return record


def structure(design: Design) -> dict[str, Any]:
    """All that acting depends on, besides the weights and the code."""
    watched = {place.name for place in design.everywhere if place.is_watched}
    code = [f"the perceptor `{each.name}`" for each in design.perceptors]
    for place in design.everywhere:
        functions = written(place.part.teacher, (*ACTING, *["terminate"] * (place.name in watched)))
        code += [f"the {place.part.kind} `{place.name}`"] * (place.part.function is not None)
        code += [f"`{function}` of `{place.name}`" for function in functions]
    return {
        "root": design.root.name,
        "parts": {name: _described(design, place, name in watched) for name, place in design.places.items()},
        "sensors": [sensor.to_json() for sensor in design.sensors],
        "perceptors": [perceptor.name for perceptor in design.perceptors],
        "spaces": design.interface.to_json(),
        "needs_code": list(dict.fromkeys(code)),
    }


def check_free(folder: Path, overwrite: bool) -> None:
    if folder.exists() and (found := [each.name for each in folder.iterdir()]):
        check(overwrite, f"{folder} is not empty. Choose another folder, or pass `overwrite`.")
        ours = (
            [MANIFEST, *(f"{name}.onnx" for name in read_json(folder / MANIFEST, *_KEYS)["graphs"])]
            if MANIFEST in found
            else []
        )
        check(set(found) <= set(ours), f"{folder} holds more than an exported agent, so it is not replaced.")


def write(folder: Path, record: Mapping[str, Any], brains: Mapping[str, Any]) -> None:
    """The folder is filled elsewhere, so that a failure leaves no half of an agent."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        graphs = {}
        for name, brain in brains.items():
            brain.export(path := new / f"{name}.onnx")
            graphs[name] = {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), **brain.team.to_json()}
        write_json(new / MANIFEST, {**record, "graphs": graphs, "python": PYTHON})
        if folder.exists():
            check_free(folder, overwrite=True)  # a file may have appeared during the export
            folder.rename(Path(scratch, "previous"))
        new.rename(folder)


class OnnxBrain:
    def __init__(self, path: Path, record: Mapping[str, Any]) -> None:
        runtime = require("onnxruntime", extra="skills", feature="An exported agent")
        check(path.is_file(), f"{path} is missing.")
        graph = path.read_bytes()
        check(hashlib.sha256(graph).hexdigest() == record["sha256"], f"{path} is not the graph that was exported.")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # a batch of one is too small to share out
        self._session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._outputs = [each.name for each in self._session.get_outputs()]
        self.team, self.memory_size = Team.from_json(record), self._inputs.get("memory", [0])[-1]

    def __call__(self, observations: Arrays, live: Array, memory: Array) -> tuple[Arrays, Array]:
        given, alone = observations | {"live": live, "memory": memory}, not self.team.agents
        results = self._session.run(None, {name: given[name][:, 0] if alone else given[name] for name in self._inputs})
        outputs = {name: each[:, None] if alone else each for name, each in zip(self._outputs, results, strict=True)}
        return outputs, outputs.pop("next_memory", memory)


def _rebuilt(name: str, records: Mapping[str, Any], built: dict[str, Part]) -> Part:
    """For an agent with no code."""
    if name in built:
        return built[name]
    record = records[name]
    kind, ends = record["kind"], record.get("ends", {})
    children = [_rebuilt(child, records, built) for child in record["children"]]
    space = space_from_json(record["action_space"]) if record.get("action_space") else None
    goal, last_goal = (Goal.from_json(each["goal"]) if each.get("goal") else None for each in (record, ends))
    teacher = Teacher(sensors=record.get("sensors"), action_space=space, goal=goal)
    coach = Coach(goal=last_goal, max_steps=ends.get("max_steps"))
    if ends and kind != Population.kind:
        teacher.goal, teacher.max_steps = coach.goal, coach.max_steps
    builders: dict[str, Callable[[], Part]] = {
        Skill.kind: lambda: Skill(name, teacher, hold=record["hold"]),
        Selector.kind: lambda: Selector(name, children, teacher, hold=record["hold"]),
        Group.kind: lambda: Group(name, children),
        Population.kind: lambda: Population(name, teacher, coach, agents=list(record["members"])),
        CoordinatedSet.kind: lambda: CoordinatedSet(
            name, {agent: _rebuilt(member, records, built) for agent, member in record["members"].items()}, coach
        ),
    }
    check(kind in builders, f"Without code, there is no kind of part {not_among(kind, builders)}")
    built[name] = builders[kind]()
    return built[name]


def load(
    folder: str | Path, code: "Agent | None" = None, *, trust_code: bool = False, check_code: bool = True
) -> Player:
    """An exported agent, run by onnxruntime.

    The folder holds no code. If the agent needs some to act, such as a perceptor or a controller, pass the `Agent` that
    defines it as `code`. Or pass `trust_code`, to import the one that was named at export. Without `check_code`, that
    code may differ from what was exported.
    """
    path = Path(folder, MANIFEST)
    check(path.is_file(), f"There is no exported agent in {folder}: it has no {MANIFEST}.")
    manifest = read_json(path, *_KEYS)
    if code is None and manifest["needs_code"]:
        named = f", or allow the import of {manifest['code']!r} with `trust_code`" if manifest["code"] else ""
        needs = f"The agent needs code for: {', '.join(map(str, manifest['needs_code']))}."
        check(trust_code and bool(named), f"{needs} Pass its `Agent` as `code`{named}.")
        found = pkgutil.resolve_name(manifest["code"])
        code = found() if callable(found) else found
    try:
        interface = Interface.from_json(manifest["spaces"])
        if code is None:
            root, sensors = (
                _rebuilt(manifest["root"], manifest["parts"], {}),
                map(Sensor.from_json, manifest["sensors"]),
            )
            design = Design(root, list(sensors), (), interface)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if code is not None:
        design = Design(code.root, code.sensors, code.perceptors, interface)
        _check_same(manifest, structure(design), code.behaviour(design) if check_code else None, folder)
    skills = {place.name for place in design.everywhere if place.part.has_policy}
    check(skills == set(manifest["graphs"]), f"{path} is damaged: it must have a graph for each of {sorted(skills)}.")
    return Player(design, {name: OnnxBrain(Path(folder, f"{name}.onnx"), manifest["graphs"][name]) for name in skills})


def _check_same(
    manifest: Mapping[str, Any], now: Mapping[str, Any], prints: Mapping[str, str] | None, folder: Any
) -> None:
    parts = manifest["parts"] | now["parts"]
    changed = [f"`{name}`" for name in parts if manifest["parts"].get(name) != now["parts"].get(name)]
    changed += [f"`{key}`" for key in now if key != "parts" and manifest[key] != now[key]]
    if not changed and prints is not None and manifest["python"] == PYTHON:
        changed = [name for name, each in manifest["fingerprints"].items() if prints.get(name) != each]
    check(not changed, f"`code` is not the agent that was exported to {folder}. They differ in: {', '.join(changed)}.")

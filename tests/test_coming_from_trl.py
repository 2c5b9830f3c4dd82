"""Walks every public name, config field and argument of both releases of TRL.

Each must be here and be honoured, harmless or refused with a reason. What differs must be on docs/trl.md.
"""

import ast
import dataclasses
import importlib
import importlib.util
import inspect
import pkgutil
import re
import textwrap
from functools import cache
from pathlib import Path

import pytest
from transformers import TrainingArguments

import burnish
from burnish.trainers.options import REFUSED
from tests.releases import NEW, OLD, release

PAGE = (Path(__file__).parents[1] / "docs" / "trl.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE, re.MULTILINE))
CONFIG_VARIABLES = {"args", "_args", "options", "_options", "model_args", "mixture_config", "config", "model", "data"}

pytestmark = pytest.mark.parametrize("version", [OLD, NEW])


def quoted(text):
    return set(re.findall(r"`([^`]+)`", text))


def assert_none(faults):
    if lines := sorted(set(map(str, faults))):
        pytest.fail("\n".join(lines), pytrace=False)


def public_names(version):
    """Module and name. The experimental modules are read and not imported, as some need vLLM or a server's client."""
    for module in ("", "rewards"):
        package = release(version, module)
        inner = {each.name for each in pkgutil.iter_modules(package.__path__)}
        yield from ((module, name) for name in package.__all__ if name not in inner)
    folder = Path(release(version).__path__[0], "experimental")
    for each in pkgutil.iter_modules([str(folder)]):
        body = ast.parse((folder / (f"{each.name}/__init__.py" if each.ispkg else f"{each.name}.py")).read_bytes()).body
        listed = [ast.literal_eval(node.value) for node in body if ast.unparse(node).startswith("__all__ =")]
        defined = [node.name for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        imported = [alias.name for node in body if isinstance(node, ast.ImportFrom) for alias in node.names]
        for name in listed[0] if listed else imported if each.ispkg else defined:
            yield f"experimental.{each.name}", name


def ours(module, name):
    path = f"burnish.{module}".rstrip(".")
    return getattr(importlib.import_module(path), name, None) if importlib.util.find_spec(path) else None


@cache
def counterparts(version):
    """Name, theirs and ours."""
    shared = [(module, name) for module, name in public_names(version) if ours(module, name)]
    return [(name, getattr(release(version, module), name), ours(module, name)) for module, name in shared]


def configs(version):
    return [each for each in counterparts(version) if dataclasses.is_dataclass(each[2])]


def test_every_name_is_here_or_listed_as_missing(version):
    listed = quoted("".join(re.findall(r"^\|[^|]*", SECTIONS["What is missing"], re.MULTILINE)))
    names = list(public_names(version))
    assert len(names) > 80
    is_listed = {
        (module, name): name in listed or module.removeprefix("experimental.") in listed for module, name in names
    }
    assert_none(each for each in names if not ours(*each) and not is_listed[each])
    assert_none(each for each in names if ours(*each) and is_listed[each])


@cache
def source_of(module):
    return ast.parse(Path(importlib.util.find_spec(module).origin).read_bytes())


def modules_behind(*starts):
    found, waiting = set(), set(starts)
    while waiting:
        found.add(module := waiting.pop())
        for node in ast.walk(source_of(module)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("burnish."):
                is_package = importlib.util.find_spec(node.module).submodule_search_locations
                inner = [f"{node.module}.{alias.name}" for alias in node.names if is_package]
                waiting |= {node.module, *filter(importlib.util.find_spec, inner)} - found
    return found


def reads(node, lineage, within=""):
    """The options that code reads from a config of these classes, other than to check them."""
    if isinstance(node, ast.ClassDef):
        within = node.name
        if within.endswith(("Config", "Options")) and within not in (*lineage, "GenerationOptions"):
            return
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("check", "check_choice", "_check_positive"):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        owner = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
        # An encoder takes each of its fields from the config.
        if owner in CONFIG_VARIABLES or (owner == "self" and (within in lineage or within.endswith("Encoder"))):
            yield node.attr
    if isinstance(node, ast.Call | ast.DictComp) and "getattr" in {getattr(each, "id", "") for each in ast.walk(node)}:
        yield from (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    for child in ast.iter_child_nodes(node):
        yield from reads(child, lineage, within)


@cache
def read_from(config, by_commands):
    trainer = getattr(burnish, config.__name__.replace("Config", "Trainer"), config)
    modules = modules_behind(trainer.__module__, config.__module__, *["burnish.cli.train"] * by_commands)
    lineage = [each.__name__ for each in config.__mro__]
    return {name for module in modules for name in reads(source_of(module), lineage)}


def refusal(config, name, value):
    try:
        config(**{name: value})
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def fault_of(config, name):
    own = config.__dataclass_fields__.get(name)
    is_trainers = issubclass(config, TrainingArguments)
    text = own.metadata.get("help", "") if own else ""
    if own and isinstance(own.type, dataclasses.InitVar):  # it is only for scripts to read
        return None if getattr(config(**{name: True}), name) else "is dropped"
    if is_trainers and own is not None and name in TrainingArguments.__dataclass_fields__:
        return None  # `Trainer` reads it
    if text.startswith("No effect"):
        return None if name in quoted(SECTIONS["Options that do nothing"]) else "has no effect, but is not on the page"
    if own is not None and not text.startswith(REFUSED):
        if name in read_from(config, not is_trainers or text.startswith("On the command line")):
            return None
        value = not own.default if isinstance(own.default, bool) else None
        if value is None or not refusal(config, name, value):
            return "is never read"
    else:
        value = 2
    message = refusal(config, name, value)
    if f"`{name}" not in message or "has no option" in message or len(message.split()) < 7:
        return f"is not refused by name, with a reason: {message!r}"
    return None if name in quoted(SECTIONS["What is refused"]) else "is refused, but is not on the page"


def test_every_option_is_honoured_harmless_or_refused(version):
    walked = [
        (name, config, each.name)
        for name, theirs, config in configs(version)
        for each in dataclasses.fields(theirs)
        if each.init
    ]
    assert len(walked) > 1000
    assert_none(f"{name}.{option} {fault}" for name, config, option in walked if (fault := fault_of(config, option)))


def test_the_walk_notices_an_option_that_is_ignored(version):
    """CPO reads `simpo_gamma`, and nothing reads the other."""

    @dataclasses.dataclass
    class SFTConfig(burnish.SFTConfig):
        __module__ = burnish.SFTConfig.__module__
        simpo_gamma: float = 0.5

    assert fault_of(SFTConfig, "simpo_gamma") == "is never read"
    assert fault_of(SFTConfig, "invented").startswith("is not refused by name")


def default_of(field):
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def test_every_default_and_choice_that_differs_is_on_the_page(version):
    rows = [[quoted(cell) for cell in row.split("|")[1:4]] for row in SECTIONS["Defaults"].splitlines() if "|" in row]
    unlisted = set()
    for name, theirs, config in configs(version):
        own_fields = {each.name: each for each in dataclasses.fields(config)}
        for other in dataclasses.fields(theirs):
            if own := own_fields.get(other.name):
                claim = (other.name, str(default_of(other)), str(default_of(own)))
                is_listed = any(all(each in cell for each, cell in zip(claim, row, strict=True)) for row in rows)
                if claim[1] != claim[2] and not is_listed:
                    unlisted.add((name, *claim))
                choices = set(other.metadata.get("choices", ()))
                lost = choices - set(own.metadata.get("choices", choices))
                unlisted |= {(name, other.name, each) for each in lost - quoted(SECTIONS["What is refused"])}
    assert_none(unlisted)


def parameters(subject):
    """In order, each with the function that declares it. What a constructor passes on is taken by the next one up."""
    chain = (
        [vars(each)["__init__"] for each in subject.__mro__ if "__init__" in vars(each)]
        if isinstance(subject, type)
        else [subject]
    )
    found = {}
    for function in filter(inspect.isfunction, chain):
        declared = inspect.signature(function).parameters.values()
        named = [each for each in declared if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        found |= {each.name: (each, function) for each in named if each.name not in (*found, "self")}
        if not any(each.kind == each.VAR_KEYWORD for each in declared):
            break
    return found


@cache
def names_used_by(function):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def test_every_argument_is_taken_and_used(version):
    faults, walked = [], 0
    for name, theirs, subject in counterparts(version):
        if dataclasses.is_dataclass(subject):
            continue
        expected, found = parameters(theirs), parameters(subject)
        for argument, (other, _) in expected.items():
            walked += 1
            own, function = found.get(argument, (None, None))
            if own is None or argument not in names_used_by(function):
                faults.append(f"{name}: {argument} is {'never used' if own else 'not taken'}")
            elif other.default is not other.empty and own.default not in (other.default, own.empty):
                faults.append(f"{name}: {argument} is {own.default!r} by default, and not {other.default!r}")
        leading = list(expected)[: [*expected, "processing_class"].index("processing_class") + 1]
        if leading != list(found)[: len(leading)] and name not in quoted(SECTIONS["Arguments"]):
            faults.append(f"{name}: its arguments are in another order")
    assert walked > 150
    assert_none(faults)

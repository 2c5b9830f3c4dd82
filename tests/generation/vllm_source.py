"""vLLM's own source as the specification, without its CUDA dependencies.

The source is that of an installed vLLM, or lies in the folder that VLLM_SOURCE names:

    pip install --no-deps --no-compile --only-binary :all: --target "$VLLM_SOURCE" "vllm>=0.36.0,<0.37" msgspec
"""

import __future__

import ast
import copy
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import os
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from transformers import PreTrainedConfig

# These run as they are. Every name in any other module of vLLM is a mock.
REAL = {
    f"vllm.{name}"
    for name in (
        "_version",
        "envs",
        "exceptions",
        "logprobs",
        "outputs",
        "sampling_params",
        "utils",
        "utils.collection_utils",
        "inputs.engine",
        "entrypoints.generate.base.protocol",
        "entrypoints.openai.completion.protocol",
        "entrypoints.openai.utils",
        "entrypoints.serve.engine.protocol",
        "distributed.weight_transfer.base",
        "distributed.weight_transfer.nccl_common",
        "distributed.weight_transfer.nccl_engine",
        "distributed.weight_transfer.packed_tensor",
    )
}
ROUTERS = (
    "entrypoints.rl.online.api_router",
    "entrypoints.serve.dev.sleep.api_router",
    "entrypoints.serve.dev.server_info.api_router",
    "entrypoints.serve.instrumentator.basic",
    "entrypoints.serve.instrumentator.health",
    "entrypoints.openai.models.api_router",
    "entrypoints.openai.completion.api_router",
)


def folder():
    if named := os.environ.get("VLLM_SOURCE"):
        return Path(named).resolve()
    try:
        return Path(importlib.metadata.distribution("vllm").locate_file(""))
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs vLLM's source: install it, or set VLLM_SOURCE")


def _path(module):
    path = folder().joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _tree(module):
    return ast.parse(_path(module).read_text(encoding="utf-8"))


def _definition(module, name):
    node = _tree(f"vllm.{module}")
    for part in name.split("."):
        node = next(each for each in node.body if getattr(each, "name", None) == part)
    return node


def fields(module, name):
    return {each.target.id for each in _definition(module, name).body if isinstance(each, ast.AnnAssign)}


def choices(module, name):
    """The values of a `Literal` alias."""
    alias = next(each for each in _tree(f"vllm.{module}").body if ast.unparse(each).startswith(f"{name} = Literal"))
    return ast.literal_eval(alias.value.slice)


@cache
def signature(module, name):
    arguments = _definition(module, name).args
    for argument in ast.walk(arguments):
        argument.annotation = None
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [each and ast.Constant(None) for each in arguments.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))


def load_class_methods(module, owner, *names):
    """Return a class with only these methods of vLLM's class, which is too heavy to import."""
    definition = copy.copy(_definition(module, owner))
    definition.body = [_definition(module, f"{owner}.{name}") for name in names]
    definition.decorator_list = []
    namespace = {"PreTrainedConfig": PreTrainedConfig}
    exec(compile(ast.Module([definition], []), module, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace[owner]


def like(module, owner):
    """Let a method take only the calls that vLLM's method of the same name takes."""

    def decorate(method):
        def checked(*arguments, **keywords):
            signature(module, f"{owner}.{method.__name__}").bind(*arguments, **keywords)
            return method(*arguments, **keywords)

        return checked

    return decorate


@cache
def routes():
    """For each method and path, the names that it takes in the query and in the body."""
    found = {}
    for module in ROUTERS:
        for handler in ast.walk(_tree(f"vllm.{module}")):
            for call in getattr(handler, "decorator_list", []):
                if ast.unparse(call).startswith("router."):
                    arguments = {each.arg: ast.unparse(each) for each in handler.args.args}
                    found[call.func.attr.upper(), call.args[0].value] = tuple(
                        {name for name, text in arguments.items() if marker in text} for marker in ("Query(", "Body(")
                    )
    return found


class _Importer:
    def find_spec(self, name, *_):
        if name.split(".")[0] in ("vllm", "pybase64"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        name = module.__name__
        if name in REAL:
            exec(compile(_tree(name), _path(name), "exec"), vars(module))
            return

        @cache
        def mock_of(attribute):
            if attribute.startswith("__") or f"{name}.{attribute}" in REAL:
                raise AttributeError(attribute)
            if name != "pybase64" and not _path(f"{name}.{attribute}").exists():
                assert attribute in _path(name).read_text(encoding="utf-8"), f"{name} has no {attribute}"
            return type(attribute, (), {"__slots__": ()}) if attribute.endswith("Mixin") else mock.MagicMock()

        module.__getattr__ = mock_of


@contextmanager
def imported():
    """Make `import vllm` give the parts that need no GPU."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in ("vllm", "pybase64")}

    before, paths = take_out(), [*sys.path, str(folder())]
    try:
        with mock.patch.object(sys, "meta_path", [_Importer(), *sys.meta_path]), mock.patch.object(sys, "path", paths):
            vllm = importlib.import_module("vllm")
            vllm.__version__ = importlib.import_module("vllm._version").__version__
            importlib.import_module("vllm.inputs").tokens_input = importlib.import_module(
                "vllm.inputs.engine"
            ).tokens_input
            importlib.import_module("vllm.config.reasoning").ReasoningConfig = dict
            yield vllm
    finally:
        take_out()
        sys.modules.update(before)

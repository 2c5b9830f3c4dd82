"""Import heavy libraries late, and quickly."""

import gc
import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


def import_quickly(name: str) -> ModuleType:
    """A quarter of the time to import torch and transformers would go to searching their objects for garbage."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if collects:
            gc.enable()


def exported(name: str, package: str, modules: Iterable[str]) -> Any:
    """`name` from the first of the package's `modules` that has it. Later ones are not imported."""
    imported = (import_quickly(f"{package}.{module}") for module in modules)
    return next(getattr(module, name) for module in imported if hasattr(module, name))

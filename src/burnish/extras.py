"""Optional dependencies, imported on use."""

import importlib
import importlib.util
from types import ModuleType


class MissingExtraError(ImportError):
    """A feature needs a package that the core install leaves out."""


def require(module: str, *, extra: str, feature: str, package: str | None = None) -> ModuleType:
    """Import `module`, or say how to install it. `package` is its name on PyPI, where that differs."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        package = package or module.replace("_", "-")
        raise MissingExtraError(
            f'{feature} needs {package}. Install it with `pip install {package}`, or `pip install "burnish[{extra}]"`.'
        )
    return importlib.import_module(module)

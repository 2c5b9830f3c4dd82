"""Both releases of TRL in one process. Where the older is not the installed one, scripts/test.sh has its source."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

import pytest

OLD, NEW = "1.5.1", "1.21"
_ALIAS = "old_trl"  # TRL imports its own modules by relative names

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


def release(version, module=None):
    """TRL at this version, or a module of it. Without it, the test is skipped."""
    name = "trl"
    if not (importlib.util.find_spec(name) and importlib.metadata.version(name).startswith(version)):
        if version != OLD or "OLD_TRL_SOURCE" not in os.environ:
            pytest.skip(f"needs TRL {version}")
        name = _ALIAS
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(
                name, Path(os.environ["OLD_TRL_SOURCE"], "trl", "__init__.py")
            )
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}.{module}" if module else name)

"""Rewards and other functions that a config or a command line names."""

import json
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.declare import check, check_choice
from burnish.rewards import BUILT_IN


def imported(name: str) -> Any:
    """`module.function`, where the module may be in the working directory."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        raise ImportError(f"`{name}` cannot be imported: {error}.") from error


def as_mapping(given: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """A flag gives JSON where a file gives a mapping."""
    return dict(json.loads(given) if isinstance(given, str) else given or {})


def named_rewards(names: Sequence[str], options: Mapping[str, Any] | str | None) -> list[Any]:
    options = as_mapping(options)
    for name in options:
        check_choice("reward_options", name, names)
    return [named_reward(name, options.get(name)) for name in names]


def named_reward(name: str, options: Mapping[str, Any] | None = None, flag: str = "reward_options") -> Any:
    check(
        name in BUILT_IN or "." in name or ":" in name,
        f"There is no reward `{name}`. Name your own as `module.function`, or one of: {', '.join(BUILT_IN)}.",
    )
    found = BUILT_IN.get(name) or imported(name)
    if options is None and not (name in BUILT_IN and name.startswith("get_")):
        return found
    try:
        return found(**options or {})
    except TypeError as error:
        raise ValueError(f"`{flag}` does not suit {name}: {error}.") from error

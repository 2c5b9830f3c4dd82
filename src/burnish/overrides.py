"""Detect that a script has overridden a method, so that the override is either called or refused."""

import inspect
from collections.abc import Iterable
from typing import Any

_LIBRARIES = ("burnish", "transformers")


def is_overridden(instance: Any, name: str) -> bool:
    """Whether code outside Burnish and transformers defines `name`: in a subclass, or by assigning it."""
    attribute = inspect.getattr_static(instance, name, None)
    function = attribute.fget if isinstance(attribute, property) else attribute
    if function is None:
        return False
    owner = next((base for base in type(instance).__mro__ if vars(base).get(name) is attribute), None)
    modules = (getattr(owner, "__module__", ""), getattr(function, "__module__", None) or "")
    return not all(module.partition(".")[0] in _LIBRARIES for module in modules)


def raise_if_overridden(instance: Any, names: Iterable[str], advice: str) -> None:
    """Raise TypeError if `instance` overrides any of `names`, which Burnish never calls."""
    if overridden := [f"`{name}`" for name in sorted(set(names)) if is_overridden(instance, name)]:
        raise TypeError(
            f"{type(instance).__name__} overrides {', '.join(overridden)}, which Burnish never calls. {advice} "
            "If only your own code calls such a method, rename it."
        )

"""How to make one environment, from an id, an import path or a factory."""

import importlib
import importlib.util
import inspect
import json
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import gymnasium

from burnish.control.envs import pixels
from burnish.control.options import EnvOptions
from burnish.declare import check
from burnish.extras import require

_IMPORT_PATH = re.compile(r"[\w.]+:[\w.]+")
_MPE_ID = re.compile(r"(?:mpe2?[/.])?(\w+?)(?:[-_]v(\d+))?")
_FEWEST_NATIVE = 4  # below this, array code is slower than a loop


@dataclass
class Recipe(EnvOptions):
    source: Any = None
    trusted: bool = True

    def build(self, **more: Any) -> Any:
        """A Gymnasium environment or a parallel PettingZoo one, wrapped."""
        maker = _maker(self.source) if isinstance(self.source, str) else self.source
        if "render_mode" in more and not _takes(maker, "render_mode"):
            del more["render_mode"]
        try:
            env = maker(**{**(self.env_kwargs or {}), **more})
        except gymnasium.error.DependencyNotInstalled as error:
            raise ImportError(str(error)) from error
        except (gymnasium.error.Error, TypeError) as error:
            raise ValueError(f"{self.name} cannot be made: {error}") from error
        for wrapper in self.wrappers:
            env = (_imported(wrapper) if isinstance(wrapper, str) else wrapper)(env)
        return env

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else getattr(self.source, "__name__", "The environment")

    def is_native(self, env: Any) -> bool:
        """Whether to run the native vector form of `env`, which `build` has made."""
        spec = gymnasium.registry.get(self.source) if isinstance(self.source, str) else None
        has_one = spec and spec.vector_entry_point and not (self.wrappers or pixels.is_atari(env))
        if self.vector == "native":
            check(bool(has_one), f"{self.name} has no native vector form, or needs wrappers. Use `sync`.")
        elif self.vector != "auto" or self.num_envs < _FEWEST_NATIVE or self.statistics or self.env_kwargs:
            return False
        return bool(has_one)

    def to_json(self) -> dict[str, Any]:
        """It has no source unless every part has a name by which it can be found again."""
        record = {each.name: getattr(self, each.name) for each in fields(EnvOptions)}
        try:
            record |= {"source": _path(self.source), "wrappers": list(map(_path, self.wrappers))}
            return json.loads(json.dumps(record))
        except TypeError:
            return {"num_envs": self.num_envs}

    def has_source(self, env: Any) -> bool:
        """Whether `env` is the id or the factory that this recipe, read from JSON, names."""
        try:
            return _path(env) == self.source
        except TypeError:
            return False

    def check_usable(self) -> None:
        """A saved agent may come from a stranger, so the code that it names is not run unasked."""
        check(self.source is not None, "The saved agent cannot say how to make its environment. Pass `env`.")
        if not self.trusted and (code := [self.source] * (":" in self.source) + self.wrappers):
            raise ValueError(f"The saved agent's environment runs {code}. Allow that with `trust_code`, or pass `env`.")


def _path(function: Any) -> str:
    if isinstance(function, str):
        return function
    path = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    if inspect.ismethod(function) or not _IMPORT_PATH.fullmatch(path) or path.startswith("__main__:"):
        raise TypeError(f"{function} cannot be imported by name.")
    return path


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _imported(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except AttributeError as error:
        raise ImportError(f"`{path}` cannot be imported: {error}.") from error


def _maker(name: str) -> Callable[..., Any]:
    if _IMPORT_PATH.fullmatch(name):
        return _imported(name)
    if name.startswith("ALE/") or "NoFrameskip-" in name:
        return partial(pixels.atari, name)
    if name.startswith("SuperMarioBros"):
        return partial(pixels.mario, name)
    if name.startswith("MinAtar/") and not any(each.startswith("MinAtar/") for each in gymnasium.registry):
        require("minatar", extra="games", feature=name)
        importlib.import_module("minatar.gym").register_envs()
    if name not in gymnasium.registry and (maker := _parallel_maker(name)):
        return maker
    return partial(gymnasium.make, name, disable_env_checker=True)


def _parallel_maker(name: str) -> Callable[..., Any] | None:
    """For a PettingZoo id such as `sisl/pursuit_v4`, or one of mpe2's such as `simple_spread`."""
    if name.startswith(("mpe/", "mpe2/", "mpe2.", "simple_")) and (match := _MPE_ID.fullmatch(name)):
        modules = pkgutil.iter_modules(require("mpe2", extra="control", feature=name).__path__)
        known = [each.name for each in modules if re.search(r"_v\d+$", each.name)]
        found = [each for each in known if re.fullmatch(rf"{match[1]}_v{match[2] or '[0-9]+'}", each)]
        check(bool(found), f"mpe2 has no `{name}`. It has: {', '.join(known)}.")
        return importlib.import_module(f"mpe2.{found[-1]}").parallel_env
    if importlib.util.find_spec("pettingzoo") is None:
        return None
    pettingzoo = importlib.import_module("pettingzoo")
    unversioned = re.sub(r"[-_]v\d+$", "", name)
    if not any(re.sub(r"-v\d+$", "", each) == unversioned for each in pettingzoo.parallel_registry):
        return None
    return partial(_registered_parallel, pettingzoo, name)


def _registered_parallel(pettingzoo: Any, name: str, **kwargs: Any) -> Any:
    try:
        return pettingzoo.make("parallel", name, **kwargs)
    except pettingzoo.env_registry.exceptions.PettingZooRegistryError as error:
        raise ValueError(f"{name} cannot be made: {error}") from error

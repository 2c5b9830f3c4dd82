"""The workflows and rewards of a run, and which of them a row asks for.

A row picks only among those that the config names and the built-in ones, so a dataset cannot have code imported.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish import rewards, workflows
from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.declare import check
from burnish.rewards.combine import Rewards
from burnish.rewards.named import as_mapping, imported, named_reward, named_rewards
from burnish.workflows.basic import single_turn

CHOOSING_COLUMNS = ("workflow", "reward_funcs", "task_timeout")


@dataclass(frozen=True, eq=False)
class Recipe:
    """A workflow with its options."""

    name: str
    source: Any  # a function or a class
    options: Mapping[str, Any]

    @classmethod
    def named(cls, name: str, options: Mapping[str, Any]) -> "Recipe":
        known = ", ".join(workflows.BUILT_IN)
        check(
            name in workflows.BUILT_IN or "." in name or ":" in name,
            f"There is no workflow `{name}`. Name your own as `module.name`, or one of: {known}.",
        )
        source = imported(workflows.BUILT_IN.get(name, name))
        is_class = inspect.isclass(source)
        check(
            inspect.iscoroutinefunction(getattr(source, "run", None) if is_class else source),
            f"The workflow `{name}` must be an async function, or a class with an async method `run`.",
        )
        try:
            inspect.signature(source).bind(*() if is_class else ("model", "task", "auxiliary"), **options)
        except TypeError as error:
            raise ValueError(f"The workflow `{name}` cannot be called with its options: {error}.") from None
        return cls(name, source, options)

    def instance(self) -> Any:
        """What has `run`, and perhaps `close`."""
        return self.source(**self.options) if inspect.isclass(self.source) else _Function(self.source, self.options)


@dataclass
class _Function:
    function: Callable[..., Any]
    options: Mapping[str, Any]

    def run(self, *arguments: Any) -> Any:
        return self.function(*arguments, **self.options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


class Catalogue:
    """`options` has the config's `workflow`, `workflows`, `reward_funcs` and the like. `models` are rewards too."""

    def __init__(self, options: Any, weights: Sequence[float] | None, models: Mapping[str, Any]) -> None:
        self._recipes: dict[str | None, Recipe] = {
            None: Recipe.named(options.workflow, as_mapping(options.workflow_options))
        }
        self._recipes[options.workflow] = self._recipes[None]
        for name, entry in as_mapping(options.workflows).items():
            own = {"workflow": entry} if isinstance(entry, str) else dict(entry)
            self._recipes[name] = Recipe.named(own.pop("workflow", name), own)

        names = options.reward_funcs or []
        self._functions = dict(models) | dict(zip(names, named_rewards(names, options.reward_options), strict=True))
        self._usual = list(self._functions)
        check(not weights or len(weights) == len(self._usual), "`reward_weights` must have one entry for each reward.")
        self._weights = dict(zip(self._usual, weights or (), strict=False))
        self._timeout, self._auxiliary = options.task_timeout, as_mapping(options.auxiliary_models)
        self._examples: dict[Recipe, Any] = {}
        self._checked: set[Any] = set()

    def recipe_of(self, row: Row) -> Recipe:
        name = row.get("workflow") or None
        if name not in self._recipes:
            _check_known("workflow", name, [*filter(None, self._recipes), *workflows.BUILT_IN], "workflows")
            self._recipes[name] = Recipe.named(str(name), {})
        return self._recipes[name]

    def rewards_of(self, row: Row) -> Rewards:
        names = row.get("reward_funcs") or self._usual
        names = [names] if isinstance(names, str) else names
        for name in names:
            if name not in self._functions:
                _check_known("reward_funcs", name, [*self._usual, *rewards.BUILT_IN], "reward_funcs")
                self._functions[name] = named_reward(name)
        return Rewards([self._functions[name] for name in names], [self._weights.get(name, 1.0) for name in names])

    def timeout_of(self, row: Row) -> float:
        try:
            seconds = float(row.get("task_timeout") or self._timeout)
        except (TypeError, ValueError):
            seconds = math.nan
        if not 0 < seconds < math.inf:
            raise DataError(f"its `task_timeout` must be a positive number of seconds, but is {row['task_timeout']!r}")
        return seconds

    def check_row(self, row: Row) -> None:
        recipe, own_rewards = self.recipe_of(row), self.rewards_of(row)
        self.timeout_of(row)
        if recipe not in self._examples:
            self._examples[recipe] = recipe.instance()
        example = self._examples[recipe]
        for name in getattr(example, "auxiliary_models", ()):
            check(name in self._auxiliary, f"The workflow `{recipe.name}` needs `{name}` in `auxiliary_models`.")
        for column in getattr(example, "columns", ()):
            if row.get(column) is None:
                raise DataError(f"it has no `{column}`, which the workflow `{recipe.name}` needs")
        if recipe.source is single_turn and not (own_rewards.functions or recipe.options.get("later")):
            raise DataError("it has no reward. Set `reward_funcs`, or name a `workflow` that gives one")
        getattr(example, "check_row", lambda _: None)(row)
        if (signature := (*own_rewards.names, *row)) not in self._checked:
            self._checked.add(signature)
            own_rewards.check_arguments(row)


def _check_known(column: str, name: Any, known: Sequence[str], option: str) -> None:
    if name not in known:
        listed = ", ".join(dict.fromkeys(known))
        raise DataError(
            f"its `{column}` has {name!r:.80}. Add that to the config's `{option}`, or use one of: {listed}"
        )

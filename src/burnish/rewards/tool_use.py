"""A reward for making the expected tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.rewards.inputs import Completion, column_of


def _without_nulls(value: Any) -> Any:
    """An Arrow column gives every call the argument keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _name_and_arguments(call: str | Mapping[str, Any]) -> tuple[str, Any]:
    function = {"name": call} if isinstance(call, str) else call.get("function") or call
    return function["name"], _without_nulls(_parsed(function.get("arguments")))


def _f1(completion: Completion, expected: Sequence[Any]) -> float:
    messages = [] if isinstance(completion, str) else completion
    unmatched = [_name_and_arguments(call) for message in messages for call in message.get("tool_calls") or []]
    total, matches = len(unmatched) + len(expected), 0
    # Those that take any arguments choose last, so that they use up no call that another needs.
    for name, arguments in sorted(map(_name_and_arguments, expected), key=lambda call: call[1] is None):
        if found := next((call for call in unmatched if call[0] == name and arguments in (None, call[1])), None):
            unmatched.remove(found)
            matches += 1
    return 2 * matches / total if total else 1.0


@dataclass
class _ToolUseReward:
    __name__ = "tool_use_reward"
    column: str

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        rows = zip(completions, column_of(columns, self.column, self.__name__), strict=True)
        return [None if expected is None else _f1(completion, _parsed(expected)) for completion, expected in rows]


def get_tool_use_reward(column: str = "expected_calls") -> _ToolUseReward:
    """The F1 score of the calls made, in any turn and order, against those in `column`."""
    return _ToolUseReward(column)

"""Read the arguments that every reward function gets."""

from collections.abc import Mapping, Sequence
from typing import Any

from burnish.declare import check

Completion = str | Sequence[Mapping[str, Any]]


def _last_reply(completion: Completion) -> Mapping[str, Any]:
    if isinstance(completion, str):
        return {"content": completion}
    return next((message for message in reversed(completion) if message.get("role", "assistant") == "assistant"), {})


def answer_of(completion: Completion) -> str:
    """The text of the last assistant message."""
    content = _last_reply(completion).get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def with_reasoning(completion: Completion) -> str:
    """The answer, after its reasoning block if parsing has moved that into a field of its own."""
    reply, answer = _last_reply(completion), answer_of(completion)
    reasoning = reply.get("reasoning_content") or reply.get("thinking")
    return f"<think>{reasoning}</think>{answer}" if reasoning and answer else answer


def column_of(columns: Mapping[str, Any], name: str, reward: str) -> Sequence[Any]:
    check(name in columns, f"`{reward}` needs the column {name!r}, which the dataset does not have.")
    return columns[name]

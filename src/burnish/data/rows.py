"""Read a row in any layout that people use, check it, and give it TRL's columns."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from datasets import Json

from burnish.data.errors import DataError as DataError
from burnish.data.errors import parse_json
from burnish.data.formats import Message, Row
from burnish.data.messages import has_image_part, normalize_messages, parse_list
from burnish.data.settings import TRUTHS

SOURCE = "_source"  # a column that says where in which file a row came from
PROVENANCE, SCORES = "_provenance", "_scores"  # the columns that curation adds

ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLES = ("ipython", "function", "model", "observation", "environment")  # which some chat templates have
# Every column that the trainers read as text.
TEXT_COLUMNS = (
    *("text", "messages", "prompt", "completion", "chosen", "rejected", "tools", "chat_template_kwargs"),
    *("conversations", "system", "instruction", "input", "output", "history"),
    *("functions", "preferred_output", "non_preferred_output"),
)
MESSAGE_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_TEMPLATE_COLUMNS = {"tools", "functions", "chat_template_kwargs"}
IMAGE_COLUMNS = ("images", "image")
QUESTION_COLUMNS = ("prompt", "question", "problem", "query")


def decoded(values: list[Any], feature: Any) -> list[Any]:
    """A column's values, parsed if `datasets` was told to leave their JSON alone."""
    if isinstance(feature, Json) and not feature.decode:
        return [value and json.loads(value) for value in values]
    return values


def decoded_row(row: Row, features: Any) -> Row:
    return {name: decoded([value], (features or {}).get(name))[0] for name, value in row.items()}


def reward_columns(rows: Sequence[Row]) -> dict[str, list[Any]]:
    """What reward functions get of these rows."""
    hidden = ("prompt", "completion", SOURCE, PROVENANCE, SCORES)
    names = dict.fromkeys(name for row in rows for name in row if name not in hidden)
    return {name: [row.get(name) for row in rows] for name in names}


def drop_arrow_nulls(value: Any, feature: Any = None) -> Any:
    """Arrow gives each dictionary in a column the keys of all the others, as nulls. JSON columns are exact."""
    if isinstance(feature, Json):
        return value
    if isinstance(value, dict):
        features = feature if isinstance(feature, dict) else {}
        return {
            key: item if type(item) is str else drop_arrow_nulls(item, features.get(key))
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        inner = getattr(feature, "feature", None)
        return [drop_arrow_nulls(item, inner) for item in value]
    return value


def plain_row(row: Row, features: Any) -> Row:
    """A dataset's row, as its file had it."""
    return drop_arrow_nulls(decoded_row(row, features), features)


def standardise(row: Row, *, chat: bool, roles: Collection[str] = ROLES, images: bool = False) -> Row:
    """Convert ShareGPT, Alpaca and OpenAI rows to TRL's columns, and validate all messages.

    Args:
        row: A row without Arrow's nulls.
        chat: Whether there is a chat template. Without one, `system` and Alpaca's columns are joined as plain text.
        roles: The valid roles.
        images: Whether the row may have images.

    Returns:
        A new row, in which `system` is part of the prompt or conversation.

    Raises:
        DataError: The row is malformed.
    """
    row = _convert_openai_pair(row) if "preferred_output" in row and "chosen" not in row else dict(row)
    if row.keys() & _TEMPLATE_COLUMNS:
        _parse_template_columns(row)
    if "conversations" in row and "messages" not in row:
        row["prompt" if "chosen" in row else "messages"] = parse_list(row.pop("conversations"), "conversations")
    elif "instruction" in row and not {"prompt", "messages"} & row.keys():
        row |= _from_alpaca(row, chat)

    shown = any(map(row.get, IMAGE_COLUMNS))
    for column in filter(row.__contains__, MESSAGE_COLUMNS):
        value = row[column]
        if isinstance(value, list | dict) or (column == "messages" and value is not None):
            row[column] = normalize_messages(value, column, roles)
            shown |= any(has_image_part(message["content"]) for message in row[column])
    if shown and not images:
        raise DataError("it has images, which need a vision-language model with its processor, in SFT, DPO or GRPO")
    return row | _insert_system_message(row, chat) if "system" in row else row


def has_pair_columns(columns: Collection[str]) -> bool:
    """Whether the columns hold preference pairs, under TRL's names or OpenAI's."""
    return {"chosen", "rejected"} <= set(columns) or {"preferred_output", "non_preferred_output"} <= set(columns)


def split_last_turn(row: Row) -> Row:
    """Replace the `messages` of a standardised row with a `prompt`, and a `completion` if the assistant speaks last."""
    row = dict(row)
    if not (messages := row.pop("messages", None)) or isinstance(row.get("prompt"), list):
        return row
    if messages[-1]["role"] != "assistant":
        return row | {"prompt": messages}
    return row | {"prompt": messages[:-1], "completion": messages[-1:]}


def _convert_openai_pair(row: Row) -> Row:
    request = row.get("input")
    request = parse_json(request, "`input`") if isinstance(request, str) else request
    if not (isinstance(request, dict) and request.get("messages")):
        raise DataError(f"`input` must be an object with `messages`, but is {request!r:.80}")
    names = {"preferred_output": "chosen", "non_preferred_output": "rejected", "messages": "prompt"}
    return {names.get(name, name): value for name, value in (row | request).items() if name != "input"}


def _parse_template_columns(row: Row) -> None:
    """Parse `tools` and `chat_template_kwargs` in place. OpenAI's older `functions` become `tools`."""
    functions = row.get("functions")
    if isinstance(functions, list) and all(isinstance(item, dict) and "name" in item for item in functions):
        tools = parse_list(row.get("tools") or [], "tools", "tools")
        row["tools"] = tools + [{"type": "function", "function": function} for function in row.pop("functions")]
    for column, kind in (("tools", list), ("chat_template_kwargs", dict)):
        if isinstance(value := row.get(column), str):
            value = row[column] = parse_json(value, f"`{column}`") if value.strip() else None
        if value and not isinstance(value, kind):
            raise DataError(f"`{column}` must be a {kind.__name__}, but is {value!r:.80}")


def _insert_system_message(row: Row, chat: bool) -> Row:
    """The columns that begin the conversation, each with the row's `system` first unless it has that already."""
    system = row["system"] or ""
    if not isinstance(system, str):
        raise DataError(f"`system` must be text, but is {system!r:.80}")
    is_explicit_answer = "prompt" in row and not (
        isinstance(row["prompt"], str) and _is_conversation(row.get("chosen"))
    )
    columns: tuple[str, ...] = ("messages", "prompt") if is_explicit_answer else ("messages", "chosen", "rejected")
    if "messages" in row and isinstance(row.get("prompt"), str) and not row.keys() & {"completion", "chosen"}:
        columns = ("messages",)  # some datasets repeat the first question as text
    opening, updated = as_messages(system, "system") if system.strip() else [], dict[str, Any]()
    for column in columns:
        value = row.get(column)
        if isinstance(value, list) and opening:
            existing = [str(message["content"]) for message in value if message["role"] in ("system", "developer")]
            if existing and not any(system.strip() in content for content in existing):
                raise DataError(f"`system` differs from the system message in `{column}`. Keep one of them")
            updated[column] = value if existing else opening + value
        elif isinstance(value, str) and not (opening and system.strip() in value):
            # An empty `system` makes a conversation too, so that all the rows of a dataset have one format.
            is_chat = chat and column == "prompt"
            updated[column] = (
                opening + as_messages(value, "user") if is_chat else f"{system}\n\n" * bool(opening) + value
            )
    return updated


def _is_conversation(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and answer[0]["role"] != "assistant"


def text_or_messages(row: Row, column: str) -> str | list[Message]:
    value = row.get(column)
    if value is None:
        raise DataError(f"`{column}` is missing")
    if not isinstance(value, str | list):
        raise DataError(f"`{column}` must be text or a list of messages, but is {value!r}")
    if value == []:
        raise DataError(f"`{column}` has no messages")
    return value


def check_same_kind(chosen: Any, rejected: Any) -> None:
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise DataError("`chosen` and `rejected` must both be text, or both be lists of messages")


def check_no_stray_prompt(row: Row) -> None:
    """A pair needs no `prompt`, so one under another name would be left out unnoticed."""
    if "chosen" not in row or row.keys() & {"prompt", "conversations", "instruction"}:
        return
    chosen = row["chosen"]
    said = (
        "".join(str(each.get("content")) for each in chosen if isinstance(each, dict))
        if isinstance(chosen, list)
        else str(chosen)
    )
    for name, value in row.items():
        asks = name.strip("\ufeff ").lower() in (*QUESTION_COLUMNS, "input") and isinstance(value, str)
        if asks and value.strip() not in said:
            raise DataError(f"its prompt seems to be in `{name}`, which is not read. Rename that to `prompt`")


def check_no_lost_prompt(row: Row) -> None:
    """Of a pair that still has its nulls. Where others have a prompt, it must have one too, or begin with one."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    has_other = any(row.get(name) for name in ("conversations", "instruction", *IMAGE_COLUMNS))
    is_said = isinstance(chosen, str | list) and isinstance(rejected, str | list)
    if row.get("prompt", "") is None and is_said and not has_other and chosen[:1] != rejected[:1]:  # type: ignore[index]
        raise DataError("`prompt` is missing")


def truth(value: Any, column: str) -> bool:
    """Files hold labels as text too, and any text is true in Python."""
    if (known := TRUTHS.get(str(value).strip().lower())) is None:
        raise DataError(f"`{column}` must be true or false, but is {value!r:.80}")
    return known


def as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _system_turn(row: Row) -> list[Message]:
    return as_messages(row["system"], "system") if row.get("system") else []


def _from_alpaca(row: Row, chat: bool) -> Row:
    for column in ("instruction", "input", "system", "output"):
        if not isinstance(row.get(column, ""), str):
            raise DataError(f"`{column}` must be text, but is {row[column]!r}")
    request = "\n\n".join(row[column] for column in ("instruction", "input") if row.get(column))
    exchanges = row.get("history") or []
    if not (
        isinstance(exchanges, list | tuple)
        and all(isinstance(each, list | tuple) and len(each) == 2 for each in exchanges)
    ):
        raise DataError("`history` must be a list of pairs, each a question and its answer")
    history = [
        turn
        for asked, said in exchanges
        for turn in ({"role": "user", "content": asked}, {"role": "assistant", "content": said})
    ]
    turns = _system_turn(row) + history + as_messages(request, "user")
    answer = {"completion": row["output"]} if "output" in row else {}
    return {"prompt": turns if chat else "".join(turn["content"] + "\n\n" for turn in turns), **answer}

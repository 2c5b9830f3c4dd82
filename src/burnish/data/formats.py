"""Conversions between TRL's dataset formats, under TRL's names."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]
Message = dict[str, Any]

_ANSWERS = ("completion", "chosen", "rejected")
_CONVERSATIONS = ("messages", "prompt", *_ANSWERS)
_TEMPLATE_INPUTS = (
    {"messages"},
    {"prompt"},
    {"prompt", "completion"},
    {"prompt", "completion", "label"},
    {"prompt", "chosen", "rejected"},
    {"chosen", "rejected"},
)


def _starts_with_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and all(k in value[0] for k in keys)


def is_conversational(example: Mapping[str, Any]) -> bool:
    """Whether the row holds lists of `{"role", "content"}` messages."""
    return any(_starts_with_keys(example.get(column), "role") for column in _CONVERSATIONS)


def is_conversational_from_value(example: Mapping[str, Any]) -> bool:
    """Whether the row holds ShareGPT's `conversations` of `{"from", "value"}` messages."""
    return _starts_with_keys(example.get("conversations"), "from", "value")


def maybe_convert_to_chatml(example: Row) -> Row:
    """Rename `from` to `role`, `value` to `content` and `conversations` to `messages`, in place."""
    names = {"from": "role", "value": "content"}
    if "conversations" in example:
        example["messages"] = example.pop("conversations")
    for column in _CONVERSATIONS:
        if isinstance(example.get(column), list):
            example[column] = [
                {names.get(key, key): value for key, value in item.items()} if isinstance(item, dict) else item
                for item in example[column]
            ]
    return example


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    if first == second[: len(first)]:
        return len(first)
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def extract_prompt(example: Mapping[str, Any]) -> Row:
    """Split off what `chosen` and `rejected` begin with. Prompt plus answer gives back each original."""
    chosen, rejected = example["chosen"], example["rejected"]
    cut = common_prefix_length(chosen, rejected)
    # Neither answer is left empty, and a space stays with the word that follows it.
    if cut and (cut == min(len(chosen), len(rejected)) or chosen[cut - 1] == " "):
        cut -= 1
    return {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def maybe_extract_prompt(example: Row) -> Row:
    """`extract_prompt`, unless the row is no pair or has a prompt of the same kind as its answers."""
    if "chosen" not in example or "rejected" not in example:
        return example
    if "prompt" in example and isinstance(example["prompt"], str) == isinstance(example["chosen"], str):
        return example
    return extract_prompt(example)


def apply_chat_template(
    example: Mapping[str, Any], processing_class: Any, tools: list[Any] | None = None, **template_kwargs: Any
) -> Row:
    """Render a conversational row as text. `messages` becomes `text`; other columns keep their names."""
    columns = {column for column in (*_CONVERSATIONS, "label") if column in example}
    if columns not in _TEMPLATE_INPUTS:
        raise KeyError(f"No dataset format has the columns {sorted(columns)}.")
    options = {"tools": tools or None, **(example.get("chat_template_kwargs") or {}), **template_kwargs}

    def render(messages: list[Message], **more: bool) -> str:
        return processing_class.apply_chat_template(messages, tokenize=False, **options, **more)

    if "messages" in columns:
        return {"text": render(example["messages"])}
    wholes = {name: render(example.get("prompt", []) + example[name]) for name in _ANSWERS if name in columns}
    if "prompt" not in columns:
        return wholes

    role = example["prompt"][-1]["role"]
    if role not in ("user", "tool", "assistant"):
        raise ValueError(f"A prompt cannot end with a message of role {role!r}.")
    prefill = role == "assistant"
    prompt = render(example["prompt"], add_generation_prompt=not prefill, continue_final_message=prefill)
    cut = min((common_prefix_length(prompt, whole) for whole in wholes.values()), default=len(prompt))
    label = {"label": example["label"]} if "label" in columns else {}
    return {"prompt": prompt[:cut], **{name: whole[cut:] for name, whole in wholes.items()}, **label}


def maybe_apply_chat_template(
    example: Row, processing_class: Any, tools: list[Any] | None = None, **template_kwargs: Any
) -> Row:
    """`apply_chat_template` for a conversational row. Any other is returned as it is."""
    if not is_conversational(example):
        return example
    return apply_chat_template(example, processing_class, tools, **template_kwargs)


def column_names(dataset: Any) -> list[str]:
    """The columns of a dataset, of a stream, or of the first split in a dictionary of either."""
    if isinstance(dataset, dict):
        dataset = next(iter(dataset.values()))
    return dataset.column_names or list(next(iter(dataset), ()))


def _unpair(batch: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    pairs = len(batch["chosen"])
    others = {name: 2 * values for name, values in batch.items() if name not in ("chosen", "rejected")}
    return {"completion": batch["chosen"] + batch["rejected"], "label": [True] * pairs + [False] * pairs, **others}


def unpair_preference_dataset(dataset: Any, **map_kwargs: Any) -> Any:
    """Turn each pair into two rows with a `completion` and a `label`."""
    return dataset.map(_unpair, batched=True, remove_columns=["chosen", "rejected"], **map_kwargs)


def maybe_unpair_preference_dataset(dataset: Any, num_proc: int | None = None, desc: str | None = None) -> Any:
    """`unpair_preference_dataset` for a dataset of pairs. Any other is returned as it is."""
    if not {"chosen", "rejected"} <= set(column_names(dataset)):
        return dataset
    options = {"num_proc": num_proc, "desc": desc}
    return unpair_preference_dataset(dataset, **{name: value for name, value in options.items() if value})


def prepare_multimodal_messages(messages: list[Message], images: list[Any] | None = None) -> list[Message]:
    """Give every message a list of typed parts, and put `images` in place.

    They fill the image placeholders in order, or else open the first user message that is plain text.
    """
    waiting = list(images or [])
    first_plain_user = next((m for m in messages if m["role"] == "user" and isinstance(m["content"], str)), None)
    placeholders = 0
    prepared = []
    for message in messages:
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise ValueError(f"Unknown role {message['role']!r}: use system, user, assistant or tool.")
        parts = message.get("content")
        if isinstance(parts, str):
            opening = [{"type": "image"}] * len(images or []) if message is first_plain_user else []
            parts = [*opening, {"type": "text", "text": parts}]
        if parts and message["role"] != "tool":
            empty = [part["type"] == "image" and "image" not in part for part in parts]
            placeholders += sum(empty)
            parts = [
                {**part, "image": waiting.pop(0)} if is_empty and waiting else part
                for part, is_empty in zip(parts, empty, strict=True)
            ]
        prepared.append({**message, "content": parts} if parts else message)
    if placeholders != len(images or []):
        raise ValueError(f"There are {len(images or [])} images for {placeholders} image placeholders.")
    return prepared

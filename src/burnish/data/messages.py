"""Validate messages from OpenAI, ShareGPT and TRL files, and convert them to the form that transformers defines."""

from collections.abc import Collection, Mapping
from typing import Any

from burnish.data.errors import DataError, parse_json
from burnish.data.formats import Message

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
IMAGE_PART_TYPES = ("image", "image_url", "input_image")

_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"
)
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_PART_TYPES = ("thinking", "reasoning")
_MEDIA_PART_TYPES = (*IMAGE_PART_TYPES, "audio", "input_audio", "audio_url", "video", "video_url")
_WEIGHT_FIELDS = ("weight", "loss", "train")  # as OpenAI, ms-swift and Axolotl name it
_WEIGHTS: dict[Any, int] = {0: 0, 1: 1, "0": 0, "1": 1}
_MINIMAL_FIELDS = {"role", "content"}


def normalize_messages(value: Any, column: str, roles: Collection[str]) -> list[Message]:
    """Convert one column of a row to validated messages.

    In the result, `content` is a str unless it has images or is a tool's JSON value, the arguments of a tool call are
    a dict, and `weight` is 0 or 1.

    Args:
        value: A list of messages, one message, or either as JSON.
        column: The column's name, for error messages.
        roles: The valid roles.

    Returns:
        New messages. `value` is not modified.

    Raises:
        DataError: A message is malformed, or has a field that cannot be trained on.
    """
    items = parse_list(value, column)
    return [_normalize_message(item, f"{column}[{index}]", roles) for index, item in enumerate(items)]


def parse_list(value: Any, location: str, item_name: str = "messages") -> list[Any]:
    if isinstance(value, str):
        value = parse_json(value, f"`{location}` should be a list of {item_name}, but it is text that")
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        raise DataError(f"`{location}` must be a list of {item_name}, but is {value!r:.80}")
    return value


def has_image_part(content: Any) -> bool:
    return isinstance(content, list) and any(_get_part_type(part) == "image" for part in content)


def get_reasoning(message: Message) -> str:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def remove_reasoning(message: Message) -> Message:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS}


def _normalize_message(item: Any, location: str, roles: Collection[str]) -> Message:
    if not isinstance(item, dict) or not ("role" in item or "from" in item):
        raise DataError(f"`{location}` must be a message with a role and content, but is {item!r:.80}")
    if item.keys() == _MINIMAL_FIELDS and isinstance(item["content"], str) and item["role"] in roles:
        return dict(item)
    message = {name: value for name, value in item.items() if value is not None}
    if "role" not in message:
        message = _convert_sharegpt_message(message, location)
    role = str(message["role"]).strip().lower()
    role = "tool" if role == "function" and role not in roles else role
    if role not in roles:
        raise DataError(f"`{location}` has the unknown role {message['role']!r}. Use one of: {', '.join(roles)}")
    message["role"] = role

    if message.get("audio"):
        raise DataError(f"`{location}.audio` is not supported: only text and images can be trained on")
    _normalize_tool_calls(message, location)
    _normalize_content(message, location)
    _validate_reasoning(message, location)
    _normalize_weight(message, location)
    return message


def _convert_sharegpt_message(item: Mapping[str, Any], location: str) -> Message:
    speaker = str(item.get("from")).lower()
    message = {name: value for name, value in item.items() if name not in ("from", "value")}
    message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": item.get("value", item.get("content"))}
    if speaker == "function_call":
        message |= {"content": "", "tool_calls": parse_list(message["content"], f"{location}.value", "tool calls")}
    return message


def _normalize_tool_calls(message: Message, location: str) -> None:
    calls = [
        _normalize_tool_call(call, f"{location}.{name}[{index}]")
        for name in ("tool_calls", "function_call")
        for index, call in enumerate(parse_list(message.pop(name, None) or [], f"{location}.{name}", "tool calls"))
    ]
    if calls:  # some templates take an empty list for a call
        message["tool_calls"] = calls


def _normalize_tool_call(call: Any, location: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise DataError(f"`{location}` must have a function with a `name`, but is {call!r:.80}")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"`arguments` of `{location}`")
    if not isinstance(arguments, dict):
        raise DataError(f"`arguments` of `{location}` must be a JSON object, but is {arguments!r:.80}")
    # Some templates serialize the function as it is, so its keys keep their order.
    if function is not call and "arguments" in function:
        return {"type": "function", **call, "function": function | {"arguments": arguments}}
    call_id = {"id": call["id"]} if "id" in call else {}
    return {**call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _normalize_content(message: Message, location: str) -> None:
    content = message.get("content")
    if not content and message.get("refusal"):
        content = message.pop("refusal")
    elif message.get("refusal"):
        raise DataError(f"`{location}` has both `content` and `refusal`. Merge them into `content`")
    if content is None:
        if not (message.get("tool_calls") or get_reasoning(message)):
            raise DataError(f"`{location}` has no content")
        content = ""
    elif isinstance(content, list) and (message["role"] != "tool" or _is_part_list(content)):
        content = _normalize_parts(content, message, f"{location}.content")
    elif not isinstance(content, str) and message["role"] != "tool":  # a tool's result may be any JSON value
        raise DataError(f"the content of `{location}` must be text or images, but is {content!r:.80}")
    message["content"] = content


def _get_part_type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_part_list(result: list[Any]) -> bool:
    """Whether a tool's result is message parts, and not data such as search results that have a `type`."""

    def is_part(item: Any) -> bool:
        kind = _get_part_type(item)
        if kind in _TEXT_PART_TYPES:
            return len(item) == 2 and bool(item.keys() & {"text", "value"})
        return kind in _MEDIA_PART_TYPES and item.keys() <= {"type", kind, "image_url", "url", "path"}

    return bool(result) and all(map(is_part, result))


def _normalize_parts(parts: list[Any], message: Message, location: str) -> str | list[dict[str, Any]]:
    """Join adjacent text parts. Reasoning parts move to `message`."""
    normalized: list[dict[str, Any]] = []
    for index, part in enumerate(parts):
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind, part_location = _get_part_type(part), f"{location}[{index}]"
        if kind in IMAGE_PART_TYPES:
            source = part.get("image_url")
            url = source.get("url") if isinstance(source, dict) else source
            normalized.append(part | {"type": "image"} if url is None else {"type": "image", "url": url})
        elif kind in _REASONING_PART_TYPES and message["role"] == "assistant":
            message["reasoning_content"] = get_reasoning(message) + _get_part_text(part, part_location)
        elif kind not in _TEXT_PART_TYPES:
            description = f"has the type {kind!r:.40}" if kind else f"is {part!r:.80}"
            raise DataError(f"`{part_location}` {description}, but only text and image parts are supported")
        elif normalized and normalized[-1]["type"] == "text":
            normalized[-1]["text"] += _get_part_text(part, part_location)
        else:
            normalized.append({"type": "text", "text": _get_part_text(part, part_location)})
    return normalized if has_image_part(normalized) else "".join(part["text"] for part in normalized)


def _get_part_text(part: Mapping[str, Any], location: str) -> str:
    values = [part[key] for key in ("text", "value", "content", part["type"]) if part.get(key) is not None]
    if not values or not all(isinstance(value, str) for value in values) or len(set(filter(None, values))) > 1:
        raise DataError(f"`{location}` must have one str under `text`, but is {part!r:.80}")
    return max(values, key=len)


def _validate_reasoning(message: Message, location: str) -> None:
    fields = {name: message[name] for name in REASONING_FIELDS if message.get(name)}
    for name, value in fields.items():
        if not isinstance(value, str):
            raise DataError(f"`{location}.{name}` must be a str, but is {value!r:.80}")
    if len(set(fields.values())) > 1:
        raise DataError(f"`{location}` has different reasoning in `{'` and `'.join(fields)}`. Keep one of them")


def _normalize_weight(message: Message, location: str) -> None:
    for name in [name for name in _WEIGHT_FIELDS if name in message]:
        value = message.pop(name)
        if not isinstance(value, int | float | str) or value not in _WEIGHTS:
            raise DataError(f"`{location}.{name}` must be 0 or 1, but is {value!r:.80}")
        message["weight"] = min(_WEIGHTS[value], message.get("weight", 1))

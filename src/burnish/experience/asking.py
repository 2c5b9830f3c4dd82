"""Read a request for a chat completion. Each parameter is honoured, harmless, or refused by name."""

from dataclasses import dataclass
from typing import Any

from burnish.data.formats import Message
from burnish.data.tool_calls import call
from burnish.experience.options import GatewayOptions
from burnish.experience.refusals import demand, parse_object

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH = 128, 16, 256

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Each with its range. The last two and `top_k` are not OpenAI's, but other servers take them.
_SAMPLING = {"temperature": (0, 2), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (0.1, 10)}
_GREEDY_BELOW = 1e-4  # dividing by a smaller temperature could overflow
_HONOURED = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "n", "stop", "max_tokens", "max_completion_tokens"),
    *("seed", "stream", "stream_options", "top_k", *_SAMPLING),
}
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# These are taken only with the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
}


@dataclass(frozen=True)
class Ask:
    messages: list[Message]
    tools: list[dict[str, Any]]
    one_tool_call: bool
    choices: int
    stop: list[str]
    max_tokens: int | None
    seed: int | None
    sampling: dict[str, Any]  # the fields of `Sampling` that it sets
    streams: bool
    streams_usage: bool


def read_ask(body: dict[str, Any], options: GatewayOptions, knows_developer: bool) -> Ask:
    """`knows_developer` says whether the chat template has that role. If not, it becomes `system`."""
    for name, value in body.items():
        is_neutral = value is None or (name in _NEUTRAL and value == _NEUTRAL[name])
        demand(is_neutral or name in _HONOURED or name in _HARMLESS, name, "is not supported")
    demand(body.get("tool_choice") in (None, "auto", "none"), "tool_choice", 'can only be "auto" or "none"')
    tools = _listed(body.get("tools"), "tools", options.max_request_tools)
    for index, tool in enumerate(tools):
        _check_tool(tool, f"tools[{index}]")
    stop = _listed([body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop"), "stop", MAX_STOPS)
    fit = all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in stop)
    demand(fit, "stop", f"must have texts of 1 to {MAX_STOP_LENGTH} characters")
    lengths = [_integer(body, name, 1, 2**63) for name in ("max_tokens", "max_completion_tokens")]
    streaming = _typed(body.get("stream_options"), "stream_options", dict) or {}
    return Ask(
        messages=_messages(_listed(body.get("messages"), "messages", options.max_request_messages), knows_developer),
        tools=[] if body.get("tool_choice") == "none" else tools,
        one_tool_call=_typed(body.get("parallel_tool_calls"), "parallel_tool_calls", bool) is False,
        choices=_integer(body, "n", 1, min(MAX_CHOICES, options.max_concurrent_requests)) or 1,
        stop=stop,
        max_tokens=min(filter(None, lengths), default=None),
        seed=_integer(body, "seed", -(2**63), 2**64),
        sampling=_sampling(body),
        streams=bool(_typed(body.get("stream"), "stream", bool)),
        streams_usage=bool(_typed(streaming.get("include_usage"), "stream_options.include_usage", bool)),
    )


def _typed(value: Any, param: str, kind: type, required: bool = False) -> Any:
    names = {str: "text", bool: "true or false", dict: "an object", list: "a list"}
    demand(isinstance(value, kind) or (value is None and not required), param, f"must be {names[kind]}")
    return value


def _listed(value: Any, param: str, limit: int) -> list[Any]:
    items = _typed(value, param, list) or []
    demand(len(items) <= limit, param, f"has {len(items):,} items, but the limit is {limit:,}")
    return items


def _integer(body: dict[str, Any], name: str, low: int, high: int) -> int | None:
    value = body.get(name)
    demand(
        value is None or (type(value) is int and low <= value <= high),
        name,
        f"must be a whole number from {low} to {high}",
    )
    return value


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    given = {name: body[name] for name in _SAMPLING if body.get(name) is not None}
    for name, value in given.items():
        low, high = _SAMPLING[name]
        demand(type(value) in (int, float) and low <= value <= high, name, f"must be a number from {low} to {high}")
    if (top_k := _integer(body, "top_k", -1, 2**31 - 1)) is not None:
        given["top_k"] = max(top_k, 0)
    if given.get("temperature", 1) < _GREEDY_BELOW or given.get("top_p") == 0:
        given |= {"temperature": 0, "top_p": 1}
    return given


def _function(item: Any, param: str) -> dict[str, Any]:
    demand(
        _typed(item, param, dict, required=True).get("type", "function") == "function",
        f"{param}.type",
        'can only be "function"',
    )
    function = _typed(item.get("function"), f"{param}.function", dict, required=True)
    _typed(function.get("name"), f"{param}.function.name", str, required=True)
    return function


def _check_tool(tool: Any, param: str) -> None:
    function, param = _function(tool, param), f"{param}.function"
    for name in [name for name, value in function.items() if value is None]:
        del function[name]
    _typed(function.get("description"), f"{param}.description", str)
    parameters = _typed(function.get("parameters"), f"{param}.parameters", dict) or {}
    properties = _typed(parameters.get("properties", {}), f"{param}.parameters.properties", dict, required=True)
    for name, schema in properties.items():
        _typed(schema, f"{param}.parameters.properties.{name}", dict, required=True)


def _messages(items: list[Any], knows_developer: bool) -> list[Message]:
    demand(items, "messages", "must have a message")
    messages: list[Message] = []
    tool_names: dict[str, str] = {}
    for index, item in enumerate(items):
        param = f"messages[{index}]"
        role = _typed(item, param, dict, required=True).get("role")
        demand(role in _ROLES, f"{param}.role", f"must be one of: {', '.join(_ROLES)}")
        for name in ("audio", "function_call"):
            demand(item.get(name) is None, f"{param}.{name}", "is not supported")
        content = "" if role == "assistant" and item.get("content") is None else item.get("content")
        message: Message = {
            "role": "system" if role == "developer" and not knows_developer else role,
            "content": _text(content, f"{param}.content"),
        }
        for name in ("name", "tool_call_id", "reasoning_content"):
            if _typed(item.get(name), f"{param}.{name}", str) is not None:
                message[name] = item[name]
        if calls := _typed(item.get("tool_calls"), f"{param}.tool_calls", list):
            message["tool_calls"] = [_call(each, f"{param}.tool_calls[{at}]") for at, each in enumerate(calls)]
            tool_names |= {each["id"]: each["function"]["name"] for each in message["tool_calls"]}
        if message.get("tool_call_id") in tool_names:  # some templates show the name of a result's tool
            message.setdefault("name", tool_names[message["tool_call_id"]])
        messages.append(message)
    return messages


def _text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    demand(isinstance(content, list), param, "must be text or a list of parts")
    for index, part in enumerate(content):
        kind = _typed(part, f"{param}[{index}]", dict, required=True).get("type")
        demand(kind in ("text", "refusal"), f"{param}[{index}].type", f"is {kind!r:.40}, but only text is supported")
        _typed(part.get(kind), f"{param}[{index}].{kind}", str, required=True)
    return "".join(part[part["type"]] for part in content)


def _call(item: Any, param: str) -> dict[str, Any]:
    function, where = _function(item, param), f"{param}.function.arguments"
    arguments = parse_object(_typed(function.get("arguments"), where, str) or "{}", where)
    return {"id": _typed(item.get("id"), f"{param}.id", str) or "", **call(function["name"], arguments)}

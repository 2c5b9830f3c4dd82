"""Read the values that chat templates write as a call's arguments."""

import json
import re
from collections.abc import Mapping
from typing import Any

STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}", "=": ":"}
_REQUOTED = {"\\'": "'", '"': '\\"'}


def read_literal(
    text: str, at: int = 0, quote: str = "", verbatim_string: re.Pattern[str] | None = None
) -> tuple[Any, int]:
    """A value in JSON's or Python's notation, and where it ends.

    Keys may be bare, `(a=1)` is a mapping, and `quote` encloses strings in which nothing is escaped. So does
    `verbatim_string`, in its group `value`, but only for the values of the outermost mapping.
    """
    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}" if quote else "(?P<raw>(?!))"
    token = re.compile(rf"\s*(?:{raw}|(?P<string>{STRING})|(?P<word>[\w.+-]+)(?P<key>\s*[:=])?|[][(){{}}:=,])", re.S)
    parts, depth = [], 0
    while found := token.match(text, at):
        at, part = found.end(), found[0].strip()
        if found["raw"] is not None:
            part = json.dumps(found["raw"])
        elif found["string"]:
            part = '"' + re.sub(r'\\.|"', lambda each: _REQUOTED.get(each[0], each[0]), part[1:-1]) + '"'
        elif found["key"]:
            part = f'"{found["word"]}":'
            if depth == 1 and verbatim_string and (verbatim := verbatim_string.match(text, at)):
                at, part = verbatim.end(), part + json.dumps(verbatim["value"])
        parts.append(_AS_JSON.get(part, part))
        depth += (parts[-1] in ("[", "{")) - (parts[-1] in ("]", "}"))
        if depth <= 0:
            return json.loads(" ".join(parts), strict=False), at
    raise ValueError("the value does not end")


def typed(text: str, schema: Mapping[str, Any]) -> Any:
    """Markup writes 7 and "7" alike, so the parameter's schema decides."""
    if schema.get("type") == "string" and not (schema.get("nullable") and text in ("null", "None")):
        return text
    try:
        value, end = read_literal(text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) or text[end:].strip() else value

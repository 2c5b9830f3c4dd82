"""A config as a run's folder keeps it: without secrets."""

import json
import re
from contextlib import suppress
from typing import Any

from burnish.studio.document import to_yaml
from burnish.studio.fields import Config

# Not `pad_token` or `api_key_env`.
_SECRET_NAME = re.compile(
    r"^(token|key|auth|authorization)$|(hub|hf|auth|access|api|bearer|session)[_-]?token$"
    r"|(api|access|private)[_-]?key$|secret|passw|credential|headers$",
    re.IGNORECASE,
)
# The rest of a URL stays, so that a run which is resumed without its password fails, and takes no other database.
_IN_URLS = (
    (re.compile(r"(://[^/:\s]*):\S*@"), r"\1@"),
    (re.compile(r"(?<=[?&])[\w-]*(password|token|key|secret|sig)\w*=[^&\s]*", re.IGNORECASE), ""),
)


def redacted(config: Config) -> str:
    """As YAML, which opens by naming what it lacks. Any text under `env` may be a secret, and so may a comment."""
    left_out: list[str] = []
    kept = _kept(config, "", left_out)
    note = f"# Left out, in case they are secret: {' '.join(', '.join(left_out).split())}\n"
    return note * bool(left_out) + to_yaml(kept)


def _kept(value: Any, path: str, left_out: list[str]) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):  # an option may give its mapping as JSON
        with suppress(ValueError):
            count, kept = len(left_out), _kept(json.loads(value), path, left_out)
            return kept if len(left_out) > count else value
    if isinstance(value, str):
        for pattern, replacement in _IN_URLS:
            value, count = pattern.subn(replacement, value)
            left_out += [f"a part of {path[:-1]}"] * bool(count)
    if not isinstance(value, dict | list):
        return value
    entries = {}
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        is_text = isinstance(item, str) and not re.fullmatch(r"true|false|\d{1,2}(,\d{1,2})*", item, re.IGNORECASE)
        if _SECRET_NAME.search(str(name)) or (is_text and path == "env."):
            left_out.append(f"{path}{name}")
        else:
            entries[name] = _kept(item, f"{path}{name}.", left_out)
    return entries if isinstance(value, dict) else list(entries.values())

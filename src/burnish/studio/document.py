"""The YAML behind a form. Its text is the form's only state, so what the form has no field for is kept as typed."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from burnish.data.config_file import parse_config
from burnish.declare import check
from burnish.studio.fields import Config, Field

MOST_BYTES = 48_000  # a job gets its config in an environment variable, which holds 128 KB on Linux
_DEEPEST = 32


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Plain YAML 1.1 would leave the text `1e-5` bare, which Burnish reads as a number."""
        style = None if data.isprintable() else '"'
        with suppress(ValueError):
            float(data)
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _dumped(value: Any, flow: bool | None) -> str:
    return yaml.dump(value, Dumper=_Dumper, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=2**30)


def to_yaml(config: Config) -> str:
    return "".join(_dumped({name: value}, None if _is_nest(value) else False) for name, value in config.items())


def to_line(value: Any) -> str:
    """As a field shows it. A list goes without its brackets."""
    if value is None or isinstance(value, str):
        return value or ""
    return _dumped(value if isinstance(value, list) else [value], True).strip()[1:-1]


def _is_nest(value: Any) -> bool:
    return isinstance(value, dict | list)


def _size(value: Any, depth: int = 0) -> Iterator[int]:
    """Of each part, as often as YAML's aliases repeat it."""
    check(depth <= _DEEPEST, f"The config is nested more than {_DEEPEST} deep.")
    yield 1 if _is_nest(value) or isinstance(value, tuple) else len(str(value)) + 1
    for item in value.items() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _size(item, depth + (not isinstance(item, tuple)))


def _read(text: str) -> Config:
    too_large = f"The studio takes configs of up to {MOST_BYTES:,} bytes."
    check(len(text.encode(errors="replace")) <= MOST_BYTES, too_large)
    if all(line.strip()[:1] in ("", "#") for line in text.splitlines()):
        return {}
    config, total = parse_config(text, "The config"), 0
    for size in _size(config):
        check((total := total + size) <= MOST_BYTES, too_large)
    return config


class Document:
    def __init__(self, text: str = "") -> None:
        self.text = ""
        self.config: Config = {}
        self.write(text)

    def write(self, text: str) -> None:
        """Text that cannot be read raises, and changes nothing."""
        self.config, self.text = _read(text), text

    def key_of(self, field: Field) -> str:
        return next((name for name in field.aliases if name in self.config), field.name)

    def enter(self, field: Field, typed: Any) -> None:
        """Set a field from its widget. What makes no sense stays text, for the command's checks to explain."""
        value = typed.strip() if isinstance(typed, str) and field.kind != "text" else typed
        if value and isinstance(value, str) and field.kind != "text":
            with suppress(ValueError):
                value = _read(f"x: [{value}]" if field.kind == "list" and value[0] != "[" else f"x: {value}")["x"]
        self.set(self.key_of(field), None if typed in ("", []) else value)

    def set(self, name: str, value: Any) -> None:
        """None removes it. The other lines and the comments stay as they are."""
        wanted = {key: each for key, each in (self.config | {name: value}).items() if key != name or value is not None}
        text = self._with_entry(name, "" if value is None else to_yaml({name: value}))
        with suppress(ValueError):
            if to_yaml(_read(text)) == to_yaml(wanted):
                return self.write(text)
        self.write(to_yaml(wanted))  # such as where the entry held an anchor

    def _with_entry(self, name: str, entry: str) -> str:
        text, top = self.text, yaml.compose(self.text, yaml.SafeLoader)
        for key, value in top.value if isinstance(top, yaml.MappingNode) else ():
            if str(key.value).replace("-", "_") == name:
                while isinstance(value, yaml.CollectionNode) and not value.flow_style:  # its end takes in comments
                    value = value.value[-1][1] if isinstance(value, yaml.MappingNode) else value.value[-1]
                start, end = key.start_mark.index, len(text[: value.end_mark.index].rstrip())
                return text[:start] + (entry.rstrip() + text[end:] if entry else text[end:].partition("\n")[2])
        return text + "\n" * (bool(text) and not text.endswith("\n")) + entry

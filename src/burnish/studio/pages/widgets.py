"""Small parts of views. Text from a dataset, a model or a log passes through `shown`."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlencode

from nicegui import ui

from burnish.studio.rows import Spans
from burnish.terminal import printable

FAULTS = (ValueError, OSError, ImportError)  # those whose message is for the user
_MOST_CHARACTERS = 200_000


def shown(value: str) -> str:
    if len(value) > _MOST_CHARACTERS:
        value = f"{value[:_MOST_CHARACTERS]} [{len(value) - _MOST_CHARACTERS:,} characters left out]"
    return printable(value.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()


def box(classes: str = "") -> ui.element:
    return ui.element("div").classes(classes)


def text(value: str, classes: str = "") -> ui.label:
    return ui.label(shown(value)).classes(classes)


def say(label: ui.label, message: object) -> None:
    """It is hidden while there is nothing to say."""
    label.set_text(shown(str(message)))
    label.set_visibility(bool(label.text))


def notice(classes: str = "bad") -> ui.label:
    say(label := text("", f"notice {classes}"), "")
    return label


@contextmanager
def reporting(label: ui.label | None = None) -> Iterator[None]:
    """Show what goes wrong, in `label` or else in passing."""
    try:
        yield
    except FAULTS as error:
        if label is None:
            ui.notify(shown(str(error)), type="negative", multi_line=True)
        else:
            say(label, error)
    else:
        if label is not None:
            say(label, "")


def button(label: str, on_click: Callable[..., Any] | None, icon: str | None = None, main: bool = False) -> ui.button:
    made = ui.button(label, on_click=on_click, icon=icon, color="primary" if main else None)
    return made.props("no-caps unelevated").classes("" if main else "plain")


def field(label: str, value: str = "") -> ui.input:
    return ui.input(label, value=value).props("outlined dense spellcheck=false")


def waiting(message: str) -> None:
    with box("empty"):
        ui.spinner(size="28px")
        text(message)


def empty(icon: str, title: str, hint: str = "") -> None:
    with box("empty"):
        ui.icon(icon)
        text(title, "strong")
        text(hint)


def address(path: str, **query: Any) -> str:
    return f"{path}?{urlencode(query, doseq=True, errors='replace')}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 or float(value).is_integer() else f"{value:.4g}"


def numbers(values: Mapping[str, float]) -> None:
    for name, value in values.items():
        with box("figure"):
            text(name)
            text(number(value), "strong")


def content(value: Any) -> None:
    """Text, messages, or anything else as JSON."""
    if not (isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value)):
        text(_as_text(value), "prose")
        return
    for message in value:
        parts = (message.get(name) for name in ("reasoning_content", "content", "tool_calls"))
        with box("message"):
            text(str(message["role"]), "role")
            text("\n".join(_as_text(part) for part in parts if part), "prose")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def tokens(spans: Spans) -> None:
    with box("tokens"):
        for piece, is_trained in spans:
            text(piece, "trained" if is_trained else "")


def key(name: str) -> None:
    text(name, "key")

"""Fields that edit a document."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nicegui import ui

from burnish.studio.document import Document, to_line
from burnish.studio.fields import Field
from burnish.studio.pages.widgets import box, reporting, shown, text

_HINTS = {"list": "a, b", "mapping": "{name: value}"}


class Form:
    """`on_change` gets the field, once the document has its new value."""

    def __init__(self, document: Document, on_change: Callable[[Field], Any] = lambda _: None) -> None:
        self._document, self._on_change = document, on_change
        self._boxes: dict[str, ui.element] = {}
        self._shown: dict[str, tuple[Field, str]] = {}  # what each box stands for
        self.element = box("form")

    def show(self, fields: Sequence[Field], titled: bool = True) -> None:
        """A box that would be the same is kept, with whatever is being typed into it."""
        kept = {each.name: self._boxes[each.name] for each in fields if self._shown.get(each.name) == self._state(each)}
        for child in [each for each in self.element if each not in kept.values()]:
            child.delete()
        self._boxes, self._shown = kept, {each.name: self._state(each) for each in fields}
        with self.element:
            for group in dict.fromkeys(each.group for each in fields):
                if titled:
                    text(group, "section")
                for each in (each for each in fields if each.group == group):
                    (kept.get(each.name) or self._add(each)).move(self.element)

    def blame(self, message: str, fields: Collection[Field]) -> None:
        """Mark the first of the fields that the message names."""
        known = {each.name for each in fields}
        names = (name.replace("-", "_") for name in re.findall(r"(?:`|--)+([\w-]+)", message))
        blamed = next((name for name in names if name in known), None)
        for name, element in self._boxes.items():
            element.classes(replace="option blamed" if name == blamed else "option")

    def _state(self, field: Field) -> tuple[Field, str]:
        return field, repr(self._document.config.get(self._document.key_of(field)))

    def _add(self, field: Field) -> ui.element:
        def change(event: Any) -> Any:
            with reporting():
                self._document.enter(field, event.value)
                self._shown[field.name] = self._state(field)
                return self._on_change(field)

        with box("option") as self._boxes[field.name]:
            text(field.name, "name")
            widget = _widget(field, self._document.config.get(self._document.key_of(field)))
            widget.on_value_change(change).props["aria-label"] = field.name
            text(field.help.replace("`", ""), "help").props["title"] = field.help
        return self._boxes[field.name]


def _widget(field: Field, value: Any) -> Any:
    is_flag = field.kind == "switch" and isinstance(value, bool | None)
    if is_flag and field.default is not None:
        return ui.switch(value=field.default if value is None else value).props("dense")
    if is_flag or (field.choices and field.kind == "text" and value in (None, *field.choices)):
        choices: Any = {True: "true", False: "false"} if is_flag else list(field.choices)
        widget: Any = ui.select(choices, value=value, with_input=True, clearable=True).props("options-dense")
    else:
        widget = ui.input(value=shown(to_line(value))).props("debounce=150 spellcheck=false autocomplete=off")
    widget.props["placeholder"] = to_line(field.default) or ", ".join(field.choices) or _HINTS.get(field.kind, "")
    return widget.props("outlined dense")

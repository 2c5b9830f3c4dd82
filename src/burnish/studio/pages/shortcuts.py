"""Keys and clicks that apply to the displayed item: the element with a `data-item` attribute.

The browser sends the item's id with each input, so an input never applies to a later item. It sends an empty id during
the item's fade-in animation (see `style.css`), so a repeated key or click never applies to an item that is unread.
"""

from collections.abc import Callable
from typing import Any

from nicegui import ui

from burnish.studio.pages.widgets import button, key

_ITEM_ID = """((element) => (element && !element.getAnimations().length ? element.dataset.item : ""))(
    document.querySelector("[data-item]"))"""
_IS_PLAIN_KEYDOWN = 'e.action === "keydown" && !(e.ctrlKey || e.metaKey || e.altKey)'
_ON_KEY = f"(e) => {_IS_PLAIN_KEYDOWN} && emit(e.key.toLowerCase(), {_ITEM_ID})"
_ON_CLICK = f"(e) => e.detail < 2 && emit({_ITEM_ID})"  # `detail` is the click count
# The browser clears the input itself. An update from the server could arrive in the middle of the next number.
_ON_ENTER = f"""(e) => {{
    const itemId = {_ITEM_ID};
    if (!itemId || !e.target.value.trim()) return;
    emit(e.target.value, itemId);
    e.target.value = "";
    e.target.dispatchEvent(new Event("input"));
}}"""
_ON_LETTER = f"""(e) => {{
    if (!/^[a-df-z]$/i.test(e.key) || e.ctrlKey || e.metaKey || e.altKey) return;
    e.preventDefault();
    if (!e.repeat && !e.target.value) emit(e.key.toLowerCase(), {_ITEM_ID});
}}"""

InputHandler = Callable[[str, str], Any]  # receives the key or the text, and the item's id


def bind_keys(handler: InputHandler) -> None:
    _create_keyboard().on("key", lambda event: handler(*event.args), js_handler=_ON_KEY)


def create_key_button(label: str, key_name: str, key_label: str, handler: InputHandler) -> ui.button:
    """Create a button that is equivalent to pressing `key_name`."""
    with button(label, None) as key_button:
        key(key_label)
    return key_button.on("click", lambda event: handler(key_name, event.args), js_handler=_ON_CLICK)


def create_number_input(label: str, focus_keys: str, on_submit: InputHandler, on_key: InputHandler) -> None:
    """Create an input that Enter submits and Escape leaves. Typing one of `focus_keys` anywhere focuses it.

    Letters other than the exponent's `e` remain shortcuts while it is empty, and go to `on_key`.
    """
    number_input = ui.input(label).props("outlined dense inputmode=decimal autocomplete=off").classes("number-input")
    number_input.on("keydown.enter", lambda event: on_submit(*event.args), js_handler=_ON_ENTER)
    number_input.on("keydown", lambda event: on_key(*event.args), js_handler=_ON_LETTER)
    number_input.on("keydown.esc", js_handler="(e) => e.target.blur()")
    focus = 'document.querySelector(".number-input input").focus()'
    _create_keyboard().on("key", js_handler=f"(e) => {_IS_PLAIN_KEYDOWN} && {focus_keys!r}.includes(e.key) && {focus}")


def _create_keyboard() -> ui.keyboard:
    return ui.keyboard(repeating=False, ignore=["input", "textarea", "select"])

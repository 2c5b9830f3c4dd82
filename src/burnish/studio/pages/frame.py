"""What stands around every view."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nicegui import ui

from burnish.studio.pages.widgets import box, text

ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">'
    '<circle cx="16" cy="16" r="12" fill="none" stroke="#e08a2e" stroke-width="7"/></svg>'
)
_STYLE = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
_VIEWS = (
    ("/", "Runs", "show_chart"),
    ("/new", "New run", "add_circle_outline"),
    ("/data", "Data", "subject"),
    ("/label", "Label pairs", "compare_arrows"),
    ("/score", "Score episodes", "star_outline"),
)


@contextmanager
def frame(view: str, title: str) -> Iterator[ui.element]:
    """Yields the row that holds the title, for buttons."""
    ui.add_head_html(f"<style>{_STYLE}</style>")
    ui.colors(primary="#b4560f", negative="#c0362c", positive="#1d7a4c")
    with ui.element("nav").classes("sidebar"):
        with box("brand"):
            box("ring")
            text("Burnish")
            text("studio", "light")
        for path, name, icon in _VIEWS:
            with ui.link(target=path).classes("current" if path == view else "") as link:
                link.props["title"] = link.props["aria-label"] = name  # a narrow sidebar hides the text
                ui.icon(icon)
                text(name)
    with ui.element("main").classes("view"):
        with box("heading") as heading:
            text(title, "title").props("role=heading aria-level=1")
        yield heading

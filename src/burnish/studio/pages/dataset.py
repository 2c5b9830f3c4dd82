"""A dataset's rows, with the tokens that train marked."""

from contextlib import suppress

from nicegui import ui

from burnish.declare import check
from burnish.studio import rows
from burnish.studio.document import Document
from burnish.studio.fields import fields_of
from burnish.studio.pages import widgets
from burnish.studio.pages.form import Form
from burnish.studio.pages.frame import frame
from burnish.studio.pages.widgets import address, box, button, reporting, say, text
from burnish.studio.workspace import Workspace

_PAGE = 10
_BASIC = ("dataset_name", "model_name_or_path")
# What is for the terminal, for other rows than those that train, or would run a model's own code.
_NOT_HERE = (
    *("row", "color", "per_device_train_batch_size", "gradient_accumulation_steps", "dataset_num_proc"),
    *("dataset_test_split", "eval_dataset_name", "test_split_size", "ignore_bias_buffers", "trust_remote_code"),
)


class DatasetPage:
    def __init__(self, workspace: Workspace, options: str, start: int) -> None:
        self._workspace, self._document = workspace, Document()
        with suppress(ValueError):
            self._document.write(options or workspace.drafts.form_texts.get("/data", ""))
        self._fields = [each for each in fields_of("data show", {}) if each.name not in _NOT_HERE]
        with frame("/data", "Data"):
            with box("card stack").on("keydown.enter", lambda: ui.timer(0.2, lambda: self._show(0), once=True)):
                self._form = Form(self._document, lambda _: self._save_form())
                with box("bar"):
                    self._all = ui.switch("All options", on_change=self._draw_form).props("dense")
                    box("grow")
                    button("Show rows", lambda: self._show(0), "subject", main=True)
            self._fault, self._note = widgets.notice(), widgets.notice("")
            self._bar, self._list = box("bar"), box("stack")
        self._draw_form()
        if options and self._document.config:
            ui.timer(0, lambda: self._show(max(start, 0)), once=True)

    def _save_form(self, start: int = 0) -> None:
        """A reload restores the form from the URL, and the sidebar's link restores it from the workspace."""
        self._workspace.drafts.form_texts["/data"] = self._document.text
        with self._form.element:
            ui.navigate.history.replace(address("", options=self._document.text, start=start))

    def _draw_form(self) -> None:
        config = self._document.config
        wanted = [each for each in self._fields if self._all.value or each.name in _BASIC or each.name in config]
        self._form.show(wanted, titled=False)

    async def _show(self, start: int) -> None:
        config = self._document.config
        data, encoding = (
            {each.name: config[each.name] for each in self._fields if each.name in config and each.group == group}
            for group in ("data", "encoding")
        )
        self._save_form(start)
        self._bar.clear()
        with self._list.clear():
            widgets.waiting("Reading the dataset")
        page = None
        with reporting(self._fault):
            check(bool(data.get("dataset_name") or data.get("datasets")), "Name a dataset.")
            page = await self._workspace.reader.call(rows.page, data, encoding, start, _PAGE)
        self._list.clear()
        say(self._note, page.note.replace("`", "") if page else "")
        if page:
            self._draw_bar(page, start, has_model="model_name_or_path" in encoding)
            with self._list:
                for row in page.rows:
                    _draw(row)

    def _draw_bar(self, page: rows.Page, start: int, has_model: bool) -> None:
        with self._bar.clear():
            text(f"{page.total:,} rows", "strong")
            if has_model:
                widgets.tokens([("Trained tokens look like ", False), ("this", True)])
            else:
                text("Name a model to see which tokens train.", "muted")
            box("grow")
            row = ui.number("Go to row", min=0, max=page.total - 1).props("outlined dense").classes("short")
            row.on("keydown.enter", lambda: self._show(min(max(int(row.value or 0), 0), page.total - 1)))
            button("Previous", lambda: self._show(max(start - _PAGE, 0))).enabled = start > 0
            button("Next", lambda: self._show(start + _PAGE)).enabled = start + _PAGE < page.total


def _draw(row: rows.ShownRow) -> None:
    with box("card stack entry"):
        for at, sequence in enumerate(row.sequences or [None]):
            with box("bar"):
                text(f"Row {row.number:,}" * (not at), "strong")
                text(sequence.title if sequence else "", "section")
                text(row.note.replace("`", "") * (not at), "warning grow")
                widgets.numbers({"tokens": sequence.tokens, "trained": sequence.trained} if sequence else {})
            if sequence:
                widgets.tokens(sequence.spans)
        for name, value in row.columns.items():
            with box("passage"):
                text(name, "section")
                widgets.content(value)

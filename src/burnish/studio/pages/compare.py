"""Several runs' curves together, and the options in which they differ."""

import asyncio
from collections.abc import Sequence
from typing import Any

from nicegui import ui

from burnish.studio.document import to_line
from burnish.studio.pages import widgets
from burnish.studio.pages.charts import Charts
from burnish.studio.pages.frame import frame
from burnish.studio.pages.widgets import box, reporting, shown, text
from burnish.studio.run_options import find_differences
from burnish.studio.workspace import Workspace


def options_table(titles: Sequence[str], rows: dict[str, list[Any]]) -> None:
    columns = [
        {"name": str(at), "field": str(at), "label": shown(title), "align": "left"}
        for at, title in enumerate(("Option", *titles))
    ]
    cells = [{str(at): shown(to_line(each)) for at, each in enumerate((name, *row))} for name, row in rows.items()]
    ui.table(columns=columns, rows=cells, row_key="0").props("flat dense wrap-cells").classes("card options")


class ComparePage:
    def __init__(self, workspace: Workspace, names: Sequence[str]) -> None:
        self._workspace, self._names = workspace, names
        self._differences: dict[str, list[Any]] = {}
        with frame("/", f"Comparing {len(names)} runs"):
            self._fault = widgets.notice()
            self._charts = Charts(workspace)
            self._table = box("stack")
        ui.timer(2, self._refresh)

    async def _refresh(self) -> None:
        with reporting(self._fault):
            runs = [await self._workspace.run_named(name) for name in self._names]
            await self._charts.refresh(runs)
            if (found := await asyncio.to_thread(find_differences, runs)) != self._differences:
                self._differences = found
                with self._table.clear():
                    text("Options that differ", "section")
                    options_table(self._names, found)

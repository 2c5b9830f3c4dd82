"""The list of runs."""

import time
from typing import Any

from nicegui import ui

from burnish.studio.pages import widgets
from burnish.studio.pages.frame import frame
from burnish.studio.pages.widgets import address, box, button, number, reporting, shown
from burnish.studio.runs import Run
from burnish.studio.workspace import Workspace

_COLUMNS = {"name": "Run", "kind": "Kind", "state": "State", "steps": "Step", "latest": "Latest", "age": "Updated"}
_CELLS = {
    "name": '<a :href="props.row.link" class="strong">{{ props.value }}</a>',
    "state": '<span class="state" :class="props.value">{{ props.value }}</span>',
}
_UNITS = ((86400, "d"), (3600, "h"), (60, "min"))


def steps_of(run: Run) -> str:
    return "" if run.step is None else number(run.step) + (f" of {number(run.goal)}" if run.goal else "")


def _row(run: Run) -> dict[str, Any]:
    age = time.time() - run.updated
    return {
        "name": shown(run.name),
        "link": address("run", name=run.name),
        "kind": shown(run.kind),
        "state": run.state,
        "steps": steps_of(run),
        "latest": f"{run.headline[0]} {number(run.headline[1])}" if run.headline else "",
        "age": next((f"{age // size:.0f} {unit} ago" for size, unit in _UNITS if age >= size), "just now"),
    }


class RunsPage:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        with frame("/", "Runs") as heading:
            with heading:
                box("grow")
                search = widgets.field("Find a run").props("clearable")
                self._compare = button("Compare", self._open_comparison, "stacked_line_chart")
                button("New run", lambda: ui.navigate.to("/new"), "add", main=True)
            self._fault = widgets.notice()
            columns = [
                {
                    "name": name,
                    "field": name,
                    "label": label,
                    "align": "left",
                    "sortable": name in ("name", "kind", "state"),
                }
                for name, label in _COLUMNS.items()
            ]
            self._table = ui.table(columns=columns, rows=[], row_key="name", selection="multiple", pagination=25)
            self._table.props("flat hide-no-data").classes("card runs").bind_filter_from(search, "value")
            for name, cell in _CELLS.items():
                self._table.add_slot(f"body-cell-{name}", f'<q-td :props="props">{cell}</q-td>')
            self._table.on_select(lambda: self._compare.set_enabled(len(self._table.selected) > 1))
            self._compare.disable()
            with box("card") as self._none:
                hint = "Launch one here, or start one from a shell with its output_dir in the studio's folder of runs."
                widgets.empty("show_chart", "No runs yet", hint)
            self._none.visible = False
        ui.timer(2, self._refresh)

    async def _refresh(self) -> None:
        with reporting(self._fault):
            rows = list(map(_row, await self._workspace.all_runs()))
            if rows != self._table.rows:
                self._table.rows = rows
            self._table.visible, self._none.visible = bool(rows), not rows

    def _open_comparison(self) -> None:
        ui.navigate.to(address("/compare", name=[row["name"] for row in self._table.selected]))

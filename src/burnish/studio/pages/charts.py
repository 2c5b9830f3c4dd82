"""Live curves of one or more runs."""

import asyncio
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from nicegui import ui

from burnish.studio.curves import Curve, smoothed
from burnish.studio.pages import widgets
from burnish.studio.pages.widgets import box, number, say, shown, text
from burnish.studio.runs import HEADLINES, Run
from burnish.studio.workspace import Workspace

_COLOURS = ("#c9650f", "#2563a8", "#1d8a62", "#8a4fb5", "#c0365c", "#5b6675", "#9a8a10", "#0f8fa8")
_FIRST = (*HEADLINES, "eval_reward", "eval/mean_return", "eval_loss", "rewards/accuracies", "mean_token_accuracy")
_SHOWN_AT_FIRST = 6
_AXIS = {"type": "value", "axisLine": {"show": False}, "axisTick": {"show": False}, "axisLabel": {"color": "#78808c"}}
_LOOK = {
    "animation": False,
    "textStyle": {"fontFamily": "Roboto"},
    "grid": {"left": 4, "right": 16, "top": 12, "bottom": 4, "containLabel": True},
    # ECharts escapes the names in its own tooltip, but would not in one from a `formatter`.
    "tooltip": {"trigger": "axis", "confine": True, ":valueFormatter": "(value) => +(+value).toPrecision(4)"},
    "xAxis": _AXIS | {"splitLine": {"show": False}, "splitNumber": 4, "minInterval": 1},
    "yAxis": _AXIS | {"scale": True, "splitNumber": 4, "splitLine": {"lineStyle": {"color": "#eeece8"}}},
}


class _Chart:
    def __init__(self, metric: str) -> None:
        self._drawn: Any = None
        with box("card chart"):
            with box("bar"):
                text(metric, "strong grow")
                self._warning, self._last = text("", "warning"), text("", "muted")
            self._chart = ui.echart(_LOOK | {"series": []}, renderer="svg")

    def draw(self, curves: dict[str, Curve], colours: dict[str, str], smoothing: float) -> None:
        if self._drawn == (curves, colours, smoothing):
            return
        self._drawn, series = (curves, colours, smoothing), []
        for name, (points, _) in curves.items():
            look = {"type": "line", "color": colours[name], "symbol": "circle", "symbolSize": 5}
            spread = [(each.step, value) for each in points for value in dict.fromkeys((each.low, each.high))]
            faint = {"lineStyle": {"opacity": 0.2, "width": 1}, "silent": True, "tooltip": {"show": False}}
            series.append(
                look | faint | {"symbol": "none", "data": spread if smoothing or len(spread) > len(points) else []}
            )
            series.append(
                look | {"name": shown(name), "data": smoothed(points, smoothing), "showSymbol": len(points) < 20}
            )
        self._chart.options["series"] = series
        self._chart.update()
        ends = [each.points[-1].mean for each in curves.values() if each.points]
        say(self._last, number(ends[0]) if len(ends) == 1 else "")
        not_finite = sum(each.not_finite for each in curves.values())
        say(self._warning, f"{not_finite:,} not finite" if not_finite else "")


class Charts:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._curves: dict[str, dict[str, Curve]] = {}  # by metric, and then by run and stage
        self._charts: dict[str, _Chart] = {}
        self._colours: dict[str, str] = {}
        self._chosen: list[str] | None = None  # until the user chooses
        with box("bar"):
            self._legend = box("bar legend grow")
            text("Smoothing", "muted")
            self._smoothing = ui.slider(min=0, max=0.98, step=0.02, value=0, on_change=self._draw).classes("smoothing")
            self._metrics = ui.select([], multiple=True, on_change=self._choose).classes("metrics")
            self._metrics.props('outlined dense options-dense display-value="Metrics" aria-label=Metrics')
        with box("charts") as self._grid:
            widgets.waiting("Reading the metrics")
        self._is_empty = False

    async def refresh(self, runs: Sequence[Run]) -> None:
        curves: dict[str, dict[str, Curve]] = {}
        for run in runs:
            own = await asyncio.to_thread(self._workspace.curves_of(run.folder).read)
            has_stages = len({stage for stages in own.values() for stage in stages}) > 1
            for metric, stages in own.items():
                for stage, curve in stages.items():
                    curves.setdefault(shown(metric), {})[f"{run.name} · {stage}" if has_stages else run.name] = curve
        self._curves = curves
        self._draw()

    def _usual(self) -> list[str]:
        """A total at the end of a run makes no curve."""
        sizes = {name: max(len(each.points) for each in own.values()) for name, own in self._curves.items()}
        enough = min(max(sizes.values(), default=0), 2)
        names = dict.fromkeys([*(name for name in _FIRST if name in sizes), *sizes])
        return [name for name in names if sizes[name] >= enough or name in HEADLINES[:3]][:_SHOWN_AT_FIRST]

    def _choose(self) -> None:
        if self._metrics.value != [*self._charts]:
            self._chosen = list(self._metrics.value)
            self._draw()

    def _draw(self) -> None:
        names = [name for name in (self._usual() if self._chosen is None else self._chosen) if name in self._curves]
        if names != [*self._charts] or (not names and not self._is_empty):
            self._is_empty = not names
            self._grid.clear()
            with self._grid:
                self._charts = {name: _Chart(name) for name in names}
                if not self._curves:
                    widgets.empty("show_chart", "No metrics yet", "They appear as the run logs them.")
        if self._metrics.options != sorted(self._curves) or self._metrics.value != names:
            self._metrics.set_options(sorted(self._curves), value=names)
        lines = dict.fromkeys(line for own in self._curves.values() for line in own)
        if lines.keys() != self._colours.keys():
            self._colours = dict(zip(lines, cycle(_COLOURS)))
            self._legend.clear()
            with self._legend:
                for line, colour in self._colours.items() if len(lines) > 1 else ():
                    text(line).style(f"--colour: {colour}")
        for name, chart in self._charts.items():
            chart.draw(self._curves[name], self._colours, self._smoothing.value)

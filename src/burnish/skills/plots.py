"""Traces of episodes, and which skill acted when."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#B8A800", "#7A5195", "#777777")
_MOST_SENSORS, _MOST_ACTIONS, _COLUMNS = 12, 4, 2
_LONGEST_LABEL = 48
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
# In inches. A layout engine would take longer than the drawing.
_WIDTH, _LEFT, _RIGHT, _BETWEEN, _PANEL, _GAP, _LANE = 10.0, 0.85, 0.15, 0.7, 1.15, 0.5, 0.18


def colours(skills: Sequence[str]) -> dict[str, str]:
    return dict(zip(skills, itertools.cycle(_PALETTE)))


def _runs(trace: Mapping[str, Any]) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """For each skill, the first step and the length of each of its turns."""
    runs: dict[str, list[tuple[int, int]]] = {}
    start = trace["first_step"]
    for skill, steps in itertools.groupby(trace["acting"]):
        runs.setdefault(skill, []).append((start, length := len(list(steps))))
        start += length
    yield from runs.items()


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def draw(traces: Sequence[Mapping[str, Any]], colour_of: Mapping[str, str]) -> bytes:
    """A PNG. The first episode is drawn dark, over the colours of its skills, and the others grey."""
    first = traces[0]
    series = [("sensors", name) for name in list(first["sensors"])[:_MOST_SENSORS]]
    series += [*(("actions", name) for name in list(first["actions"])[:_MOST_ACTIONS]), ("reward", "reward")]
    skills = [skill for skill in colour_of if any(skill in trace["acting"] for trace in traces)]
    is_divided, rows = len(colour_of) > 1, math.ceil(len(series) / _COLUMNS)
    legend, lanes = 0.15 + 0.22 * math.ceil(len(skills) / 4), _LANE * len(traces)
    top = legend + lanes + _GAP + 0.1 if is_divided else 0.3
    height, span = top + rows * (_PANEL + _GAP), (_WIDTH - _LEFT - _RIGHT - _BETWEEN) / _COLUMNS
    limits = (
        min(each["first_step"] for each in traces),
        max(each["first_step"] + len(each["acting"]) for each in traces),
    )
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks many scripts, which the page's tables show
        figure = Figure(figsize=(_WIDTH, height))

        def axes_at(left: float, down: float, wide: float, tall: float) -> Any:
            return figure.add_axes(
                (left / _WIDTH, 1 - (down + tall) / height, wide / _WIDTH, tall / height), xlim=limits
            )

        if is_divided:
            _draw_lanes(axes_at(_LEFT, legend, _WIDTH - _LEFT - _RIGHT, lanes), traces, colour_of)
            patches, corner = [Patch(color=colour_of[skill]) for skill in skills], (_LEFT / _WIDTH, 1)
            figure.legend(
                patches, list(map(_short, skills)), loc="upper left", bbox_to_anchor=corner, ncols=4, frameon=False
            )
        for index, (kind, name) in enumerate(series):
            row, column = divmod(index, _COLUMNS)
            axes = axes_at(_LEFT + column * (span + _BETWEEN), top + row * (_PANEL + _GAP), span, _PANEL)
            _draw_series(axes, traces, kind, name)
            for skill, runs in _runs(first) if is_divided else ():
                place = axes.get_xaxis_transform()
                axes.broken_barh(runs, (0, 1), transform=place, facecolor=colour_of[skill], alpha=0.16, zorder=0)
            if index >= len(series) - _COLUMNS:
                axes.set_xlabel("Step")
        figure.savefig(picture := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    return picture.getvalue()


def _draw_lanes(axes: Any, traces: Sequence[Mapping[str, Any]], colour_of: Mapping[str, str]) -> None:
    for lane, trace in enumerate(traces):
        for skill, runs in _runs(trace):
            axes.broken_barh(runs, (lane - 0.4, 0.8), facecolor=colour_of[skill])
    axes.set_yticks(range(len(traces)), [f"Trace {number + 1}" for number in range(len(traces))])
    axes.set_ylim(len(traces) - 0.5, -0.6)
    axes.spines["left"].set_visible(False)
    axes.tick_params("y", length=0)


def _draw_series(axes: Any, traces: Sequence[Mapping[str, Any]], kind: str, name: str) -> None:
    for number, trace in reversed(list(enumerate(traces))):
        values = np.array(trace[kind] if kind == "reward" else trace[kind].get(name, []), float)
        style = {"color": "#b0b0b0", "linewidth": 0.8} if number else {"color": "#1a1a1a", "linewidth": 1.3}
        if kind != "sensors":  # these hold for a whole step
            values, style = np.append(values, values[-1:]), style | {"drawstyle": "steps-post"}
        axes.plot(trace["first_step"] + np.arange(len(values)), values, **style)
    axes.set_title(_short(name), loc="left", y=1, pad=3, fontsize=9, fontweight="bold")
    axes.locator_params("y", nbins=5, min_n_ticks=3)
    axes.locator_params("x", nbins=6, integer=True)
    axes.yaxis.set_major_formatter("{x:.5g}")

"""The result of an evaluation, as JSON and as a page."""

import base64
import importlib
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from burnish.declare import check
from burnish.runs.outputs import REPORT_OUTPUTS
from burnish.skills.ledger import write_json
from burnish.terminal import printable

DATA, PAGE = REPORT_OUTPUTS


@dataclass
class Report:
    """`report["name"]` is what was found in that scenario.

    It has `episodes`, `success_rate`, `mean_return`, `mean_length`, why they `ended`, the share of steps in which each
    skill `acted`, the statistics of the `sensors`, and some `traces`.
    """

    name: str
    scenarios: dict[str, dict[str, Any]] = field(repr=False)
    notes: list[str]

    def __getitem__(self, scenario: str) -> dict[str, Any]:
        return self.scenarios[scenario]

    @property
    def success_rate(self) -> float | None:
        """The mean over the scenarios, or None if the teacher does not say what success is."""
        rates = [each["success_rate"] for each in self.scenarios.values() if each["success_rate"] is not None]
        return sum(rates) / len(rates) if rates else None

    def __str__(self) -> str:
        lines = list(self.notes)
        for name, found in self.scenarios.items():
            rate = "" if found["success_rate"] is None else f"{found['success_rate']:.0%} succeeded, "
            ended = ", ".join(f"{why}: {count}" for why, count in found["ended"].items())
            lines.append(
                f"{name}: {found['episodes']} episodes, {rate}mean return {found['mean_return']:.4g} ({ended})"
            )
        return printable("\n".join(lines))

    def html(self) -> str:
        """One page, which loads nothing and runs nothing."""
        jinja, plots = (importlib.import_module(name) for name in ("jinja2", "burnish.skills.plots"))
        skills = list(dict.fromkeys(skill for found in self.scenarios.values() for skill in found["acted"]))
        colours = plots.colours(skills)
        pictures = {
            name: base64.b64encode(plots.draw(found["traces"], colours)).decode()
            for name, found in self.scenarios.items()
            if found["traces"]
        }
        template = jinja.Template(files("burnish.skills").joinpath(PAGE).read_text(encoding="utf-8"), autoescape=True)
        return template.render(report=self, pictures=pictures, colours=colours)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write `report.json` and `report.html`, and return the page's path."""
        folder = Path(folder)
        taken = any((folder / name).exists() for name in (DATA, PAGE))
        check(overwrite or not taken, f"{folder} holds another report. Choose another folder, or pass `overwrite`.")
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / DATA, asdict(self), indent=None)
        (folder / PAGE).write_text(self.html(), encoding="utf-8", errors="replace")
        return folder / PAGE

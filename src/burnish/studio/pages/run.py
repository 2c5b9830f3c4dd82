"""One run: how it stands, its curves, its log, its episodes and its options."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from nicegui import ui

from burnish.studio import control_runs
from burnish.studio.document import Document
from burnish.studio.drafts import Draft
from burnish.studio.fields import CONTROL_RESUME
from burnish.studio.jobs import GOING, find_config_job
from burnish.studio.pages import widgets
from burnish.studio.pages.charts import Charts
from burnish.studio.pages.compare import options_table
from burnish.studio.pages.episodes import EpisodeList
from burnish.studio.pages.frame import frame
from burnish.studio.pages.launch import open_draft
from burnish.studio.pages.runs import steps_of
from burnish.studio.pages.widgets import box, button, reporting, say, shown, text
from burnish.studio.run_options import read_run_options
from burnish.studio.runs import Run, can_resume, find_model_directory
from burnish.studio.tails import PAGE_BYTES, LogPage, read_log
from burnish.studio.workspace import Workspace

_TABS = ("Curves", "Log", "Episodes", "Options")
_NO_LOG = "A run that the studio did not launch shows its output here if you send that to a .log file in its folder."


class _Log:
    def __init__(self, on_turn: Callable[[], Awaitable[None]]) -> None:
        self._on_turn = on_turn
        self._page = LogPage("", 0, 0, 0)
        self._end: int | None = None  # while it follows the file
        with box("bar") as self._bar:
            self._file = ui.select([], on_change=lambda: self._turn(None)).props("outlined dense options-dense")
            self._place = text("", "muted grow")
            self._earlier = button("Earlier", lambda: self._turn(self._page.start), "expand_less")
            self._later = button("Later", lambda: self._turn(self._page.end + PAGE_BYTES // 2), "expand_more")
            self._latest = button("Follow", lambda: self._turn(None), "vertical_align_bottom")
        with box("log") as self._window:
            self._text = text("")
        with box("card") as self._none:
            widgets.empty("notes", "No log", _NO_LOG)
        self._bar.visible = self._window.visible = self._none.visible = False

    async def _turn(self, end: int | None) -> None:
        self._end = end
        await self._on_turn()

    async def refresh(self, run: Run) -> None:
        logs = await asyncio.to_thread(
            lambda: {str(each): shown(str(each.relative_to(run.folder))) for each in run.logs}
        )
        self._window.visible, self._none.visible = bool(logs), not logs
        if logs:
            if logs != self._file.options:
                self._file.set_options(logs, value=[*logs][-1])
            self._file.visible = len(logs) > 1
            self._page = page = await asyncio.to_thread(read_log, Path(self._file.value), self._end)
            self._text.set_text(shown(page.text))
            is_part = page.end - page.start < page.size
            self._bar.visible = is_part or len(logs) > 1
            self._place.set_text(f"Bytes {page.start:,} to {page.end:,} of {page.size:,}" * is_part)
            self._earlier.enabled, self._later.enabled = page.start > 0, page.end < page.size
            self._latest.enabled = self._end is not None


class RunPage:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._run: Run | None = None
        with frame("/", name) as heading:
            with heading:
                self._state, self._about = text(""), text("", "muted grow")
                self._copy = button("Copy to a new run", self._copy_run, "content_copy")
                self._resume = button("Resume", self._resume_run, "replay")
                self._stop = button("Stop", self._confirm_stop, "stop")
                self._copy.visible = self._resume.visible = self._stop.visible = False
            self._fault, self._failure = widgets.notice(), widgets.notice("bad failure")
            with box("card bar model-path") as self._model_bar:
                text("Saved model", "section")
                self._model_path = text("", "path grow")
                button("Copy the path", lambda: ui.clipboard.write(self._model_path.text), "content_copy")
            self._model_bar.visible = False
            with ui.tabs().props("no-caps dense align=left active-color=primary") as self._tabs:
                for each in _TABS:
                    ui.tab(each)
            self._tabs.value = _TABS[0]
            panels = [box("stack").bind_visibility_from(self._tabs, "value", value=each) for each in _TABS]
            with panels[0]:
                self._charts = Charts(workspace)
            with panels[1]:
                self._log = _Log(self._refresh)
            with panels[2]:
                self._episodes = EpisodeList(workspace)
            self._options = panels[3]
        with ui.dialog() as self._dialog, box("card stack"):
            text("Stop this run?", "strong")
            text("What it has learned since its last checkpoint may be lost.")
            with box("bar end"):
                button("Let it run", lambda: self._dialog.submit(False))
                button("Stop it", lambda: self._dialog.submit(True), main=True)
        self._tabs.on_value_change(self._open_tab)
        ui.timer(1, self._refresh)

    async def _refresh(self) -> None:
        with reporting(self._fault):
            run = await self._workspace.run_named(self._name)
            self._run, last = run, run.jobs[-1] if run.jobs else None
            self._state.classes(replace=f"state {run.state}").set_text(run.state)
            about = (run.kind, "Ray job" * bool(last and last.ray_address), steps_of(run) and f"step {steps_of(run)}")
            self._about.set_text(shown(" · ".join(filter(None, about))))
            self._stop.visible, self._copy.visible = run.state in GOING, bool(find_config_job(run.jobs))
            self._resume.visible = await asyncio.to_thread(can_resume, run)
            model_directory = await asyncio.to_thread(find_model_directory, run) if run.state == "finished" else None
            self._model_bar.visible = model_directory is not None
            self._model_path.set_text(shown(str(model_directory or "")))
            if last and run.state == "failed":
                say(self._failure, await asyncio.to_thread(last.why_failed))
            else:
                say(self._failure, self._workspace.ray_faults.get(last.id, "") if last and run.state in GOING else "")
            if self._tabs.value == "Curves":
                await self._charts.refresh([run])
            elif self._tabs.value == "Log":
                await self._log.refresh(run)

    async def _open_tab(self) -> None:
        await self._refresh()
        if self._run and self._tabs.value == "Episodes":
            await self._episodes.show(self._run)
        elif self._run and self._tabs.value == "Options":
            with reporting():
                options = await asyncio.to_thread(read_run_options, self._run)
                with self._options.clear():
                    if options:
                        options_table(["Value"], {name: [value] for name, value in options.items()})
                    else:
                        widgets.empty("tune", "No options yet", "The run notes them with its first checkpoint.")

    async def _confirm_stop(self) -> None:
        if await self._dialog and self._run:
            with reporting():
                await self._workspace.stop(self._run)

    def _copy_run(self) -> None:
        assert self._run is not None
        with reporting():
            self._open_form(self._run, is_resume=False)

    async def _resume_run(self) -> None:
        run = self._run
        assert run is not None
        with reporting():
            if not run.has_control_agent:
                self._open_form(run, is_resume=True)
                return
            code_paths = await self._workspace.reader.call(control_runs.read_code_paths, run.folder)
            yaml_text = control_runs.build_resume_text(self._workspace.as_typed(run.folder), code_paths)
            module_directory = run.module_directory if code_paths else None
            open_draft(self._workspace, Draft(CONTROL_RESUME, yaml_text, module_directory, resumed_run=run.name))

    def _open_form(self, run: Run, is_resume: bool) -> None:
        job = find_config_job(run.jobs)
        assert job is not None
        document = Document(job.config_file.read_text(encoding="utf-8"))
        document.set("output_dir", self._workspace.as_typed(run.folder) if is_resume else None)
        document.set("resume_from_checkpoint", is_resume or None)
        draft = Draft(job.record["command"], document.text, run.module_directory)
        open_draft(self._workspace, draft._replace(resumed_run=run.name) if is_resume else draft)

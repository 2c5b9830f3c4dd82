"""Assign rewards to the episodes that await them, by keyboard."""

import asyncio
import math

from nicegui import ui

from burnish.experience.buffer import Record
from burnish.studio import episodes
from burnish.studio.pages import shortcuts, widgets
from burnish.studio.pages.frame import frame
from burnish.studio.pages.widgets import address, box, button, reporting, say, shown, text
from burnish.studio.scoring_session import UNDO_SECONDS, Score, ScoringSession, parse_reward
from burnish.studio.workspace import Workspace

_REWARD_BY_KEY = {"1": 0.0, "2": 0.25, "3": 0.5, "4": 0.75, "5": 1.0, "n": math.nan, "s": None}
_NUMBER_KEYS = "06789.-"  # these start a number and are not shortcuts
_POLL_SECONDS = 1.0
_NO_RUN = "Episodes wait when a workflow of burnish run returns LATER, or when they come through burnish serve."
_KEY_HINT = (
    f"A reward can be undone for {UNDO_SECONDS:g} seconds, and is then final. "
    "In the reward field, Enter submits and Esc returns to the digit shortcuts."
)


class ScorePage:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name
        self._session: ScoringSession | None = None
        self._rendered_state: tuple[str | None, bool] | None = None
        self._lock = asyncio.Lock()
        with frame("/score", "Score episodes") as heading:
            with heading:
                self._counts = text("", "muted grow").props("role=status")
                self._group = widgets.field("Group, for served episodes").classes("wide")
                self._runs = ui.select([], label="Run", on_change=self._select_run).classes("command")
                self._runs.props("outlined dense options-dense")
            self._read_error, self._input_error = widgets.notice(), widgets.notice()
            with box("card") as self._no_buffer:
                widgets.empty("star_outline", f"{name} has no buffer yet" if name else "No run has a buffer", _NO_RUN)
            self._no_buffer.visible = False
            self._stage = box("stack")
            self._build_controls()
        shortcuts.bind_keys(self._handle_key)
        ui.timer(_POLL_SECONDS, self._poll_buffer)

    def _build_controls(self) -> None:
        """These are never rebuilt, so the reward input keeps its focus from one episode to the next."""
        with box("stack controls") as self._controls:
            with box("bar keys"):
                for key_name, reward in _REWARD_BY_KEY.items():
                    label = "Skip" if reward is None else "No reward" if math.isnan(reward) else f"{reward:.2f}"
                    shortcuts.create_key_button(label, key_name, key_name.upper(), self._handle_key)
                shortcuts.create_number_input("Another reward", _NUMBER_KEYS, self._handle_number, self._handle_key)
            with box("bar keys"):
                self._undo_button = shortcuts.create_key_button("Undo", "u", "U", self._handle_key)
                self._last_score = text("", "last-score")
                text(_KEY_HINT, "grow right")
        self._controls.visible = False

    async def _start_session(self) -> None:
        """A run that has just been launched has no buffer yet, so this is repeated until it succeeds."""
        runs = {shown(run.name): run for run in await self._workspace.all_runs() if episodes.has_buffer(run)}
        self._name = self._name or next(iter(runs), "")
        if list(runs) != self._runs.options:
            self._runs.set_options(list(runs), value=self._name if self._name in runs else None)
        if self._name in runs:
            self._session = ScoringSession(runs[self._name].folder, self._workspace.reward_queue)
        self._runs.visible, self._no_buffer.visible = bool(runs), self._session is None
        self._group.visible = self._controls.visible = self._session is not None

    def _select_run(self) -> None:
        if self._runs.value not in (None, self._name):
            ui.navigate.to(address("/score", name=self._runs.value))

    async def _poll_buffer(self) -> None:
        async with self._lock:
            if self._session is None:
                with reporting(self._read_error):
                    await self._start_session()
            if self._session:
                await self._refresh_view(self._session)

    async def _handle_key(self, key_name: str, episode_id: str) -> None:
        if key_name in _REWARD_BY_KEY:
            await self._score_episode(_REWARD_BY_KEY[key_name], episode_id)
        elif key_name == "u" and (session := self._session):
            async with self._lock:
                with reporting(self._input_error):
                    session.undo_score()
                await self._refresh_view(session)

    async def _handle_number(self, typed_text: str, episode_id: str) -> None:
        try:
            reward = parse_reward(typed_text)
        except ValueError as error:
            say(self._input_error, error)
        else:
            await self._score_episode(reward, episode_id)

    async def _score_episode(self, reward: float | None, episode_id: str) -> None:
        async with self._lock:
            if (session := self._session) and session.episode and session.episode.id == episode_id:
                is_accepted = session.score_episode(reward, self._group.value)
                conflict = f"{episode_id} was scored in another tab, which keeps its reward."
                say(self._input_error, "" if is_accepted else conflict)
                await self._refresh_view(session)

    def _revisit_skips(self) -> None:
        assert self._session is not None
        self._session.clear_skips()

    async def _refresh_view(self, session: ScoringSession) -> None:
        if error_messages := session.pop_errors():
            say(self._input_error, "\n".join(error_messages))
        if session.episode is None:
            with reporting(self._read_error):
                await session.load_next_episode()
        skip_count, last_score = len(session.skipped_ids), session.history[-1] if session.history else None
        self._counts.set_text(f"{len(session.history) - skip_count:,} scored · {skip_count:,} skipped")
        self._undo_button.set_enabled(last_score is not None and last_score.status == "pending")
        say(self._last_score, _describe_score(last_score) if last_score else "")
        state = (session.episode.id, False) if session.episode else (None, skip_count > 0)
        if state != self._rendered_state:
            self._rendered_state = state
            with self._stage.clear():
                self._render_episode(session.episode, skip_count)

    def _render_episode(self, episode: Record | None, skip_count: int) -> None:
        if episode is None:
            with box("card stack centred"):
                widgets.empty("task_alt", "No episode is waiting", "New ones appear here as they come.")
                if skip_count:
                    button("Go through the skipped ones", self._revisit_skips, "replay")
            return
        with box("card stack") as card:
            card.props["data-item"] = episode.id
            text(f"{episode.id} · weights of step {episode.version}", "muted")
            for name in ("prompt", "completion"):
                with box("passage"):
                    text(name, "section")
                    widgets.content(episode.info.get(name, ""))


def _describe_score(score: Score) -> str:
    if score.reward is None:
        return f"Skipped {score.episode.id}"
    reward = "No reward" if math.isnan(score.reward) else f"Reward {score.reward:g}"
    return f"{reward} for {score.episode.id} · {score.status}"

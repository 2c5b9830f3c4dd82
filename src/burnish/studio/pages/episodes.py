"""A run's episodes, a page at a time."""

from nicegui import ui

from burnish.studio import control_runs, episodes
from burnish.studio.pages import widgets
from burnish.studio.pages.widgets import address, box, button, reporting, text
from burnish.studio.runs import Run
from burnish.studio.workspace import Workspace

_PAGE = 10
_NONE = "An agent's run keeps them in its buffer. The online trainers keep them if log_completions is set."


class EpisodeList:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._offset = workspace, 0
        self._bar, self._fault, self._list = box("bar"), widgets.notice(), box("stack")

    async def show(self, run: Run, offset: int = 0) -> None:
        self._bar.clear()
        if run.has_control_agent:
            await self._show_play_button(run)
            return
        with self._list.clear():
            widgets.waiting("Reading episodes")
        found = []
        with reporting(self._fault):
            found = await self._workspace.reader.call(episodes.latest, run, offset, _PAGE)
        with self._bar.clear():
            text(f"{offset + 1} to {offset + len(found)}, from the newest" * bool(found), "muted grow")
            if episodes.has_buffer(run):
                button(
                    "Score those that wait", lambda: ui.navigate.to(address("/score", name=run.name)), "star_outline"
                )
            button("Newer" if offset else "Refresh", lambda: self.show(run, max(offset - _PAGE, 0)))
            button("Older", lambda: self.show(run, offset + _PAGE)).enabled = len(found) == _PAGE
        with self._list.clear():
            for episode in found:
                _draw(episode)
            if not found and not self._fault.text:
                widgets.empty("forum", "No episodes", _NONE)

    async def _show_play_button(self, run: Run) -> None:
        """A run may have been downloaded, so the code that it names is displayed before the user trusts it."""
        with reporting(self._fault):
            code_paths = await self._workspace.reader.call(control_runs.read_code_paths, run.folder)
            label = f"{'Trust the code and play' if code_paths else 'Play'} {_PAGE} episodes"
            with self._bar.clear():
                text("Training keeps only means. The latest checkpoint can play new episodes.", "muted grow")
                text(f"This imports and calls {', '.join(code_paths)}." if code_paths else "", "warning")
                play_button = button(label, None, "play_arrow", main=True)
            play_button.on_click(lambda: self._play_episodes(run, bool(code_paths), play_button))

    async def _play_episodes(self, run: Run, trust_code: bool, play_button: ui.button) -> None:
        play_button.disable()
        with self._list.clear():
            widgets.waiting("Playing")
        returns = []
        with reporting(self._fault):
            returns = await control_runs.evaluate_agent(run, _PAGE, self._offset, trust_code)
            self._offset += _PAGE
        play_button.enable()
        with self._list.clear():
            for at, value in enumerate(returns, self._offset - _PAGE + 1):
                _draw(episodes.Episode(f"Episode {at}", {"return": value}, {}, []))


def _draw(episode: episodes.Episode) -> None:
    with box("card stack episode"):
        with box("bar"):
            text(episode.title, "muted grow")
            text(episode.note, "warning")
            widgets.numbers(episode.numbers)
        for name, value in episode.texts.items():
            with box("passage"):
                text(name, "section")
                widgets.content(value)
        for spans in episode.sequences:
            widgets.tokens(spans)

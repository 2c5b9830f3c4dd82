"""Choose the better of two answers, by keyboard."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

from nicegui import ui

from burnish.declare import check
from burnish.studio import pairs
from burnish.studio.document import Document, to_yaml
from burnish.studio.drafts import Draft
from burnish.studio.fields import Config, Field, fields_of
from burnish.studio.labeling_session import LabelingSession
from burnish.studio.pages import shortcuts, widgets
from burnish.studio.pages.form import Form
from burnish.studio.pages.frame import frame
from burnish.studio.pages.launch import open_draft
from burnish.studio.pages.widgets import address, box, button, key, reporting, say, text
from burnish.studio.workspace import Workspace

_SOURCE = ("dataset_name", "dataset_columns", "dataset_config", "dataset_train_split")
_OUTPUT = Field("output", "data", "The JSONL file that gets each choice. If it has some, you go on from there.")
_SIDES: dict[str, int | None] = {"arrowleft": 0, "1": 0, "arrowright": 1, "2": 1, "s": None}
_LAYOUTS = "A row has a prompt and two answers: answer_a and answer_b, chosen and rejected, or a list named answers."


def label_page(workspace: Workspace, options: str) -> None:
    """The options are in the address, so a reload goes on where it was."""
    document = Document()
    with suppress(ValueError):
        document.write(options or workspace.drafts.form_texts.get("/label", ""))
    with frame("/label", "Label pairs") as heading:
        if options and document.config.get("dataset_name") and document.config.get("output"):
            _Labelling(workspace, document.config, heading)
        else:
            _ask_for_files(workspace, document)


def _ask_for_files(workspace: Workspace, document: Document) -> None:
    def start() -> None:
        with reporting(fault):
            source = str(document.config.get("dataset_name") or "")
            check(bool(source), "Name a dataset.")
            path = Path(source) if Path(source).expanduser().exists() else Path(Path(source).name)
            # The default stays out of the form, or the next dataset would be labelled into the same file.
            output = document.config.get("output") or str(path.with_name(f"{path.stem}.labels.jsonl"))
            ui.navigate.to(address("/label", options=to_yaml(document.config | {"output": output})))

    def save_form(_: Field) -> None:
        workspace.drafts.form_texts["/label"] = document.text

    known = {each.name: each for each in fields_of("data show", {})}
    first, *others = (known[name] for name in _SOURCE)
    with box("card stack"):
        text(f"Choose between two answers, to make a dataset for DPO. {_LAYOUTS}", "muted")
        Form(document, save_form).show([first, _OUTPUT._replace(default="NAME.labels.jsonl"), *others], titled=False)
        fault = widgets.notice()
        with box("bar end"):
            button("Start labelling", start, "compare_arrows", main=True)


class _Labelling:
    def __init__(self, workspace: Workspace, config: Config, heading: ui.element) -> None:
        self._workspace, self._output = workspace, str(config["output"])
        self._data = {name: config[name] for name in _SOURCE if name in config}
        self._session: LabelingSession | None = None
        self._turn = asyncio.Lock()
        with heading:
            self._counts = text("", "muted grow").props("role=status")
            button("Change the dataset", lambda: ui.navigate.to("/label"), "edit")
            button("Train on these", self._train, "play_arrow")
        self._progress = ui.linear_progress(show_value=False, size="4px").props("rounded instant-feedback")
        self._fault, self._note = widgets.notice(), widgets.notice("")
        with box("stack") as self._stage:
            widgets.waiting("Reading the dataset")
        with box("bar keys"):
            for name, does in (("←", "left is better"), ("→", "right is better"), ("S", "skip"), ("U", "undo")):
                key(name)
                text(does)
            text(f"Each choice is saved at once in {self._output}", "grow right")
        shortcuts.bind_keys(self._press)
        ui.timer(0, self._begin, once=True)

    async def _begin(self) -> None:
        workspace = self._workspace
        with reporting(self._fault):
            read = partial(workspace.reader.call, pairs.read, self._data)
            labels, client = await asyncio.to_thread(workspace.labels_at, self._output), self._stage.client
            session = LabelingSession(labels, read, lambda: client.has_socket_connection)
            await session.start_labeling()
            self._session = session
        self._draw()

    async def _press(self, name: str, item: str) -> None:
        async with self._turn:
            session = self._session
            if session is None or not (name == "u" or (name in _SIDES and session.pair and session.pair.id == item)):
                return
            with reporting(self._fault):
                if name == "u":
                    if not await session.undo_decision():
                        ui.notify("There is nothing to undo.")
                elif not await session.decide_pair(_SIDES[name]):
                    ui.notify("That pair was labelled in another tab, and that choice stands.")
            self._draw()

    def _train(self) -> None:
        document, previous_config = Document(), Document(self._workspace.drafts.latest.text).config
        document.set("model_name_or_path", previous_config.get("model_name_or_path") or previous_config.get("model"))
        document.set("dataset_name", self._output)
        open_draft(self._workspace, Draft("dpo", document.text))

    async def _revisit(self) -> None:
        assert self._session is not None
        with reporting(self._fault):
            await asyncio.to_thread(self._session.labels.forget_skips)
            await self._begin()

    def _draw(self) -> None:
        self._stage.clear()
        if (session := self._session) is None:
            return
        chosen, skipped, faults = len(session.labels.chosen.ids), len(session.labels.skipped.ids), session.row_errors
        place = f" · row {session.row_index + 1:,} of {session.row_count:,}" if session.pair else ""
        self._counts.set_text(f"{chosen:,} labelled · {skipped:,} skipped{place}")
        self._progress.value = session.row_index / max(session.row_count, 1)
        say(self._note, f"Rows that are passed over: {len(faults):,}. The first is {faults[0]}" if faults else "")
        with self._stage:
            if session.pair:
                self._draw_pair(session.pair)
                return
            with box("card stack centred"):
                widgets.empty("task_alt", "No pair is left", f"{self._output} is ready for burnish dpo." * bool(chosen))
                if skipped:
                    button("Go through the skipped ones", self._revisit, "replay")

    def _draw_pair(self, pair: pairs.Pair) -> None:
        if "prompt" in pair.context:
            with box("card passage"):
                text("Prompt", "section")
                widgets.content(pair.context["prompt"])
        with box("answers") as answers:
            answers.props["data-item"] = pair.id
            for answer, name, arrow in zip(pair.answers, "12", "←→", strict=True):
                with box("card answer"):
                    with box("passage grow"):
                        widgets.content(answer)
                    with box("bar end"):
                        shortcuts.create_key_button("This is better", name, arrow, self._press)

"""Configure a run, and launch it."""

from pathlib import Path

from nicegui import ui

from burnish.declare import check
from burnish.studio.document import MOST_BYTES, Document, to_yaml
from burnish.studio.drafts import Draft
from burnish.studio.fields import COMMANDS, CONTROL_RESUME, Field, fields_of
from burnish.studio.pages import widgets
from burnish.studio.pages.form import Form
from burnish.studio.pages.frame import frame
from burnish.studio.pages.widgets import FAULTS, address, box, button, reporting, say, text
from burnish.studio.workspace import Cluster, Workspace

# Which of a command's fields the basic view shows, besides those that are set.
BASIC = frozenset(
    """model_name_or_path teacher_model_name_or_path use_peft dataset_name output_dir method workflow num_explorers
    reward_funcs reward_model_name_or_path num_generations max_completion_length max_length beta loss_type learning_rate
    num_train_epochs max_steps per_device_train_batch_size gradient_accumulation_steps logging_steps
    env algo steps num_envs gamma seed""".split()  # noqa: SIM905
)
_IDLE = ("Refused:", "No effect")  # options that are there only for TRL's sake
_LOCAL, _RAY = "This machine", "Ray job"
_RESUME_SUMMARY = "Continue this run from its latest checkpoint."
_CHECK_SECONDS, _RECHECK_SECONDS = 0.2, 3.0


def open_draft(workspace: Workspace, draft: Draft) -> None:
    """Navigate to a form that starts from `draft`."""
    ui.navigate.to(address("/new", draft=workspace.drafts.add_draft(draft)))


class LaunchPage:
    def __init__(self, workspace: Workspace, draft_id: str) -> None:
        self._workspace, self._draft = workspace, workspace.drafts.get_draft(draft_id)
        self._document = Document(self._draft.text)
        self._update_default_output_dir()
        # The page edits a copy, because a duplicated tab has the same URL.
        self._draft_id = workspace.drafts.add_draft(self._draft._replace(text=self._document.text))
        ui.navigate.history.replace(address("", draft=self._draft_id))
        self._fields: list[Field] = []
        self._is_drawn = self._is_launching = False
        self._checked: tuple[str, str] | None = None
        self._unreadable = ""  # what is wrong with the text in the editor, which the document then lacks
        title = "New run" if self._draft.resumed_run is None else f"Resume {self._draft.resumed_run}"
        with frame("/new", title), box("split"):
            with box("card"):
                self._build_form()
            with box("stack pinned"):
                self._build_launcher()
                self._build_editor()
        ui.timer(_CHECK_SECONDS, self._keep_up)
        ui.timer(_RECHECK_SECONDS, self._doubt)

    def _build_form(self) -> None:
        command, is_resume = self._draft.command, self._draft.resumed_run is not None
        with box("bar"):
            select = ui.select([command] if is_resume else list(COMMANDS), label="Command", value=command)
            select.props("outlined dense options-dense").classes("command").set_enabled(not is_resume)
            select.on_value_change(lambda event: self._switch_command(event.value))
            box("grow")
            self._search = widgets.field("Find an option").props("debounce=200 clearable").on_value_change(self._draw)
            self._search.classes("search")
            self._view = ui.toggle(["Basic", "Expert"], value="Basic", on_change=self._draw).props("no-caps unelevated")
        self._summary = text("", "muted summary")
        self._form = Form(self._document, self._edited)
        with self._form.element:
            widgets.waiting("Loading the trainers")
        self._others = box("bar others")

    def _build_launcher(self) -> None:
        ray_address = self._draft.ray_address
        with box("card stack launcher"):
            self._verdict = text("Checking", "notice verdict").props("role=status")
            self._launch_error = widgets.notice()
            with box("bar"):
                self._where = ui.toggle([_LOCAL, _RAY], value=_LOCAL if ray_address is None else _RAY)
                self._where.props("no-caps unelevated")
                box("grow")
                self._launch_button = button("Launch", self._launch, "play_arrow", main=True)
                self._launch_button.disable()
            with box("bar").bind_visibility_from(self._where, "value", value=_RAY):
                self._address = widgets.field("Jobs API address", ray_address or "").classes("grow")
                self._address.props("stack-label placeholder=http://127.0.0.1:8265")
                self._gpus = ui.number("GPUs", value=self._draft.ray_gpus, min=0)
                self._gpus.props("outlined dense").classes("short")
        for widget in (self._where, self._address, self._gpus):
            widget.on_value_change(self._save_draft)

    def _build_editor(self) -> None:
        with box("card stack"):
            with box("bar"):
                text("YAML", "strong grow")
                self._preview = button("Preview data", self._preview_data, "subject")
                button("Download", lambda: ui.download.content(self._document.text, "config.yaml"), "download")
            self._editor = ui.textarea(value=self._document.text, on_change=self._typed).classes("editor")
            self._editor.props("outlined debounce=300 spellcheck=false aria-label=YAML rows=14")
            with box("bar"):
                self._path = widgets.field("A YAML file to open").classes("grow").on("keydown.enter", self._open)
                button("Open", self._open, "folder_open")

    def _update_default_output_dir(self) -> None:
        """Generate an unused `output_dir`, unless the user has chosen one."""
        config = self._document.config
        is_default = config.get("output_dir") in (None, self._draft.default_output_dir)
        if is_default and not (config.get("output_dir") and config.get("resume_from_checkpoint")):
            self._draft = self._draft._replace(default_output_dir=self._workspace.new_folder(self._draft.command))
            self._document.set("output_dir", self._draft.default_output_dir)

    def _save_draft(self) -> None:
        """Called for edits only, so that an idle page never replaces the latest draft."""
        self._draft = self._draft._replace(
            text=self._document.text,
            ray_address=self._address.value.strip() if self._where.value == _RAY else None,
            ray_gpus=self._gpus.value or 0,
        )
        self._workspace.drafts.save_edit(self._draft_id, self._draft)
        say(self._launch_error, "")

    def _switch_command(self, command: str) -> None:
        self._draft = self._draft._replace(text=self._document.text).switch_command(command)
        self._document.write(self._draft.text)
        self._update_default_output_dir()
        self._is_drawn = False
        self._edited()

    def _edited(self, field: Field | None = None) -> None:
        self._is_drawn &= not (field and field.decides)
        self._editor.value, self._unreadable = self._document.text, ""
        self._save_draft()

    def _typed(self) -> None:
        try:
            if (typed := self._editor.value or "") != self._document.text:
                self._document.write(typed)
                self._is_drawn = False
                self._save_draft()
            self._unreadable = ""
        except ValueError as error:
            self._unreadable = str(error)

    def _open(self) -> None:
        with reporting():
            path = Path(self._path.value.strip()).expanduser()
            check(path.is_file(), f"There is no file {path}.")
            check(path.stat().st_size <= MOST_BYTES, f"{path} is too large to be a config.")
            try:
                self._document.write(path.read_text(encoding="utf-8-sig"))
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
            self._draft, self._is_drawn = self._draft._replace(module_directory=path.resolve().parent), False
            self._update_default_output_dir()
            self._edited()

    async def _keep_up(self) -> None:
        """On a timer, so that edits which come faster than checks are checked together."""
        command, config, workspace = self._draft.command, self._document.config, self._workspace
        state = command, self._unreadable or self._document.text
        try:
            if not self._is_drawn:
                self._is_drawn, self._checked = True, None
                self._fields = await workspace.checker.call(fields_of, command, config)
                self._draw()
            if state == self._checked:
                return
            self._checked = state
            check(not self._unreadable, self._unreadable)
            warning = await workspace.check(command, config)
        except FAULTS as error:
            self._show_verdict(error_message=str(error))
        else:
            self._show_verdict(warning=warning)

    def _doubt(self) -> None:
        """A fault may lie in a file, and be mended there."""
        if not self._launch_button.enabled:
            self._checked = None

    def _show_verdict(self, error_message: str = "", warning: str = "") -> None:
        say(self._verdict, error_message or warning or "The options are valid.")
        self._verdict.classes(replace=f"notice verdict {'bad' if error_message else 'caution' if warning else 'good'}")
        self._form.blame(error_message, self._fields)
        self._launch_button.set_enabled(not error_message)

    def _draw(self) -> None:
        config, wanted = self._document.config, (self._search.value or "").strip().lower()

        def is_shown(field: Field) -> bool:
            if wanted:
                return wanted in f"{field.name} {field.help}".lower()
            in_view = field.name in BASIC or self._view.value == "Expert" or self._draft.command == CONTROL_RESUME
            return self._document.key_of(field) in config or (in_view and not field.help.startswith(_IDLE))

        self._summary.set_text(COMMANDS[self._draft.command] if self._draft.resumed_run is None else _RESUME_SUMMARY)
        self._preview.set_visibility(any(each.name == "dataset_name" for each in self._fields))
        self._form.show([*filter(is_shown, self._fields)])
        self._others.clear()
        if others := [name for name in config if name not in map(self._document.key_of, self._fields)]:
            with self._others:
                text("Set only in the YAML", "muted")
                for name in others:
                    chip = ui.chip(widgets.shown(name), removable=True, color=None)
                    chip.on_value_change(lambda _, name=name: self._remove(name))
        self._checked = None

    def _remove(self, name: str) -> None:
        self._document.set(name, None)
        self._edited()

    def _preview_data(self) -> None:
        known = fields_of("data show", {})
        config, key_of = self._document.config, self._document.key_of
        options = {each.name: config[key_of(each)] for each in known if config.get(key_of(each)) is not None}
        ui.navigate.to(address("/data", options=to_yaml(options)))

    async def _launch(self) -> None:
        if self._is_launching:  # a double click
            return
        self._is_launching = True
        if self._document.config.get("output_dir") and not self._unreadable:
            self._update_default_output_dir()  # another tab may have launched into it
            self._is_drawn = False
            self._edited()
        draft = self._draft
        cluster = None if draft.ray_address is None else Cluster(draft.ray_address, draft.ray_gpus)
        self._launch_button.props("loading")
        with reporting(self._launch_error):
            check(not self._unreadable, self._unreadable)
            name = await self._workspace.launch(draft.command, self._document.config, draft.module_directory, cluster)
            if draft.resumed_run is None:  # the next run starts from these options, in a new directory
                self._document.set("resume_from_checkpoint", None)
                self._draft = self._draft._replace(default_output_dir=self._document.config["output_dir"])
                self._save_draft()
            ui.navigate.to(address("/run", name=name))
            return
        self._is_launching = False
        self._launch_button.props(remove="loading")

"""The studio's views. No text but the project's own is ever given to HTML, a template, or a `props` string."""

from typing import Annotated

from fastapi import Query
from nicegui import ui

from burnish.studio.pages.compare import ComparePage
from burnish.studio.pages.dataset import DatasetPage
from burnish.studio.pages.label import label_page
from burnish.studio.pages.launch import LaunchPage
from burnish.studio.pages.run import RunPage
from burnish.studio.pages.runs import RunsPage
from burnish.studio.pages.score import ScorePage
from burnish.studio.workspace import Workspace


def add_pages(workspace: Workspace) -> None:
    """Opening one starts no run and records no choice."""

    @ui.page("/")
    def runs() -> None:
        RunsPage(workspace)

    @ui.page("/run")
    def run(name: str) -> None:
        RunPage(workspace, name)

    @ui.page("/compare")
    def compare(name: Annotated[list[str], Query()]) -> None:
        ComparePage(workspace, name)

    @ui.page("/new")
    def new(draft: str = "") -> None:
        LaunchPage(workspace, draft)

    @ui.page("/data")
    def data(options: str = "", start: int = 0) -> None:
        DatasetPage(workspace, options, start)

    @ui.page("/label")
    def label(options: str = "") -> None:
        label_page(workspace, options)

    @ui.page("/score")
    def score(name: str = "") -> None:
        ScorePage(workspace, name)

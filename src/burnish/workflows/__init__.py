"""Workflows: how a task becomes an episode.

A workflow is an async function of `(model, task, auxiliary, **options)`, or a class that is made with the options and
has such a method, `run`. An instance plays one episode at a time, and is kept for more unless it fails. If it has
`close`, that is called when it is let go. If either has `columns`, rows are checked for those before a run begins.
"""

from burnish.rollout.model import ContextFull, Model
from burnish.workflows.task import LATER, Auxiliary, Outcome, Task

# By the name that a config or a row may give.
BUILT_IN = {
    "single_turn": "burnish.workflows.basic:single_turn",
    "math": "burnish.workflows.maths:Math",
    "tool_use": "burnish.workflows.tool_use:ToolUse",
    "judged": "burnish.workflows.judged:Judged",
    "text_environment": "burnish.workflows.text_environment:TextEnvironment",
    "scienceworld": "burnish.workflows.scienceworld:ScienceWorld",
    "textworld": "burnish.workflows.textworld:TextWorld",
    "alfworld": "burnish.workflows.alfworld:AlfWorld",
    "webshop": "burnish.workflows.webshop:WebShop",
    "openreward": "burnish.workflows.openreward:OpenReward",
}

__all__ = ["BUILT_IN", "LATER", "Auxiliary", "ContextFull", "Model", "Outcome", "Task"]

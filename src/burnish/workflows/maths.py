"""A question with one right mathematical answer."""

import re
from collections.abc import Mapping
from functools import partial

from burnish.data.formats import Row
from burnish.declare import check, check_choice
from burnish.extras import require
from burnish.rewards import accuracy_reward, think_format_reward
from burnish.rewards.accuracy import Solution
from burnish.rewards.inputs import answer_of
from burnish.rollout.model import Model
from burnish.rollout.worker import Worker
from burnish.workflows.conversation import user, with_system
from burnish.workflows.inputs import first_of
from burnish.workflows.task import Auxiliary, Outcome, Task

_QUESTIONS = ("prompt", "question", "problem")
_ANSWERS = ("answer", "solution")  # where a dataset has both, `solution` is the working
_SYSTEM_PROMPTS = {
    "boxed": "Solve the problem step by step, and put the final answer in \\boxed{}.",
    "think": "Solve the problem. Reason between <think> and </think>, then put the final answer in \\boxed{}.",
}
_DELIMITER_OR_WORD = re.compile(r"\$|\\boxed|\\[(\[]|(?<![\\{A-Za-z])[A-Za-z]{3}")


class Math:
    """The reward is the accuracy, plus `format_weight` if the reply has the `format` asked for."""

    def __init__(self, system_prompt: str | None = None, format: str = "boxed", format_weight: float = 0.0) -> None:
        require("math_verify", extra="math", feature="The `math` workflow")
        check_choice("format", format, _SYSTEM_PROMPTS)
        self._system_prompt = _SYSTEM_PROMPTS[format] if system_prompt is None else system_prompt
        self._format, self._format_weight = format, float(format_weight)
        check(self._format_weight >= 0, f"`format_weight` is {format_weight}, but must not be negative.")
        self._worker = Worker()

    @staticmethod
    def check_row(row: Row) -> None:
        first_of(row, *_QUESTIONS)
        first_of(row, *_ANSWERS)

    async def run(self, model: Model, task: Task, auxiliary: Mapping[str, Auxiliary]) -> Outcome:
        question = first_of(task.row, *_QUESTIONS)
        messages = [user(question)] if isinstance(question, str) else question
        completion = [await model.chat(with_system(messages, task.system_prompt or self._system_prompt))]
        solution = _gradable(first_of(task.row, *_ANSWERS))
        (accuracy,) = await self._worker.run(partial(accuracy_reward, [completion], [solution]))
        if accuracy is None:  # the same for the whole group, which so teaches nothing
            return {"reward": 0.0, "ungraded": 1.0}
        form = float("\\boxed{" in answer_of(completion))
        if self._format == "think":
            form *= think_format_reward([completion])[0]
        return {"reward": accuracy + self._format_weight * form, "accuracy": accuracy, "format": form, "ungraded": 0.0}


def _gradable(solution: Solution) -> Solution:
    if not isinstance(solution, str):
        return solution
    if final := re.search(r"^#### *(-?[\d,.]+)\s*\Z", solution, re.MULTILINE):  # as GSM8K's answers end
        return final[1].replace(",", "")
    # Outside delimiters, math-verify would read 2\sqrt{3} as 2.
    return solution if _DELIMITER_OR_WORD.search(solution) else f"${solution.strip()}$"

"""One turn, rated by another model."""

from collections.abc import Mapping, Sequence
from typing import Any

from burnish.declare import check
from burnish.rewards.endpoint import EndpointError
from burnish.rewards.inputs import answer_of
from burnish.rewards.judge import Rubric
from burnish.rollout.model import Model
from burnish.workflows.task import Auxiliary, Outcome, Task


class Judged:
    """The reward is the score of the auxiliary model named `judge`, scaled to between 0 and 1."""

    columns: tuple[str, ...] = ("prompt",)

    def __init__(
        self,
        rubric: str,
        judge: str = "judge",
        score_range: Sequence[float] = (0, 10),
        reference_column: str | None = None,
        judge_max_tokens: int | None = None,
    ) -> None:
        self._rubric, self._judge, self._max_tokens = Rubric(rubric, score_range), judge, judge_max_tokens
        self._reference_column = reference_column
        self.columns += (reference_column,) if reference_column else ()
        self.auxiliary_models = (judge,)

    async def run(self, model: Model, task: Task, auxiliary: Mapping[str, Auxiliary]) -> Outcome:
        check(self._judge in auxiliary, f"The `judged` workflow needs `{self._judge}` in `auxiliary_models`.")
        case: dict[str, Any] = {"prompt": task.prompt, "response": answer_of((await model.answer(task.prompt)).reply)}
        if self._reference_column:
            case["reference"] = task.row[self._reference_column]
        reply = await auxiliary[self._judge].chat(self._rubric.messages(case), max_tokens=self._max_tokens)
        verdict = answer_of([reply])
        score = self._rubric.score(verdict)
        if score is None:  # any number in its place would teach something that the judge did not say
            raise EndpointError(f"`{self._judge}` gave no score. Its reply ends {verdict[-200:]!r}.")
        return score

"""Rate answers with reward functions, a reward model and a judge."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

from burnish.background import in_background
from burnish.curate.asking import Ask, Reply, Speaker
from burnish.curate.layouts import Example, Said, text_of
from burnish.curate.options import RatingOptions
from burnish.data.formats import Row
from burnish.data.rows import reward_columns
from burnish.declare import check
from burnish.rewards.combine import Rewards, name_of
from burnish.rewards.endpoint import EndpointError
from burnish.rewards.judge import Rubric
from burnish.rewards.named import named_rewards


class Judge:
    def __init__(self, options: RatingOptions) -> None:
        self.speaker = Speaker(options.get_judge_options(), "The judge", options.skip_failures)
        self._rubric, self._reference = Rubric(options.rubric, (0, 10)), options.reference_column

    def grades(self, cases: Sequence[tuple[Said, Said, Row]]) -> list[float | str]:
        """From 0 to 1 for each prompt, answer and row, or why there is none."""
        if self._reference and cases:
            check(any(self._reference in row for *_, row in cases), f"There is no column `{self._reference}`.")
        replies = self.speaker.answer([Ask(self._rubric.messages(self._case(*each))) for each in cases])
        scores = [self._rubric.score(text_of(reply.said)) if reply.is_whole else None for reply in replies]
        unread = "the judge's reply does not end with a score"
        return [
            reply.failure or unread if score is None else score for reply, score in zip(replies, scores, strict=True)
        ]

    def _case(self, prompt: Said, answer: Said, row: Row) -> dict[str, Any]:
        is_plain = isinstance(answer, str) or (len(answer) == 1 and not answer[0].get("tool_calls"))
        reference = {"reference": row[self._reference]} if self._reference in row else {}
        return {"prompt": prompt, "response": text_of(answer) if is_plain else answer, **reference}


class Rewarder:
    """Calls rewards as the online trainers do."""

    def __init__(self, options: RatingOptions) -> None:
        given, self._options = options.reward_funcs or [], options
        named = iter(named_rewards([each for each in given if isinstance(each, str)], options.reward_options))
        self._functions = [next(named) if isinstance(each, str) else each for each in given]
        self._rewards: Rewards | None = None
        self.names = [*filter(None, [options.reward_model]), *Rewards(self._functions, []).names]
        for function in self._functions if options.base_url else ():
            needs_ids = "completion_ids" in inspect.signature(function).parameters
            check(not needs_ids, f"`{name_of(function)}` reads token ids, which a model behind a URL does not give.")

    def prepare(self, examples: Sequence[Example]) -> None:
        """Before the first replies are asked for, so that a missing column costs none."""
        if self._rewards is None and examples:
            options, functions = self._options, self._functions
            Rewards(functions, []).check_arguments(reward_columns([example.task for example in examples]))
            if options.reward_model:
                from burnish.curate.local import reward_model

                functions = [reward_model(options.reward_model, options), *functions]
            self._rewards = Rewards(functions, options.reward_weights or [1.0] * len(functions))

    def totals(self, cases: Sequence[tuple[Example, Reply]]) -> list[float]:
        """NaN where no reward applies."""
        import torch

        from burnish.ops.advantages import weighted_total

        if not cases or self._rewards is None:
            return [math.nan] * len(cases)
        ids = [reply.ids or [] for _, reply in cases]
        arguments = reward_columns([example.task for example, _ in cases]) | {
            "prompts": [example.prompt for example, _ in cases],
            "completions": [reply.said for _, reply in cases],
            "completion_ids": ids,
            "trainer_state": None,
            "log_extra": lambda column, values: None,
            "log_metric": lambda name, value: None,
        }
        try:
            table = torch.from_numpy(self._rewards(arguments, ids, in_background))
        except EndpointError as error:
            raise ConnectionError(str(error)) from None
        return weighted_total(table, table.new_tensor(self._rewards.weights)).tolist()

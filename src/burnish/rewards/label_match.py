"""A reward for text that a classifier gives the wanted label."""

from collections.abc import Sequence
from typing import Any

from burnish.declare import check
from burnish.rewards.inputs import Completion, answer_of, column_of


class _LabelMatchReward:
    __name__ = "label_match_reward"

    def __init__(self, model: str, column: str, batch_size: int, device: str) -> None:
        from transformers import pipeline

        self._arguments, self._column = (model, column, batch_size, device), column
        self._classify = pipeline("text-classification", model=model, device=device)
        tokenizer, config = self._classify.tokenizer, self._classify.model.config
        self._names: dict[int, str] = config.id2label
        check(len(self._names) > 1, f"{model} has one output, so it is no classifier. Use it as a reward model.")
        self._options = {
            "batch_size": batch_size if tokenizer.pad_token and config.pad_token_id is not None else 1,
            "truncation": True,
            "max_length": min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**30),
        }

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), self._arguments  # load again, rather than send the weights

    def __call__(self, completions: Sequence[Completion], **columns: Any) -> list[float | None]:
        labels = [self._names.get(label, label) for label in column_of(columns, self._column, self.__name__)]
        known = list(self._names.values())
        for label in labels:
            check(label in (None, *known), f"Column {self._column!r} has {label!r}, but the labels are {known}.")
        rows = list(zip(map(answer_of, completions), labels, strict=True))
        texts = sorted({text for text, label in rows if text.strip() and label is not None}, key=lambda t: (len(t), t))
        results = self._classify(texts, **self._options) if texts else []
        found = {text: result["label"] for text, result in zip(texts, results, strict=True)}
        return [None if label is None else float(found.get(text) == label) for text, label in rows]


def get_label_match_reward(
    model: str, column: str = "label", batch_size: int = 16, device: str = "cpu"
) -> _LabelMatchReward:
    """1 if the classifier `model` gives the answer the label in `column`, a name or an index, else 0."""
    return _LabelMatchReward(model, column, batch_size, device)

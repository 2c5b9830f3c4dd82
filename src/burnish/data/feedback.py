"""Encode rows for models that learn from a judgement of each answer, pair or step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.data.answers import render_scored_conversation
from burnish.data.chat import Piece, tokenizer_of
from burnish.data.formats import Row
from burnish.data.preference import PreferenceEncoder
from burnish.data.prepare import Draft, Encoded, Encoder
from burnish.data.rows import (
    DataError,
    as_messages,
    check_no_lost_prompt,
    has_pair_columns,
    split_last_turn,
    standardise,
    text_or_messages,
    truth,
)
from burnish.data.sample import IGNORE
from burnish.data.tokens import Ids

_ANSWER_COLUMNS = ("completion", "output", "completion_ids", "messages", "conversations")


@dataclass(kw_only=True)
class UnpairedEncoder(PreferenceEncoder):
    """Gives `prompt_ids`, `completion_ids` and `label`, uncut."""

    token_columns = ("prompt_ids", "completion_ids", "label")
    takes_images = False

    def check_columns(self, columns: Sequence[str]) -> None:
        if "label" not in columns or not set(_ANSWER_COLUMNS) & set(columns):
            raise DataError(
                "it needs the columns `prompt`, `completion` and `label`; `messages` and `label`; "
                "or `chosen` and `rejected`"
            )

    def draft(self, row: Row) -> Draft:
        label = {"label": truth(row.get("label"), "label")}
        if "completion" not in row and "completion_ids" in row:
            return Draft([], row=row | label)
        row = self.standardise(row)
        if "completion" not in row and "messages" in row:
            row = split_last_turn({name: value for name, value in row.items() if name != "prompt"})
            if not (row.get("prompt") and "completion" in row):
                raise DataError("`messages` must have a prompt, and end with the assistant message that `label` rates")
        prompt, answer = (text_or_messages(row, column) for column in ("prompt", "completion"))
        if isinstance(prompt, str) and isinstance(answer, str):
            return Draft([self.tokenize.plain(prompt, answer)], plain=True, row=label)
        answers = [as_messages(answer, "assistant")]
        return Draft(self._answered(self.chat.for_row(row), as_messages(prompt, "user"), answers), row=label)

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        # A stream's columns are arrays, which `+` would add.
        prompt, answer = ids[0] if ids else (list(draft.row["prompt_ids"]), list(draft.row["completion_ids"]))
        if draft.plain:
            whole = self.tokenize.opened(prompt + answer)
            prompt = whole[: len(whole) - len(answer)]
        self.check_ids(np.array(prompt + answer, dtype=np.int32)[self.kept])
        limit = self.max_length or math.inf
        columns = {"prompt_ids": np.array(prompt, dtype=np.int32), "completion_ids": np.array(answer, dtype=np.int32)}
        empty = self.truncation_mode == "keep_start" and len(prompt) >= limit
        return Encoded(columns | {"label": draft.row["label"]}, len(prompt) + len(answer) > limit, empty)


@dataclass(kw_only=True)
class RewardEncoder(Encoder):
    """Gives `chosen_ids` and `rejected_ids`, each a whole text, and `margin`. Pairs past `max_length` are left out."""

    token_columns = ("chosen_ids", "rejected_ids", "margin")

    def check_columns(self, columns: Sequence[str]) -> None:
        if not (has_pair_columns(columns) or {"chosen_ids", "rejected_ids"} <= set(columns)):
            raise DataError("preference data needs the columns `chosen` and `rejected`, and may have `prompt`")

    def clean(self, row: Row, features: Any) -> Row:
        check_no_lost_prompt(row)
        return super().clean(row, features)

    def draft(self, row: Row) -> Draft:
        margin = {"margin": _number(row.get("margin", 0), "margin")}
        if "chosen" not in row and "chosen_ids" in row:
            return Draft([], row=row | margin)
        row = self.standardise(row)
        answers = [text_or_messages(row, side) for side in ("chosen", "rejected")]
        prompt = row.get("prompt") or ""
        if all(isinstance(each, str) for each in (prompt, *answers)):
            texts = ["".join(piece.text for piece in self.tokenize.plain(prompt, str(each))) for each in answers]
            return Draft([[Piece(text, False)] for text in texts], plain=True, row=margin)
        conversations = [as_messages(answer, "assistant") for answer in answers]
        # Some datasets repeat the prompt, as text, beside whole conversations.
        repeated = isinstance(prompt, str) and conversations[0][0]["role"] != "assistant"
        opening = as_messages(prompt, "user") if prompt and not repeated else []
        chat = self.chat.for_row(row)
        texts = [render_scored_conversation(chat, chat.adapt(opening + answer)) for answer in conversations]
        return Draft([[Piece(text, False)] for text in texts], row=margin)

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        sides = [whole for (whole,) in ids] or [draft.row["chosen_ids"], draft.row["rejected_ids"]]
        arrays = [np.array(self.tokenize.framed(each) if draft.plain else each, dtype=np.int32) for each in sides]
        if not all(map(len, arrays)):
            raise DataError("one of its answers is empty")
        too_long = max(map(len, arrays)) > (self.max_length or math.inf)
        for array in () if too_long else arrays:
            self.check_ids(array)
        return Encoded(dict(zip(self.token_columns, [*arrays, draft.row["margin"]], strict=True)), too_long, too_long)


def _number(value: Any, column: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise DataError(f"`{column}` must be a number, but is {value!r:.80}")


@dataclass(kw_only=True)
class StepEncoder(Encoder):
    """Gives `input_ids`, and `labels` that judge each step at its last token. Each step is tokenised alone."""

    step_separator: str = "\n"
    max_completion_length: int | None = None
    train_on_last_step_only: bool = False

    token_columns = ("input_ids", "labels")

    def reads(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name in ("system", "prompt", "completions", *self.token_columns)]

    def check_columns(self, columns: Sequence[str]) -> None:
        if "labels" not in columns or not ("input_ids" in columns or {"prompt", "completions"} <= set(columns)):
            raise DataError("it needs the columns `prompt`, `completions` (the steps) and `labels`")

    def draft(self, row: Row) -> Draft:
        steps, labels = row.get("completions", row.get("input_ids")), row.get("labels")
        if not (isinstance(steps, list) and isinstance(labels, list) and len(steps) == len(labels) > 0):
            raise DataError("it needs a list of steps, and a list with a label for each")
        if "completions" not in row:
            return Draft([], row=row)
        if "system" in row:
            row = row | standardise({"system": row["system"], "prompt": row.get("prompt")}, chat=False)
        texts: list[Any] = [row.get("prompt"), self.step_separator, *steps]
        if not all(isinstance(text, str) for text in texts):
            raise DataError("`prompt` and each of `completions` must be text")
        return Draft(
            [[Piece(text, False)] for text in texts], row={"labels": [truth(each, "labels") for each in labels]}
        )

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        whole = self._joined(draft, ids) if ids else np.array([draft.row[name] for name in self.token_columns])
        start = whole.shape[1] - sum(len(step) + len(ids[1][0]) for (step,) in ids[2:]) if ids else 0
        end = None if self.max_completion_length is None else start + self.max_completion_length
        input_ids, labels = whole[:, :end][:, self.kept].astype(np.int32)
        self.check_ids(input_ids)
        columns = {"input_ids": input_ids, "labels": labels}
        return Encoded(columns, cut=len(labels) < whole.shape[1], empty=bool((labels == IGNORE).all()))

    def _joined(self, draft: Draft, ids: list[list[Ids]]) -> np.ndarray:
        (prompt,), (separator,), *steps = ids
        bos = tokenizer_of(self.processing_class).bos_token_id
        tokens = prompt if bos is None or prompt[:1] == [bos] else [bos, *prompt]
        labels = [IGNORE] * len(tokens)
        for number, ((step,), label) in enumerate(zip(steps, draft.row["labels"], strict=True), 1):
            if not step + separator:
                raise DataError(f"its step {number} is empty")
            tokens = tokens + step + separator
            labels += [IGNORE] * (len(tokens) - len(labels))
            labels[-1] = IGNORE if self.train_on_last_step_only and number < len(steps) else int(label)
        return np.array([tokens, labels])

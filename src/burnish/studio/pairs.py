"""Two answers to one prompt, from a dataset's rows."""

import hashlib
import json
from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple

from burnish.studio import rows
from burnish.studio.fields import Config

_STEMS = ("answer", "response", "completion", "output")
_ENDINGS = (("_a", "_b"), ("_0", "_1"), ("_1", "_2"), ("1", "2"))
_ANSWER_COLUMNS = (
    ("chosen", "rejected"),
    *((stem + first, stem + second) for stem in _STEMS for first, second in _ENDINGS),
    *((f"{stem}s",) for stem in (*_STEMS, "generation")),
)
_CONTEXT_COLUMNS = ("prompt", "tools", "chat_template_kwargs")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


class Pair(NamedTuple):
    id: str  # of its content, so that a dataset may be reordered or grow between sessions
    context: dict[str, Any]  # the prompt, and what else the chat template reads
    answers: tuple[Any, Any]  # left and right
    source: str

    @classmethod
    def of(cls, context: dict[str, Any], first: Any, second: Any, source: str) -> "Pair":
        """A hash chooses the sides: they owe nothing to the dataset's order, and are the same in every tab."""
        left, right = sorted((first, second), key=lambda answer: _digest(context, answer))
        return cls(_digest(context, left, right), context, (left, right), source)

    @classmethod
    def from_row(cls, row: dict[str, Any], source: str) -> "Pair":
        context = {name: row[name] for name in _CONTEXT_COLUMNS if row.get(name) is not None}
        return cls.of(context, row["chosen"], row["rejected"], source)


class Batch(NamedTuple):
    pairs: list[tuple[int, Pair]]  # each with the number of its row
    faults: list[str]  # of the rows that give none
    total: int  # rows in the dataset


def read(data: Config, start: int, count: int) -> Batch:
    """This runs in a worker."""
    from burnish.data.rows import SOURCE, DataError

    dataset, pairs, faults = rows.opened(data), [], []
    columns = _answer_columns([name for name in dataset.column_names if name != SOURCE])
    for number, row in rows.numbered(dataset, start, count):
        source = row.get(SOURCE) or f"{data['dataset_name']}, row {number}"
        try:
            answers = [row.get(name) for name in columns] if len(columns) == 2 else row.get(columns[0])
            if not (isinstance(answers, list) and len(answers) > 1):
                raise DataError(f"`{columns[0]}` must list two answers or more")
            own = [Pair.from_row(_checked(row, *two), source) for two in pairwise(answers) if two[0] != two[1]]
            if not own:
                raise DataError("its answers are the same")
            if columns[0] != "chosen" and not own[0].context.get("prompt"):  # those two may hold their own
                raise DataError("it has no prompt")
            pairs += [(number, pair) for pair in own]
        except DataError as error:
            faults.append(f"{source}: {error}.")
    return Batch(pairs, faults, len(dataset))


def _answer_columns(names: Collection[str]) -> tuple[str, ...]:
    spelled = {name.strip().lower().replace(" ", "_"): name for name in names}
    for columns in _ANSWER_COLUMNS:
        if spelled.keys() >= set(columns):
            if columns[0] != "chosen" and not spelled.keys() & {"prompt", "instruction", "conversations"}:
                break
            return tuple(spelled[name] for name in columns)
    raise ValueError(
        "A row needs a `prompt` and two answers: `answer_a` and `answer_b`, `chosen` and `rejected`, or a list "
        f"`answers`. The columns are: {', '.join(names)}. Map them with `dataset_columns`, as in `answer_a=first`."
    )


def _checked(row: dict[str, Any], first: Any, second: Any) -> dict[str, Any]:
    """As `burnish dpo` will read it."""
    from burnish.data.formats import extract_prompt
    from burnish.data.rows import DataError, check_same_kind, standardise, text_or_messages

    if first is None or second is None:
        raise DataError("an answer is missing")
    row = standardise(row | {"chosen": first, "rejected": second}, chat=True)
    first, second = (text_or_messages(row, side) for side in ("chosen", "rejected"))
    prompt = text_or_messages(row, "prompt") if row.get("prompt") else None
    check_same_kind(first, second)
    if isinstance(first, list) and first[0]["role"] != "assistant" and not isinstance(prompt, list):
        return row | extract_prompt(row)
    return row

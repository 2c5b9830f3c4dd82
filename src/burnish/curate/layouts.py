"""Take a row apart into its prompt and answers, and put those into another layout."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from burnish.curate.content import standard
from burnish.data.formats import Message, Row, extract_prompt
from burnish.data.rows import MESSAGE_COLUMNS, DataError, as_messages, check_same_kind, text_or_messages, truth

Said = str | list[Message]

_PROMPT_ROLES = ("user", "system", "developer")
_SPEAKERS = {"user": "human", "assistant": "gpt", "tool": "observation"}


class Example(NamedTuple):
    prompt: Said
    answer: Said | None  # the chosen one of a pair
    rejected: Said | None
    label: bool | None
    rest: Row
    layout: str  # the nearest to that which it came in
    label_value: Any  # `label` as it was written
    unused: Row  # columns of text or messages that the layout does not read

    @classmethod
    def of(cls, source_row: Row) -> "Example":
        row = standard(source_row)
        rest = _get_other_columns(source_row, row)
        columns = {name: text_or_messages(row, name) for name in MESSAGE_COLUMNS if row.get(name, []) != []}
        prompt, answer, rejected, layout = columns.get("prompt"), columns.get("completion"), None, "completion"
        used = {"prompt", "completion"}
        if "chosen" in columns and "rejected" in columns:
            answer, rejected, layout = columns["chosen"], columns["rejected"], "preference"
            check_same_kind(answer, rejected)
            used = {"prompt", "chosen", "rejected"}
            repeats_prompt = isinstance(prompt, str) and isinstance(answer, list) and answer[0]["role"] != "assistant"
            if prompt is None or repeats_prompt:
                (prompt, answer, rejected), used = extract_prompt(columns).values(), {"chosen", "rejected"}
        elif answer is None and isinstance(messages := columns.get("messages"), list):
            roles = [message["role"] for message in messages]
            cut = max((index + 1 for index, role in enumerate(roles) if role in _PROMPT_ROLES), default=0)
            prompt, answer, layout, used = messages[:cut], messages[cut:] or None, "messages", {"messages"}
        elif answer is None:
            layout = "prompt"
        if prompt is None:
            names = ", ".join(source_row) or "none"
            raise DataError(f"it has no prompt, and its columns are: {names}. Rename one, as in `prompt=question`")
        label = label_value = None
        if answer is not None and rejected is None and "label" in row:
            with suppress(DataError):  # it is the name of a class
                label, label_value = truth(row["label"], "label"), rest.pop("label")
                layout = "unpaired" if layout == "completion" else layout
        unused = {name: value for name, value in columns.items() if name not in used}
        return cls(prompt, answer, rejected, label, rest, layout, label_value, unused)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list) or isinstance(self.answer, list)

    def as_chat(self) -> "Example":
        answer, rejected = (None if each is None else as_messages(each, "assistant") for each in self[1:3])
        return self._replace(prompt=as_messages(self.prompt, "user"), answer=answer, rejected=rejected)

    @property
    def good_answer(self) -> Said:
        if self.answer is None:
            raise DataError("it has no answer")
        if self.label is False:
            raise DataError("its answer is labelled bad")
        return self.answer

    @property
    def messages(self) -> list[Message]:
        """With the answer, if it has one."""
        answer = [] if self.answer is None else as_messages(self.good_answer, "assistant")
        return as_messages(self.prompt, "user") + answer

    @property
    def task(self) -> Row:
        """For an online trainer. A good answer becomes the `solution` that rewards read, unless there is one."""
        has_solution = self.answer is not None and self.label is not False and self.rest.get("solution") is None
        return {"prompt": self.prompt, **self.rest, **({"solution": text_of(self.good_answer)} if has_solution else {})}

    def rows(self, layout: str) -> list[Row]:
        """A column of the layout replaces another column of that name."""
        example, rest = self.as_chat() if self.is_chat else self, self.rest
        if layout == "prompt":
            return [example.task]
        if self.label is not None and self.layout == "messages" and layout in ("messages", "sharegpt"):
            # It remains a labelled conversation, so a bad answer stays too.
            example, rest = example._replace(label=None), {"label": self.label_value} | rest
        return [row | {name: rest[name] for name in rest if name not in row} for row in _WRITERS[layout](example)]


def _get_other_columns(source_row: Row, standard_row: Row) -> Row:
    """Those that are not the prompt or an answer. JSON text, as `tools` may be, stays text unless it was changed."""
    columns = {
        name: value
        for name, value in source_row.items()
        if name in standard_row or value is None or (name == "system" and "instruction" not in source_row and not value)
    }
    for name, value in standard_row.items():
        if name not in MESSAGE_COLUMNS and (name not in columns or not _is_same_json(columns[name], value)):
            columns[name] = value
    return {name: value for name, value in columns.items() if name not in MESSAGE_COLUMNS}


def _is_same_json(source_value: Any, value: Any) -> bool:
    if source_value is value or not isinstance(source_value, str):
        return source_value is value
    with suppress(ValueError):
        return value == (json.loads(source_value) if source_value.strip() else None)
    return False


def text_of(said: Said) -> str:
    """That of the last message."""
    content = said if isinstance(said, str) else said[-1].get("content") or ""
    if isinstance(content, str):
        return content
    return json.dumps(content, ensure_ascii=False, default=str)  # a tool's result, or parts with images


def _preference(example: Example) -> list[Row]:
    if example.rejected is None:
        raise DataError("it has no `chosen` and `rejected`")
    return [{"prompt": example.prompt, "chosen": example.answer, "rejected": example.rejected}]


def _unpaired(example: Example) -> list[Row]:
    answers = [(example.answer if example.label is False else example.good_answer, example.label is not False)]
    answers += [] if example.rejected is None else [(example.rejected, False)]
    return [{"prompt": example.prompt, "completion": answer, "label": label} for answer, label in answers]


def _text(example: Example) -> list[Row]:
    if example.is_chat:
        raise DataError("it is a conversation. Name a `model` whose chat template writes it as text")
    return [{"text": f"{example.prompt}{'' if example.answer is None else example.good_answer}"}]


def _sharegpt_turn(message: Message) -> Message:
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    return {"from": _SPEAKERS.get(message["role"], message["role"]), "value": message["content"], **others}


def _sharegpt(example: Example) -> list[Row]:
    if example.rejected is None:
        return [{"conversations": list(map(_sharegpt_turn, example.messages))}]
    chat: Any = example.as_chat()
    sides = {"conversations": chat.prompt, "chosen": chat.answer, "rejected": chat.rejected}
    return [{name: list(map(_sharegpt_turn, messages)) for name, messages in sides.items()}]


def _alpaca(example: Example) -> list[Row]:
    turns = example.messages
    if fields := sorted({field for turn in turns for field in turn} - {"role", "content"}):
        raise DataError(f"Alpaca's layout cannot hold the `{fields[0]}` of a message")
    is_plain = all(isinstance(turn["content"], str) for turn in turns)
    system = {"system": turns.pop(0)["content"]} if turns[0]["role"] == "system" else {}
    if not (turns and is_plain and [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2)):
        raise DataError("Alpaca's layout holds only text, with the user and the assistant in turns")
    *history, (instruction, output) = (
        [a["content"], b["content"]] for a, b in zip(turns[::2], turns[1::2], strict=True)
    )
    return [
        {"instruction": instruction, "input": "", "output": output, **system}
        | ({"history": history} if history else {})
    ]


_WRITERS: dict[str, Callable[[Example], list[Row]]] = {
    "messages": lambda example: [{"messages": example.messages}],
    "completion": lambda example: [{"prompt": example.prompt, "completion": example.good_answer}],
    "preference": _preference,
    "unpaired": _unpaired,
    "text": _text,
    "sharegpt": _sharegpt,
    "alpaca": _alpaca,
}

"""What a row says, whatever its layout: its texts, and all else that makes it what it is."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from burnish.data.formats import Row
from burnish.data.rows import (
    IMAGE_COLUMNS,
    MESSAGE_COLUMNS,
    OTHER_ROLES,
    QUESTION_COLUMNS,
    ROLES,
    DataError,
    standardise,
)

_ROLES = (*ROLES, *OTHER_ROLES)
_EXACT_COLUMNS = ("label", "labels", "tools", "chat_template_kwargs", *IMAGE_COLUMNS)
_TRAINED_COLUMNS = (*MESSAGE_COLUMNS, "system", *_EXACT_COLUMNS)
_ALPACA_COLUMNS = ("instruction", "input", "output", "system", "history")
_ID_COLUMNS = frozenset(("id", "_id", "idx", "uid", "uuid", "row_id", "prompt_id", "example_id", "sample_id")) | {
    "",
    "unnamed: 0",
    "__index_level_0__",
}
# These usually describe a row, but may be its input, as `source` is in translation.
_METADATA_COLUMNS = frozenset(
    ("index", "hash", "row", "source", "url", "split", "date", "timestamp", "created_at", "license")
)
_ID_VALUE = re.compile(r"(?=\D*\d)[\w./:#-]+")  # `id` may also hold Indonesian text
_SAID = ("content", "reasoning_content", "reasoning", "thinking")
# Scripts without spaces: Thai and Lao, Myanmar, Khmer, kana, and Chinese. Each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0dff"  # vowel signs, which `\w` leaves out
_WORD = re.compile(rf"[^\W\d_{_UNSPACED}]+(?:[{_MARKS}]+[^\W\d_{_UNSPACED}]*)*|\d+(?:[.,]\d+)*|!=|\S")


class Content(NamedTuple):
    texts: list[str]
    speakers: list[str]  # the role or the column of each
    frame: str  # the rest, which is equal or not

    @property
    def own_texts(self) -> list[str]:
        """Without system messages, which many rows share."""
        own = [text for text, speaker in zip(self.texts, self.speakers, strict=True) if speaker not in ROLES[:2]]
        return own or self.texts

    @property
    def request(self) -> str:
        """What is asked, or all its own text where that cannot be told."""
        asking = ("user", *QUESTION_COLUMNS)
        asked = [text for text, speaker in zip(self.texts, self.speakers, strict=True) if speaker.lower() in asking]
        return "\n".join(asked or self.own_texts)


def standard(row: Row) -> Row:
    """As the trainers read it, with TRL's columns. It raises `DataError` if they would."""
    row = {name: value for name, value in row.items() if value is not None}
    if isinstance(row.get("system"), str) and not row["system"].strip():
        del row["system"]  # it would make a plain prompt a conversation
    is_alpaca = "instruction" in row and not {"prompt", "messages", "conversations"} & row.keys()
    row = standardise(row, chat=True, roles=_ROLES, images=True)
    has_system_message = "system" in row and bool(row.keys() & {"messages", "prompt", "chosen"})
    for name in _ALPACA_COLUMNS if is_alpaca else ("system",) * has_system_message:
        row.pop(name, None)
    return row


def has_answer(row: Row) -> bool:
    """Of a standard row."""
    answered = "completion" in row and "prompt" in row
    spoken = any(message["role"] == "assistant" for message in row.get("messages", ()))
    return answered or spoken or ("chosen" in row and "rejected" in row)


def is_bookkeeping(column: str) -> bool:
    return column.lower() in _ID_COLUMNS or column.lower() in _METADATA_COLUMNS


def is_identifier(column: str, value: Any) -> bool:
    return column.lower() in _ID_COLUMNS and bool(_ID_VALUE.fullmatch(str(value)))


def get_compared_columns(row: Row, ignores_metadata: bool = False) -> list[str]:
    """The columns of a standard row that a duplicate must share, since any column may be an input or a target."""
    names = [name for name in row if not is_identifier(name, row[name])]
    if ignores_metadata and "target" not in row:
        names = [name for name in names if name.lower() not in _METADATA_COLUMNS]
    # Beside a prompt alone, an identifier is how a reward function or an environment finds the task.
    return sorted(row if names in ([], ["prompt"]) else names)


def deciding_columns(row: Row) -> list[str]:
    """Of a standard row. With no answer, any column may be part of the task, unless it plainly is not."""
    if has_answer(row):
        return [name for name in _TRAINED_COLUMNS if name in row]
    return sorted(name for name in row if not is_bookkeeping(name))


def content_of(row: Row, columns: Sequence[str] | None = None) -> Content:
    """A row that the trainers cannot read is taken as it stands."""
    if columns is None:
        try:
            row = standard(row)
            columns = deciding_columns(row)
        except DataError:
            columns = sorted(row)
    return content_in(row, columns)


def get_identity(row: Row, columns: Sequence[str] | None = None) -> str:
    """Equal for exact duplicates and for no other rows. `row` is standard, unless `columns` are given."""
    return canonical({name: row.get(name) for name in columns or get_compared_columns(row)})


def content_in(row: Row, columns: Iterable[str]) -> Content:
    texts: list[str] = []
    speakers: list[str] = []
    frame: list[str] = []

    def read(value: Any, speaker: str) -> None:
        if isinstance(value, str):
            texts.append(value)
            speakers.append(speaker)
            frame.append("")
        elif isinstance(value, list) and value and isinstance(value[0], str | dict):
            for item in value:
                read(item, speaker)
        elif isinstance(value, dict) and isinstance(role := value.get("role", value.get("from")), str):
            frame.append(role)
            for key in sorted(value.keys() - {"role", "from"}):
                frame.append(key)
                read(value[key], role) if key in (*_SAID, "value") else frame.append(canonical(value[key]))
        elif isinstance(value, dict) and value.get("type") == "text":
            read(value.get("text"), speaker)
        else:
            frame.append(canonical(value))

    for name in columns:
        if (value := row.get(name)) is not None:
            frame.append(name)
            frame.append(canonical(value)) if name in _EXACT_COLUMNS else read(value, name)
    return Content(texts, speakers, "\0".join(frame))


def _describe_object(value: Any) -> Any:
    """For values that JSON lacks. The `repr` of an array or an image leaves out its data."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes"):
        return [type(value).__name__, getattr(value, "size", None), blake2b(value.tobytes()).hexdigest()]
    return repr(value)


canonical = json.JSONEncoder(sort_keys=True, default=_describe_object).encode


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold()).replace("\u2019", "'")


def words(text: str) -> list[str]:
    """Words, numbers and signs, without regard to case or spacing."""
    return _WORD.findall(_folded(text))


def numbers(some_words: Iterable[str]) -> list[str]:
    return [word for word in some_words if word[0].isdecimal()]


def runs(some_words: Sequence[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(some_words[start:] for start in range(length)), strict=False))


def squeezed(texts: Iterable[str]) -> bytes:
    """The same characters as `words` gives, far more quickly."""
    return "".join(_folded("\0".join(texts)).split()).encode(errors="replace")

"""Encode rows for supervised fine-tuning."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from burnish.data.chat import Piece
from burnish.data.collators import masked_labels
from burnish.data.formats import Row
from burnish.data.prepare import Draft, Encoded, Encoder
from burnish.data.rows import IMAGE_COLUMNS, DataError, as_messages, text_or_messages
from burnish.data.sample import IGNORE, Sample
from burnish.data.tokens import Ids
from burnish.data.turns import segment_conversation

_DEFAULT_TEXT_FIELD = "text"
_CONVERSATION_OPTIONS = ("system", "tools", "functions", "chat_template_kwargs", *IMAGE_COLUMNS)


@dataclass(kw_only=True)
class SupervisedEncoder(Encoder):
    """Gives `input_ids`, `labels` and `seq_lengths`. A row is several sequences if its turns need other contexts."""

    dataset_text_field: str = _DEFAULT_TEXT_FIELD
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    formatting_func: Callable[[Row], str] | None = None

    token_columns = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths")
    takes_images = True

    def before_packing(self, block: int, splits_rows: bool) -> "SupervisedEncoder":
        """Empty rows stay, to give the blocks that TRL gives. Rows that will be split need no limit."""
        if not splits_rows:
            return replace(self, drops_empty_rows=False, truncation_mode="keep_start")
        if self.context_length and block > self.context_length:
            raise ValueError(f"`max_length` is {block:,}, but the model's context holds {self.context_length:,}.")
        return replace(self, drops_empty_rows=False, max_length=None, context_length=None)

    def reads(self, columns: Sequence[str]) -> list[str]:
        if self.formatting_func:
            return list(columns)
        usual = super().reads(columns)
        return [name for name in columns if name in usual or name == self.dataset_text_field]

    def check_columns(self, columns: Sequence[str]) -> None:
        layouts = [
            *({name} for name in ("input_ids", self.dataset_text_field, "messages", "conversations")),
            *({"prompt", "completion"}, {"instruction", "output"}),
        ]
        if self._has_named_column(columns) and not {self.dataset_text_field, "input_ids"} & set(columns):
            raise DataError(f"`dataset_text_field` is {self.dataset_text_field!r}, but there is no such column")
        if not self.formatting_func and not any(layout <= set(columns) for layout in layouts):
            raise DataError(
                f"SFT needs the column `{self.dataset_text_field}`, `messages` or `input_ids`, or `prompt` with "
                "`completion` (or ShareGPT's `conversations`, or Alpaca's `instruction` with `output`)"
            )

    def _has_named_column(self, columns: Collection[str]) -> bool:
        """Whether `dataset_text_field` overrides the other columns. Half of a prompt-completion pair does not."""
        name = self.dataset_text_field
        is_half = name in ("prompt", "completion") and {"prompt", "completion"} <= set(columns)
        return bool(name) and name != _DEFAULT_TEXT_FIELD and not (is_half or self.formatting_func)

    def clean(self, row: Row, features: Any) -> Row:
        if "input_ids" in row:
            return row
        if self.formatting_func:
            text = self.formatting_func(row)
            if not isinstance(text, str):
                raise DataError(f"`formatting_func` must return text, but returned {type(text).__name__}")
            return {_DEFAULT_TEXT_FIELD: text} | {name: row[name] for name in IMAGE_COLUMNS if name in row}
        return super().clean(row, features)

    def draft(self, row: Row) -> Draft:
        if "input_ids" in row:
            return Draft([], row=row)
        row = self.standardise(self._select_columns(row))
        return self._from_text(row)._replace(images=row.get("images") or ())

    def _select_columns(self, row: Row) -> Row:
        """Datasets often keep the columns from which `dataset_text_field` was made. Remove those."""
        name = self.dataset_text_field
        if self._has_named_column(row):
            value = text_or_messages(row, name)
            others = {column: row[column] for column in _CONVERSATION_OPTIONS if column in row}
            is_text = isinstance(value, str) and name not in ("messages", "conversations")
            return others | {_DEFAULT_TEXT_FIELD if is_text else "messages": value}
        if _DEFAULT_TEXT_FIELD not in row:
            return row
        # `assistant_only_loss` needs the conversation.
        unused = ("instruction",) if self.assistant_only_loss else ("instruction", "conversations")
        return {column: value for column, value in row.items() if column not in unused}

    def _from_text(self, row: Row) -> Draft:
        if "completion" in row or not {"messages", _DEFAULT_TEXT_FIELD} & row.keys():
            if "prompt" not in row and "completion" not in row:
                raise DataError("it has no text")
            prompt, completion = text_or_messages(row, "prompt"), text_or_messages(row, "completion")
            if isinstance(prompt, str) and isinstance(completion, str):
                whole = self.completion_only_loss is False
                return self._plain("", prompt + completion) if whole else self._plain(prompt, completion)
            prompt = as_messages(prompt, "user")
            messages = prompt + as_messages(completion, "assistant")
            start = 0 if self.completion_only_loss is False else len(prompt)
        elif "messages" in row:
            messages, start = as_messages(text_or_messages(row, "messages"), "user"), 0
        elif isinstance(text := row[_DEFAULT_TEXT_FIELD], str):
            return self._plain("", text)
        else:
            raise DataError(f"`{_DEFAULT_TEXT_FIELD}` must be text, but is {text!r:.80}")

        if self.assistant_only_loss and not any(message["role"] == "assistant" for message in messages[start:]):
            raise DataError("`assistant_only_loss` is set, but it has no assistant message to train on")
        chat = self.chat.for_row(row)
        return Draft(segment_conversation(chat, chat.adapt(messages), start, self.assistant_only_loss))

    def _plain(self, prompt: str, answer: str) -> Draft:
        if self.assistant_only_loss:
            raise DataError("`assistant_only_loss` is set, but it is plain text and not a conversation")
        return Draft([self.tokenize.plain(prompt, answer)], plain=True)

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        if draft.passages:
            whole = [self._joined(*pair, draft.plain) for pair in zip(draft.passages, ids, strict=True)]
        else:
            whole = self._from_tokens(draft.row)
        kept = [Sample(sample.input_ids[self.kept], sample.labels[self.kept]) for sample in whole]
        for sample in kept:
            self.check_ids(sample.input_ids)
        columns = {
            "input_ids": np.concatenate([sample.input_ids for sample in kept], dtype=np.int32),
            "labels": np.concatenate([sample.labels for sample in kept], dtype=np.int32),
            "seq_lengths": np.array([len(sample) for sample in kept], dtype=np.int32),
            **self.images_column(draft, [sample.input_ids for sample in whole]),
        }
        cut = sum(map(len, kept)) < sum(map(len, whole))
        return Encoded(columns, cut, empty=all((sample.labels[1:] == IGNORE).all() for sample in kept))

    def _joined(self, passage: Sequence[Piece], ids: list[Ids], plain: bool) -> Sample:
        flat = list(chain.from_iterable(ids))
        input_ids = np.array(self.tokenize.opened(flat) if plain else flat, dtype=np.int64)
        labels, end = input_ids.copy(), len(input_ids) - len(flat)
        if ids[0]:  # BOS is a part of the prompt
            labels[:end] = IGNORE
        for piece, piece_ids in zip(passage, ids, strict=True):
            end += len(piece_ids)
            if not piece.trained:
                labels[end - len(piece_ids) : end] = IGNORE
        return Sample(input_ids, labels)

    def _from_tokens(self, row: Any) -> list[Sample]:
        input_ids = np.asarray(row["input_ids"])
        if input_ids.ndim != 1 or (input_ids.size and input_ids.dtype.kind not in "iu"):
            raise DataError("`input_ids` must be a list of integers")
        for name in ("labels", "attention_mask", "completion_mask", "assistant_masks"):
            if row.get(name) is not None and np.shape(row[name]) != input_ids.shape:
                raise DataError(f"`{name}` must have one entry for each of the {len(input_ids)} `input_ids`")
        if self.assistant_only_loss and row.get("assistant_masks") is None:
            raise DataError("`assistant_only_loss` is set, but it is tokenised and has no `assistant_masks`")
        input_ids = input_ids.astype(np.int64)
        labels = masked_labels(row, self.completion_only_loss is not False).astype(np.int64)
        self.check_vocabulary(labels[labels != IGNORE])
        if row.get("attention_mask") is not None:
            real = np.asarray(row["attention_mask"]) != 0
            input_ids, labels = input_ids[real], labels[real]
        lengths = row.get("seq_lengths") or [len(input_ids)]
        if sum(lengths) != len(input_ids):
            raise DataError(f"`seq_lengths` adds up to {sum(lengths)}, but there are {len(input_ids)} tokens")
        cuts = np.cumsum(lengths)[:-1]
        return list(map(Sample, np.split(input_ids, cuts), np.split(labels, cuts)))

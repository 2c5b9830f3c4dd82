"""Rows as the tokens that a trainer would make of them."""

from typing import Any

from burnish.curate.content import standard
from burnish.curate.layouts import Example
from burnish.data.formats import Row
from burnish.data.prompts import PromptEncoder
from burnish.data.rows import has_pair_columns
from burnish.data.sample import Sample
from burnish.data.supervised import SupervisedEncoder
from burnish.models.loading import load_tokenizer
from burnish.models.vocabulary import set_special_tokens


class Encoders:
    """Each method raises `DataError` for a row that it cannot encode."""

    def __init__(self, tokenizer: Any, **limits: Any) -> None:
        set_special_tokens(tokenizer)
        self._answers = SupervisedEncoder(processing_class=tokenizer, **limits)
        self._turns = SupervisedEncoder(processing_class=tokenizer, assistant_only_loss=True, **limits)
        self._prompts = PromptEncoder(processing_class=tokenizer, **limits)

    @classmethod
    def named(cls, model: str) -> "Encoders":
        return cls(load_tokenizer(model))

    def samples(self, row: Row) -> list[Sample]:
        """Only answers are scored: the assistant's turns, the completion, or a pair's chosen one."""
        if has_pair_columns(row):
            example = Example.of(row)
            row = example.rest | {"prompt": example.prompt, "completion": example.answer}
        encoder = self._turns if "messages" in standard(row) and "completion" not in row else self._answers
        draft = encoder.read({name: row[name] for name in encoder.reads(list(row))})
        columns = encoder.finish(draft, encoder.tokenize(draft.passages)).columns
        ends = columns["seq_lengths"].cumsum()
        ids, labels = (columns[name].astype("int64") for name in ("input_ids", "labels"))
        return [
            Sample(ids[end - n : end], labels[end - n : end])
            for end, n in zip(ends, columns["seq_lengths"], strict=True)
        ]

    def longest(self, row: Row) -> int:
        if {"text", "input_ids"} & row.keys():
            return max(map(len, self.samples(row)))
        example = Example.of(row)
        if example.answer is None:
            return len(self._prompts.encode(row if "prompt" in row else {"prompt": example.prompt})[1])
        rows = [row] if example.rejected is None else example.rows("unpaired")
        return max(len(sample) for each in rows for sample in self.samples(each))

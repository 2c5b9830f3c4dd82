"""Prompts for a model to answer: how they are encoded, and the order in which they come."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset

from burnish.data.answers import render_prompt
from burnish.data.chat import Piece
from burnish.data.errors import parse_json
from burnish.data.formats import Message, Row
from burnish.data.prepare import Draft, Encoded, Encoder
from burnish.data.rows import IMAGE_COLUMNS, DataError, decoded_row, drop_arrow_nulls, standardise, text_or_messages
from burnish.data.sample import IGNORE, IMAGES, Images, Ints, Sample
from burnish.data.tokens import Ids

Prompt = str | list[Message]

_TEMPLATE_COLUMNS = ("system", "tools", "chat_template_kwargs")


@dataclass(kw_only=True)
class PromptEncoder(Encoder):
    """Gives `input_ids`: text as it is, or a conversation up to where the assistant speaks.

    `tools` replace a row's, and a row's `chat_template_kwargs` are added to these. With `has_sampled_history`, the
    model wrote the assistant messages, and the template may drop their text as it does at inference.
    """

    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    has_sampled_history: bool = False

    token_columns = ("input_ids",)
    takes_images = True

    def reads(self, columns: Sequence[str]) -> list[str]:
        others = ("input_ids", "attention_mask", "instruction", "input", "history")
        used = (*_TEMPLATE_COLUMNS, *IMAGE_COLUMNS, *(["prompt"] if "prompt" in columns else others))
        return [name for name in columns if name in used]

    def check_columns(self, columns: Sequence[str]) -> None:
        if not {"prompt", "input_ids", "instruction"} & set(columns):
            raise DataError("it needs a `prompt` column, of text or messages")

    def draft(self, row: Row, tools: Sequence[Mapping[str, Any]] = ()) -> Draft:
        if "input_ids" in row and "instruction" not in row:
            ids = np.array(row["input_ids"], dtype=np.int64)
            return Draft([], row={"input_ids": ids[np.array(row.get("attention_mask", np.ones_like(ids))) != 0]})
        row = self.standardise(row | {"tools": list(tools or self.tools) or get_tool_schemas(row)})
        prompt, images = text_or_messages(row, "prompt"), row.get("images") or ()
        if isinstance(prompt, str):
            return Draft([[Piece(prompt, False)]], plain=True, row={"prompt": prompt}, images=images)
        options = {**(self.chat_template_kwargs or {}), **get_template_options(row)}
        chat = self.chat.for_row({"tools": row["tools"], "chat_template_kwargs": options, "images": images})
        text = render_prompt(chat, chat.adapt(prompt), is_sampled=self.has_sampled_history)
        return Draft([[Piece(text, False)]], row={"prompt": prompt}, images=images)

    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        own = ids[0][0] if ids else draft.row["input_ids"]
        tokens = np.array(self.tokenize.opened(own) if draft.plain else own, dtype=np.int64)
        if not len(tokens):
            raise DataError("its prompt is empty")
        if self.context_length and len(tokens) >= self.context_length:
            raise DataError(self.describe_overflow(f"{len(tokens):,}"))
        self.check_vocabulary(tokens)
        return Encoded({"input_ids": tokens} | self.images_column(draft, [tokens]), cut=False, empty=False)

    def describe_overflow(self, token_count: str) -> str:
        return (
            f"its prompt has {token_count} tokens, which leaves no room for an answer in the model's context "
            f"of {self.context_length:,}. Shorten it or leave it out"
        )

    def encode(self, row: Row) -> tuple[Prompt, Ints, Images | None]:
        """A row's prompt, its tokens and its images."""
        draft = self.read({name: row[name] for name in self.reads(list(row))})
        columns = self.finish(draft, self.tokenize(draft.passages)).columns
        tokens, (images,) = columns["input_ids"], columns.get(IMAGES, [None])
        return draft.row.get("prompt") or self.processing_class.decode(tokens, skip_special_tokens=True), tokens, images


def get_template_options(row: Row) -> dict[str, Any]:
    """A row's `chat_template_kwargs`, parsed and without Arrow's nulls."""
    row = standardise({"chat_template_kwargs": row.get("chat_template_kwargs")}, chat=True)
    return drop_arrow_nulls(row["chat_template_kwargs"] or {})


def get_tool_schemas(row: Row) -> list[Any]:
    """The schemas in a row's `tools` that its prompt does not describe. Any other value is for reward functions."""
    tools = row.get("tools")
    if isinstance(tools, str) and re.match(r"\s*\[\s*\{", tools):
        tools = parse_json(tools, "`tools`")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        return []
    functions = [tool.get("function", tool) for tool in tools]
    names = [function.get("name") if isinstance(function, dict) else None for function in functions]
    text = f"{row.get('system')} {row.get('prompt')}"
    return [] if None in names or all(f'"{name}"' in text for name in names) else tools


def example_with_image(processing_class: Any, limits: Mapping[str, Any]) -> Sample | None:
    """A short sample with an image, if the model and its processor take any. Its last token is scored."""
    encoder = PromptEncoder(processing_class=processing_class, **limits)
    if encoder.image_reader is None:
        return None
    _, ids, images = encoder.encode(encoder.image_reader.example_row())
    return Sample(ids, np.append(np.full(len(ids) - 1, IGNORE), ids[-1]), images)


class PromptStream:
    """Batches of rows, epoch after epoch, in TRL's order. Rows that do not fill an epoch's last batch sit it out."""

    def __init__(self, dataset: Dataset | IterableDataset, size: int, seed: int | None, taken: int = 0) -> None:
        """With no `seed`, rows are not shuffled. It begins after `taken` batches."""
        self._dataset, self._size, self._seed = dataset, size, seed
        self._batches = islice(self._epochs(), taken, None)

    def take(self) -> list[Row]:
        rows = (self._dataset[each] if isinstance(each, int) else each for each in next(self._batches))
        return [decoded_row(row, self._dataset.features) for row in rows]

    def _epochs(self) -> Iterator[list[Any]]:
        dataset, random = self._dataset, torch.Generator().manual_seed(self._seed or 0)
        if isinstance(dataset, IterableDataset) and self._seed is not None:
            dataset = dataset.shuffle(seed=self._seed)
        for epoch in count():
            order: Iterable[Any] = dataset
            if isinstance(dataset, IterableDataset):
                dataset.set_epoch(epoch)
            elif self._seed is None:
                order = range(len(dataset))
            else:
                order = torch.randperm(len(dataset), generator=random).tolist()
            batches = map(list, zip(*[iter(order)] * self._size, strict=False))
            if (first := next(batches, None)) is None:
                raise DataError(too_few_rows(self._size))
            yield first
            yield from batches


def too_few_rows(size: int) -> str:
    return f"train_dataset has fewer rows than the {size} prompts of one batch. Add rows, or lower the batch size."

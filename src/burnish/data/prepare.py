"""Run an encoder over a dataset: check every row, tokenise in batches, and report what was cut."""

import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.metadata import version
from itertools import islice
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from datasets import Dataset, IterableDataset

from burnish.data.chat import Chat, Passage, Piece, known_roles
from burnish.data.collators import kept_slice
from burnish.data.formats import Row, column_names
from burnish.data.images import ImageReader, Processed, is_image_processor
from burnish.data.rows import (
    IMAGE_COLUMNS,
    SOURCE,
    TEXT_COLUMNS,
    DataError,
    check_no_stray_prompt,
    decoded,
    decoded_row,
    drop_arrow_nulls,
    standardise,
)
from burnish.data.sample import IMAGES
from burnish.data.tokens import Ids, PassageTokenizer

logger = logging.getLogger(__name__)

_CUT, _EMPTY = "_cut", "_empty"
_NEW = "_new_"  # `map` would cast a column to the type of the one whose name it takes
_STREAM_BATCH, _STREAM_CHECKED = 64, 1024
_CHECKED_TOGETHER = 1000
_PROCESSED_AHEAD = 8  # rows with images; the others' images are only read until their step, as processing is slow

T = TypeVar("T")
E = TypeVar("E", bound="Encoder")


class Draft(NamedTuple):
    """A row as text, between reading and tokenising."""

    passages: Sequence[Passage]
    plain: bool = False  # no chat template wrote it
    row: Mapping[str, Any] = {}
    images: Sequence[Any] = ()
    processed: Sequence[Processed | None] = ()  # for each passage, once the images have been through the processor


class Encoded(NamedTuple):
    columns: dict[str, Any]
    cut: bool  # by `max_length`
    empty: bool  # of tokens to train on


@dataclass(kw_only=True)
class Encoder(ABC):
    """Turns the rows of one kind of dataset into token ids."""

    processing_class: Any
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    context_length: int | None = None
    vocabulary: int | None = None
    image_token_id: int | None = None
    drops_empty_rows: bool = True
    burnish_version: str = field(default_factory=lambda: version("burnish"))  # is part of the cache key

    token_columns: ClassVar[tuple[str, ...]]  # read from rows that are tokenised already
    takes_images: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.kept = kept_slice(self.max_length, self.truncation_mode)
        self.tokenize = PassageTokenizer(self.processing_class)
        self.chat = Chat(self.processing_class)
        self._roles = known_roles(self.processing_class)
        self.image_reader: ImageReader | None = None
        if self.takes_images and self.image_token_id is not None and is_image_processor(self.processing_class):
            self.image_reader = ImageReader(self.processing_class, self.image_token_id)

    @classmethod
    def from_options(cls: type[E], options: Any, processing_class: Any, **more: Any) -> E:
        """Take each field that `options`, such as a trainer's config, has too."""
        shared = {each.name: getattr(options, each.name) for each in fields(cls) if hasattr(options, each.name)}
        return cls(processing_class=processing_class, **shared | more)

    @abstractmethod
    def draft(self, row: Row) -> Draft: ...

    @abstractmethod
    def finish(self, draft: Draft, ids: list[list[Ids]]) -> Encoded:
        """`ids` has a list for each passage, with the ids of each piece."""

    def reads(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name in (*TEXT_COLUMNS, *self.token_columns, *IMAGE_COLUMNS)]

    @abstractmethod
    def check_columns(self, columns: Sequence[str]) -> None: ...

    def clean(self, row: Row, features: Any) -> Row:
        return ({"system": ""} if "system" in row else {}) | drop_arrow_nulls(row, features)

    def standardise(self, row: Row) -> Row:
        chat, reader = bool(self.processing_class.chat_template), self.image_reader
        if chat and "system" in row and isinstance(prompt := row.get("prompt"), str):
            # A template has written such a prompt already.
            chat = not prompt.startswith(self.chat.profile.delimiters)
        row = standardise(row, chat=chat, roles=self._roles, images=reader is not None)
        return reader.placed(row) if reader else row

    def read(self, row: Row, features: Any = None, process_images: bool = True) -> Draft:
        draft = self.draft(self.clean(row, features))
        draft = draft if draft.images else self._shorten_pieces(draft)
        if self.image_reader is None or not draft.passages:
            return draft
        self.image_reader.check(draft.passages, draft.images)
        if not (draft.images and process_images):
            return draft
        processed = self.image_reader.process(draft.passages, draft.images)
        passages = [each.passage if each else own for each, own in zip(processed, draft.passages, strict=True)]
        return draft._replace(passages=passages, processed=processed)

    def _shorten_pieces(self, draft: Draft) -> Draft:
        """Remove text that lies far past the length limit, as tokenizing it could exhaust memory."""
        limit, keeps_end = self.max_length or self.context_length, self.truncation_mode == "keep_end"
        if not limit or all(len(piece.text) <= limit for passage in draft.passages for piece in passage):
            return draft
        passages = [
            [Piece(self.tokenize.shorten(text, limit, keeps_end), trained) for text, trained in passage]
            for passage in draft.passages
        ]
        if not self.max_length and passages != list(draft.passages):
            raise DataError(self.describe_overflow(f"more than {limit:,}"))
        return draft._replace(passages=passages)

    def describe_overflow(self, token_count: str) -> str:
        return (
            f"it has {token_count} tokens, but the model's context holds {self.context_length:,}. "
            f"Shorten it, or set `max_length` to {self.context_length} or less to cut it"
        )

    def images_column(self, draft: Draft, sequences: Sequence[Any]) -> dict[str, Any]:
        """`sequences` has the tokens of the first passages, uncut."""
        if not (self.image_reader and draft.processed):
            return {}
        pairs = zip(draft.processed, sequences, strict=False)
        return {IMAGES: [self.image_reader.located(each, np.asarray(ids), self.kept) for each, ids in pairs]}

    def check_ids(self, ids: np.ndarray) -> None:
        if self.context_length and len(ids) > self.context_length:
            raise DataError(self.describe_overflow(f"{len(ids):,}"))
        self.check_vocabulary(ids)

    def check_vocabulary(self, ids: np.ndarray) -> None:
        if len(ids) and (ids.min() < 0 or (self.vocabulary and ids.max() >= self.vocabulary)):
            outside = ids.min() if ids.min() < 0 else ids.max()
            raise DataError(f"it has the token id {outside}, which is not in the model's vocabulary")

    def __call__(self, batch: Mapping[str, Any], indices: list[int], name: str, features: Any) -> dict[str, Any]:
        rows = self.encode_batch(batch, indices, name, features)
        encoded = {_NEW + column: [row.columns[column] for row in rows] for column in rows[0].columns}
        return encoded | {_CUT: [row.cut for row in rows], _EMPTY: [row.empty for row in rows]}

    def encode_batch(
        self, batch: Mapping[str, Any], indices: Sequence[int], name: str, features: Any, process_images: bool = True
    ) -> list[Encoded]:
        columns = {column: decoded(batch[column], (features or {}).get(column)) for column in self.reads(list(batch))}

        def located(at: int, step: Callable[..., T], *arguments: Any) -> T:
            return _located(batch, at, indices, name, step, *arguments)

        def read(at: int) -> Draft:
            return self.read({column: values[at] for column, values in columns.items()}, features, process_images)

        drafts = [located(at, read, at) for at in range(len(indices))]
        ids = iter(self.tokenize([passage for draft in drafts for passage in draft.passages]))
        return [located(at, self.finish, draft, [*islice(ids, len(draft.passages))]) for at, draft in enumerate(drafts)]


def prepare(
    dataset: Any, encoder: Encoder, name: str, *, num_proc: int | None = None, keep_text: bool = False
) -> Dataset | IterableDataset:
    """`name` is what errors call the dataset. A stream is checked on its first rows, then as it is read."""
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        raise DataError(f"{name} has a transform, which would run only once. Apply it with `map` first.")
    name = _check_outline(dataset, name, encoder)
    dataset, columns = dataset.with_format(None), column_names(dataset)

    options = {
        "batched": True,
        "with_indices": True,
        "fn_kwargs": {"name": name, "features": dataset.features},
        "remove_columns": [c for c in encoder.reads(columns) if not keep_text or c in encoder.token_columns],
    }
    if isinstance(dataset, IterableDataset):
        encoded = dataset.map(encoder, batch_size=_STREAM_BATCH, **options)
        opening = list(islice(encoded, _STREAM_BATCH))
        if all(row[_EMPTY] for row in opening):
            opening = list(islice(encoded, _STREAM_CHECKED))
        cut, empty = (np.array([row[flag] for row in opening]) for flag in (_CUT, _EMPTY))
        _report(cut, empty, encoder, f"{name} (its start)")
        encoded = encoded.filter(_StreamTally(encoder, name, reported=len(opening)))
    else:
        # Only a dataset on disk is cached, and hashing a tokenizer for that takes up to seconds.
        options["new_fingerprint"] = None if dataset.cache_files else secrets.token_hex(8)
        encoded = dataset.map(encoder, num_proc=num_proc, desc=f"Tokenising {name}", **options)
        flags = encoded.select_columns([_CUT, _EMPTY]).with_format("numpy")[:]
        _report(flags[_CUT], flags[_EMPTY], encoder, name)
        if encoder.drops_empty_rows and flags[_EMPTY].any():
            encoded = encoded.select(np.flatnonzero(~flags[_EMPTY]))
    written = opening[0] if isinstance(dataset, IterableDataset) else encoded.column_names
    names = {column: column.removeprefix(_NEW) for column in written if column.startswith(_NEW)}
    stale = [column for column in written if column in (_CUT, _EMPTY, SOURCE, *names.values())]
    return encoded.remove_columns(stale).rename_columns(names)


def check_rows(
    dataset: Any, name: str, *, encoder: Encoder | None = None, each_row: Callable[[Row], Any] | None = None
) -> None:
    """Encode or test the rows only for their errors. A stream is checked on its first rows."""
    name = _check_outline(dataset, name, encoder)
    is_stream, start = isinstance(dataset, IterableDataset), 0
    size = _STREAM_BATCH if is_stream else _CHECKED_TOGETHER
    size = _PROCESSED_AHEAD if encoder and encoder.image_reader else size
    for batch in islice(dataset.iter(size), 1 if is_stream else None):
        indices = range(start, start := start + len(next(iter(batch.values()))))
        if encoder:
            encoder.encode_batch(batch, indices, name, dataset.features, process_images=indices[0] == 0)
        if each_row:
            for at in range(len(indices)):
                row = decoded_row({column: values[at] for column, values in batch.items()}, dataset.features)
                _located(batch, at, indices, name, each_row, row)


def _located(
    batch: Mapping[str, Any], at: int, indices: Sequence[int], name: str, step: Callable[..., T], *arguments: Any
) -> T:
    try:
        return step(*arguments)
    except DataError as error:
        where = (SOURCE in batch and batch[SOURCE][at]) or f"{name}, row {indices[at]}"
        raise DataError(f"{where}: {error}.") from error.__cause__


def _check_outline(dataset: Any, name: str, encoder: Encoder | None) -> str:
    """Returns what errors should call the dataset."""
    if not isinstance(dataset, Dataset | IterableDataset):
        hint = f" Pick one of its splits: {', '.join(map(str, dataset))}." if isinstance(dataset, dict) else ""
        raise TypeError(f"{name} must be a datasets.Dataset or IterableDataset, not {type(dataset).__name__}.{hint}")
    first = next(iter(dataset), None)
    if first is None:
        raise DataError(f"{name} is empty.")
    name = first[SOURCE].rpartition(", ")[0] if first.get(SOURCE) else name
    columns = list(dict.fromkeys([*column_names(dataset), *first]))
    try:
        if encoder:
            encoder.check_columns(columns)
            if "chosen_ids" in encoder.token_columns:
                check_no_stray_prompt(decoded_row(first, dataset.features))
    except DataError as error:
        found = ", ".join(column for column in columns if column != SOURCE)
        raise DataError(f"{name}: {error}. Its columns are: {found}.") from None
    return name


def _report(cut: np.ndarray, empty: np.ndarray, encoder: Encoder, name: str) -> None:
    if empty.all():
        cause = f"`max_length={encoder.max_length}` cuts them all off. Raise it" if cut.any() else "Check its labels"
        raise DataError(f"{name} has no tokens to train on. {cause}.")
    _warn(int(cut.sum()), int(empty.sum()), len(cut), encoder, name)


def _warn(cut: int, empty: int, rows: int, encoder: Encoder, name: str) -> None:
    counts = [f"`max_length={encoder.max_length}` cuts {cut:,} of {rows:,} rows"] * (cut > 0)
    counts += [f"{empty:,} of {rows:,} rows have no token to train on, and are left out"] * (empty > 0)
    if counts:
        logger.warning("%s: %s.", name, "; ".join(counts))


@dataclass
class _StreamTally:
    """Filters a stream, and reports its counts each time the number of rows read has grown tenfold."""

    encoder: Encoder
    name: str
    reported: int
    rows: int = 0
    cut: int = 0
    empty: int = 0

    def __call__(self, row: Row) -> bool:
        self.rows, self.cut, self.empty = self.rows + 1, self.cut + row[_CUT], self.empty + row[_EMPTY]
        if self.rows >= 10 * self.reported:
            self.reported = self.rows
            _warn(self.cut, self.empty, self.rows, self.encoder, self.name)
        return not (row[_EMPTY] and self.encoder.drops_empty_rows)

"""Pages of a dataset. This runs in a worker, which keeps the dataset and the tokenizer from one page to the next."""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from burnish.cli.arguments import ROWS_OF_A_STREAM, DataArguments, ShowArguments
from burnish.studio.fields import Config

Spans: TypeAlias = list[tuple[str, bool]]  # runs of text, each with whether it is trained


class Encoded(NamedTuple):
    """A sequence, as the model sees it."""

    title: str
    spans: Spans
    tokens: int
    trained: int


class ShownRow(NamedTuple):
    number: int
    columns: dict[str, Any]  # unless it has `sequences`
    sequences: list[Encoded]
    note: str = ""


class Page(NamedTuple):
    rows: list[ShownRow]
    total: int
    note: str = ""


def opened(data: Config) -> Any:
    """It is read again only once its file has changed."""
    path = Path(str(data.get("dataset_name"))).expanduser()
    return _opened(json.dumps(data), path.stat().st_mtime_ns if path.exists() else 0)


@lru_cache(maxsize=2)
def _opened(data: str, modified: int) -> Any:
    from datasets import Dataset

    from burnish.cli.sources import load_splits

    dataset, _ = load_splits(DataArguments(**json.loads(data)), evaluates=False)
    if isinstance(dataset, Dataset):
        return dataset
    return Dataset.from_list(plain_rows(dataset, dataset.take(ROWS_OF_A_STREAM)), on_mixed_types="use_json")


@lru_cache(maxsize=1)
def _encoder(config: str, dataset: Any) -> Callable[[int], tuple[list[Encoded], bool]]:
    """What gives a row's sequences as `burnish data show` has them, and whether they were cut."""
    from burnish.cli.parsing import Parser
    from burnish.cli.show import encoding, spans
    from burnish.data.images import has_images
    from burnish.data.rows import has_pair_columns

    parser, namespace = Parser(ShowArguments), argparse.Namespace()
    pairs = "chosen" in dataset.column_names or has_pair_columns(dataset.column_names)
    parser.apply(json.loads(config) | {"trust_remote_code": False}, namespace, "")
    (options,) = parser.build(parser.parse_args([], namespace))
    tokenizer, encoder, samples_of = encoding(options, pairs, has_images(dataset))
    encoder.check_columns(dataset.column_names)

    def encode(row: int) -> tuple[list[Encoded], bool]:
        (encoded,) = encoder.encode_batch(dataset[row : row + 1], [row], "The dataset", dataset.features)
        samples = samples_of([encoded.columns])
        titles = ("chosen", "rejected") if pairs else [""] * len(samples)
        return [
            Encoded(title, spans(sample, tokenizer), len(sample), len(sample.predicting))
            for title, sample in zip(titles, samples, strict=True)
        ], encoded.cut

    return encode


def plain_rows(dataset: Any, rows: Any) -> list[dict[str, Any]]:
    from burnish.data.rows import plain_row

    return [plain_row(row, dataset.features) for row in rows]


def numbered(dataset: Any, start: int, count: int) -> Iterator[tuple[int, dict[str, Any]]]:
    numbers = range(start, min(start + count, len(dataset)))
    return zip(numbers, plain_rows(dataset, (dataset[number] for number in numbers)), strict=True)


def page(data: Config, encoding: Config, start: int, count: int) -> Page:
    """Only these rows are tokenised. One that cannot be trained on is shown as it is, with the reason."""
    from burnish.data.rows import SOURCE, DataError

    dataset, encode, note, shown = opened(data), None, "", []
    if encoding.get("model_name_or_path"):
        try:
            encode = _encoder(json.dumps(encoding), dataset)
        except DataError as error:
            note = f"No tokens are marked, as {error}."
    for number, row in numbered(dataset, start, count):
        columns = json.loads(json.dumps({name: each for name, each in row.items() if name != SOURCE}, default=str))
        try:
            sequences, is_cut = encode(number) if encode else ([], False)
            shown.append(ShownRow(number, {} if sequences else columns, sequences, "Cut by `max_length`." * is_cut))
        except DataError as error:
            shown.append(ShownRow(number, columns, [], str(error)))
    return Page(shown, len(dataset), note)

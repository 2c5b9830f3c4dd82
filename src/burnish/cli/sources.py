"""Find the datasets that a command's options name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import concatenate_datasets

from burnish.cli.arguments import DataArguments
from burnish.data.column_mapping import concatenate_aligned, decode_json_columns, map_columns
from burnish.data.formats import column_names
from burnish.data.rows import SOURCE
from burnish.data.settings import build
from burnish.data.sources import check_exists, load_named
from burnish.declare import check


@dataclass
class _Entry:
    """One of `datasets`."""

    path: str = ""
    name: str | None = None
    data_dir: str | None = None
    data_files: Any = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None

    @classmethod
    def read(cls, given: Any) -> "_Entry":
        try:
            entry = build(cls, given if isinstance(given, Mapping) else {"path": given})
            check(bool(entry.path), "It needs a `path`.")
            check((entry.fraction or 0) >= 0, "Its `fraction` must not be negative.")
        except ValueError as error:
            raise ValueError(f"The dataset {given!r:.200}: {error}") from None
        return entry


def _loader(options: DataArguments, own_columns: Sequence[str]) -> Callable[..., Any]:
    if any("=" not in item for item in options.dataset_columns or ()):
        raise ValueError("`--dataset_columns` takes pairs such as `instruction=question`.")
    renames = dict(item.split("=", 1) for item in options.dataset_columns or ())

    def load(path: str, split: str, **hub_options: Any) -> Any:
        dataset = load_named(path, split, options.dataset_streaming, [*renames.values(), *own_columns], **hub_options)
        return map_columns(dataset, renames, path)

    return load


def load_source(entry: str | dict[str, Any], options: DataArguments, own_columns: Sequence[str]) -> Any:
    """One more dataset to evaluate on, given as an entry of a mixture is."""
    entry = {"split": options.dataset_test_split} | (entry if isinstance(entry, dict) else {"path": entry})
    return _load_parts([entry], _loader(options, own_columns), options.dataset_streaming)[0]


def check_named(options: DataArguments) -> None:
    """The faults that show without reading anything."""
    if bool(options.dataset_name) == bool(options.datasets):
        raise ValueError("Name the data with either `--dataset_name` or `datasets` in a YAML file.")
    for source in filter(None, (options.dataset_name, options.eval_dataset_name)):
        check_exists(source)


def load_splits(
    options: DataArguments, *, evaluates: bool, seed: int = 0, own_columns: Sequence[str] = ()
) -> tuple[Any, Any]:
    """The rows to train on and, if the run `evaluates`, those to evaluate on."""
    check_named(options)
    load = _loader(options, own_columns)
    if options.dataset_name:
        train = load(options.dataset_name, options.dataset_train_split, name=options.dataset_config)
    else:
        train = concatenate_aligned(_load_parts(options.datasets or [], load, options.dataset_streaming))

    if options.test_split_size:
        if options.dataset_streaming:
            raise ValueError("`test_split_size` cannot hold rows out of a stream.")
        size = options.test_split_size
        train, held_out = train.train_test_split(int(size) if size >= 1 else size, seed=seed).values()
        return train, held_out if evaluates else None
    if not evaluates:
        return train, None
    if options.eval_dataset_name:
        return train, load(options.eval_dataset_name, options.dataset_test_split)
    if not options.dataset_name or Path(options.dataset_name).is_file():
        raise ValueError("There is nothing to evaluate on. Set `--eval_dataset_name` or `--test_split_size`.")
    return train, load(options.dataset_name, options.dataset_test_split, name=options.dataset_config)


def load_mixture(entries: list[Any], streaming: bool) -> Any:
    """For a script, which reads rows itself: a local file's values are decoded, and it has no extra column."""
    if not entries:
        raise ValueError("`datasets` lists no dataset.")

    def load(path: str, split: str, **hub_options: Any) -> Any:
        return load_named(path, split, streaming, [], **hub_options)

    def is_from_files(dataset: Any) -> bool:
        return SOURCE in (dataset.column_names or ())

    def decode(dataset: Any) -> Any:
        return decode_json_columns(dataset) if is_from_files(dataset) else dataset

    parts = _load_parts(entries, load, streaming)
    if streaming and any(map(is_from_files, parts)) and all(part.features for part in parts):
        return decode(concatenate_aligned(parts))  # in this order, since a decoded stream has no types to align
    return concatenate_datasets(list(map(decode, parts)))


def _load_parts(entries: list[Any], load: Any, streaming: bool) -> list[Any]:
    """With fractions, take the most rows that keep those proportions."""
    read, parts = list(map(_Entry.read, entries)), []
    for entry in read:
        part = load(entry.path, entry.split, name=entry.name, data_dir=entry.data_dir, data_files=entry.data_files)
        kept = entry.columns and entry.columns + [SOURCE] * (SOURCE in column_names(part))
        parts.append(part.select_columns(kept) if kept else part)

    fractions = [entry.fraction for entry in read if entry.fraction is not None]
    if fractions:
        if len(fractions) != len(parts) or streaming:
            raise ValueError("A `fraction` must be given for each of `datasets` or none, and not for streams.")
        check(any(fractions), "Some `fraction` must be above 0.")
        shares = list(zip(parts, fractions, strict=True))
        scale = min(len(part) / fraction for part, fraction in shares if fraction)
        parts = [part.select(range(round(fraction * scale))) for part, fraction in shares]
    return parts

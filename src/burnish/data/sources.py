"""Load the dataset that a file, a directory or a Hub id names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from datasets import (
    BuilderConfig,
    DatasetDict,
    Features,
    ReadInstruction,
    Value,
    config,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from datasets.exceptions import DatasetGenerationError, DatasetNotFoundError

from burnish.data.column_mapping import concatenate_aligned
from burnish.data.files import read_file, read_text_files
from burnish.data.rows import DataError
from burnish.data.text_files import TEXT_SUFFIXES, ReadOptions, get_format

_TEXT_BUILDERS = ("csv", "json", "text")
# The options of a dataset card that Burnish's reader applies, or that cannot change what it reads.
_SUPPORTED_CARD_OPTIONS = {
    *(field.name for field in fields(BuilderConfig)),
    *("sep", "delimiter", "field", "encoding", "features", "chunksize"),
}


class TextFiles(NamedTuple):
    """The files of a local dataset, which `datasets` assigns to splits and Burnish reads."""

    source: str
    splits: dict[str, list[Path]]
    options: ReadOptions

    def get_paths(self, split: str) -> list[Path]:
        """`split` is a name, several names joined by `+`, or `all`."""
        names = list(self.splits) if split == "all" else [name.strip() for name in split.split("+")]
        for name in names:
            _validate_split(self.source, name, self.splits)
        return [path for name in names for path in self.splits[name]]

    def read_split(self, split: str, streaming: bool) -> Any:
        """`split` may also have slices, as in `train[:10%]`."""
        if "[" not in split:
            return read_text_files(self.get_paths(split), self.options, streaming)
        if streaming:
            raise DataError(f"{self.source}: a stream cannot be sliced, so the split `{split}` needs streaming off.")
        parts = []
        for spec in split.split("+"):
            name = spec.partition("[")[0].strip()
            part = read_text_files(self.get_paths(name), self.options, streaming=False)
            (bounds,) = ReadInstruction.from_spec(spec.strip()).to_absolute({name: len(part)})
            parts.append(part.select(range(bounds.from_, bounds.to)))
        return concatenate_aligned(parts)


def _is_no_hub_id(name: str) -> bool:
    return name.startswith((".", "/", "~")) or (name.count("/") > 1 and not re.match(r"\w+://|buckets/", name))


def check_exists(source: str) -> None:
    """Unless it may be a Hub id."""
    path = Path(source).expanduser()
    if not path.exists() and (_is_no_hub_id(source) or get_format(path)):
        raise FileNotFoundError(f"There is no file {source}.")


def check_model_folder(name: str) -> None:
    """Unless it may be a Hub id."""
    if Path(name).is_file():
        raise NotADirectoryError(f"{name} is a file. Name the model's folder.")
    if _is_no_hub_id(name) and not Path(name).is_dir():
        raise FileNotFoundError(f"There is no model folder {name}.")


def load_named(source: str, split: str, streaming: bool, own_columns: Collection[str], **hub_options: Any) -> Any:
    check_exists(source)
    path = Path(source).expanduser()
    config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or `datasets` reports each use
    if path.is_file():
        return read_file(path, own_columns, streaming)
    if _is_saved_dataset(path):
        dataset = load_from_disk(str(path))
        if isinstance(dataset, DatasetDict):
            _validate_split(source, split, dataset)
            dataset = dataset[split]
        return dataset.to_iterable_dataset() if streaming else dataset
    builder = _load_text_builder(source, hub_options)
    if builder and (files := _get_text_files(source, builder, own_columns)):
        return files.read_split(split, streaming)
    name = str(path) if path.is_dir() else source
    try:
        csv_options = _get_exact_csv_options(name, builder, hub_options) if builder and builder.name == "csv" else {}
        return load_dataset(name, split=split, streaming=streaming, **hub_options, **csv_options)
    except DatasetGenerationError as error:
        raise DataError(f"{name} cannot be read: {error.__cause__ or error}") from None
    except (DatasetNotFoundError, ConnectionError) as error:
        raise FileNotFoundError(f"{name} is no file or folder here, and the Hub did not give it: {error}") from None


def find_text_files(source: str, own_columns: Collection[str], **hub_options: Any) -> TextFiles | None:
    """None unless `source` is a directory of files that Burnish reads itself."""
    builder = _load_text_builder(source, hub_options)
    return builder and _get_text_files(source, builder, own_columns)


def _validate_split(source: str, split: str, splits: Collection[str]) -> None:
    if split not in splits:
        raise DataError(f"{source} has no split `{split}`, only: {', '.join(splits)}.")


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (path / "state.json").exists()


def _load_text_builder(source: str, hub_options: Mapping[str, Any]) -> Any:
    """The builder that `datasets` would use, if `source` consists of local JSON, CSV or text files."""
    path = Path(source).expanduser()
    if _is_saved_dataset(path) or not (path.is_dir() or source in _TEXT_BUILDERS):
        return None
    builder = load_dataset_builder(str(path), **hub_options)
    files = [file for split_files in (builder.config.data_files or {}).values() for file in split_files]
    return builder if builder.name in _TEXT_BUILDERS and files and all(Path(file).is_file() for file in files) else None


def _get_text_files(source: str, builder: Any, own_columns: Collection[str]) -> TextFiles | None:
    """None if a file's compression or an option in the dataset card needs the reader of `datasets`."""
    card_options, defaults = vars(builder.config), vars(type(builder.config)())
    splits = {str(name): list(map(Path, files)) for name, files in builder.config.data_files.items()}
    formats = {get_format(path) for paths in splits.values() for path in paths}
    changed_options = {name for name, default in defaults.items() if card_options[name] != default}
    delimiter = card_options.get("sep", ",")
    if changed_options - _SUPPORTED_CARD_OPTIONS or not formats <= set(TEXT_SUFFIXES) or len(delimiter or "") != 1:
        return None
    is_default_delimiter = delimiter == ("\t" if ".tsv" in formats else ",")
    options = ReadOptions(
        tuple(own_columns),
        encoding=card_options["encoding"] if "encoding" in changed_options else ReadOptions.encoding,
        delimiter=None if is_default_delimiter else delimiter,
        json_field=card_options.get("field"),
        features=dict(builder.info.features or {}),
    )
    return TextFiles(source, splits, options)


def _get_exact_csv_options(name: str, builder: Any, hub_options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with which pandas reads undeclared columns as strings, and `NA` as text."""
    features = builder.info.features
    if features is None:
        stream = next(iter(load_dataset(name, streaming=True, **hub_options).values()))
        features = Features(dict.fromkeys(next(iter(stream), ()), Value("string")))
    return {"features": features, "keep_default_na": False, "na_values": builder.config.na_values or [""]}

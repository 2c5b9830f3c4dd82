"""Steps in a row, from inputs to an output."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, TextIO

from datasets import Dataset
from datasets.fingerprint import get_temporary_cache_files_directory
from tqdm.auto import tqdm

from burnish.curate.cleaning import Cleaning
from burnish.curate.converting import Converting
from burnish.curate.destination import check_new, drafting
from burnish.curate.items import Bench, Item, Step
from burnish.curate.options import PRIVATE, STEP_OPTIONS, ConvertOptions, FileOptions
from burnish.curate.reading import Source
from burnish.curate.scoring import Scoring
from burnish.curate.selecting import Selecting
from burnish.curate.store import ScoreStore
from burnish.curate.synthesizing import Synthesizing
from burnish.curate.writing import write_rows
from burnish.data.config_file import read_config
from burnish.data.formats import Row
from burnish.data.rows import DataError
from burnish.data.settings import build, changed, check_known
from burnish.data.sources import check_model_folder
from burnish.data.text_files import SUFFIXES, get_format
from burnish.declare import check

_STEPS: dict[str, Any] = {
    "clean": Cleaning,
    "convert": Converting,
    "score": Scoring,
    "select": Selecting,
    "synthesize": Synthesizing,
}
_OUTPUT_SUFFIXES = [suffix for suffix in SUFFIXES if suffix != ".txt"]  # which cannot hold a row's provenance
_LONGEST_VALUE = 120  # characters of an option, as a row's steps record it


@dataclass
class Result:
    output: Path
    dropped_file: Path  # it exists only if a row was dropped
    read: int = 0
    written: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    @cached_property
    def dataset(self) -> Dataset:
        """The output, mapped from a file that lasts as long as this process."""
        path = self.output
        if path.suffix != ".arrow":
            source, path = Source(path), _temporary_file()
            write_rows((item.written() for item in source.whole()), path, source.features)
        return Dataset.from_file(str(path))

    def dropped(self) -> Iterator[Row]:
        """Each has a `source`, `step`, `reason` and `cause`, and the `row` or the `text` that could not be read."""
        if self.reasons:
            with self.dropped_file.open("rb") as file:
                yield from map(json.loads, file)

    def __str__(self) -> str:
        lines = [f"Read {self.read:,} rows, and wrote {self.written:,} to {self.output}."]
        if self.reasons:
            lines.append(f"Set {self.reasons.total():,} aside in {self.dropped_file}: {_counted(self.reasons)}.")
        return "\n".join([*lines, *(f"{note}: {count:,}." for note, count in self.notes.items())])


def _counted(reasons: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())


def _temporary_file() -> Path:
    return Path(tempfile.mkdtemp(dir=get_temporary_cache_files_directory())) / "rows.arrow"


def read_steps(entries: Any) -> list[tuple[str, Any]]:
    """Each step's name and options. This imports and loads nothing that they name."""
    check(isinstance(entries, list) and bool(entries), "`steps` must be a list, as in `- clean: {max_chars: 4000}`.")
    return [_read_step(entry, f"Step {number}" if len(entries) > 1 else "") for number, entry in enumerate(entries, 1)]


def step_entry(entry: Any) -> tuple[str, dict[str, Any]]:
    """A step is its name, or its name with its options."""
    entry = {entry: None} if isinstance(entry, str) else entry
    check(isinstance(entry, Mapping) and len(entry) == 1, "A step is a name, with its options indented below it.")
    ((name, given),) = entry.items()
    check_known("step", str(name), STEP_OPTIONS)
    check(isinstance(given or {}, Mapping), f"The options of `{name}` must be lines of `option: value`.")
    return name, {str(key).replace("-", "_"): value for key, value in (given or {}).items()}


def models_needed(step: str, given: Mapping[str, Any]) -> list[str]:
    """Which of `model` and `judge_model` a step cannot do without, by its options as they were written."""
    metrics = given.get("metrics") or []
    metrics = metrics if isinstance(metrics, list) else [metrics]
    has_rewards = bool(given.get("reward_funcs") or given.get("reward_model"))
    ranks = given.get("make") == "pairs" or given.get("num_generations") not in (None, 1) or "rubric" in given
    needs = {
        "clean": (given.get("max_tokens") is not None, False),
        "score": ("loss" in metrics or "pass_rate" in metrics if metrics else has_rewards, "quality" in metrics),
        "synthesize": (True, given.get("make") != "prompts" and ranks and not has_rewards),
    }
    return list(compress(("model", "judge_model"), needs.get(step, ())))


def _read_step(entry: Any, where: str) -> tuple[str, Any]:
    try:
        name, given = step_entry(entry)
        return name, build(STEP_OPTIONS[name], given)
    except ValueError as error:
        raise ValueError(f"{where}: {error}".removeprefix(": ")) from None


def _label(name: str, options: Any) -> str:
    def named(value: Any) -> str:
        return getattr(value, "__name__", type(value).__name__)

    def shown(value: Any) -> str:
        text = repr(json.loads(json.dumps(value, default=named)))
        return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."

    given = ", ".join(f"{key}={shown(value)}" for key, value in changed(options).items() if key not in PRIVATE)
    return f"{name}({given})" if given else name


class Pipeline:
    """Making one checks its options. `run` checks its files and models before it reads a row."""

    def __init__(self, input: Any = None, steps: Any = None, **options: Any) -> None:
        for name in options:
            check_known("option", name, ["input", "steps", *(each.name for each in fields(FileOptions))])
        self.steps, self.options = read_steps(steps), build(FileOptions, options)
        if self.options.dataset_columns:
            self.steps.insert(0, ("convert", ConvertOptions(columns=self.options.dataset_columns)))
        is_several = isinstance(input, list) and input and all(isinstance(each, str | os.PathLike) for each in input)
        self.inputs = input if is_several else [] if input is None else [input]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> "Pipeline":
        entries = read_config(Path(path))
        try:
            return cls(**entries | {name: value for name, value in overrides.items() if value is not None})
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def paths(self) -> list[Path]:
        """The output, and the file for dropped rows."""
        options = self.options
        output = Path(options.output).expanduser() if options.output else _temporary_file()
        accepted = f"{', '.join(_OUTPUT_SUFFIXES)}. A text format may add .gz"
        check(not options.output or get_format(output) in _OUTPUT_SUFFIXES, f"`output` must end in one of: {accepted}.")
        check((options.dropped or ".jsonl").lower().endswith(".jsonl"), "`dropped` must end in .jsonl.")
        beside = output.with_name(f"{output.name.removesuffix('.jsonl')}.dropped.jsonl")
        return [output, Path(options.dropped).expanduser() if options.dropped else beside]

    def make_steps(self) -> list[tuple[str, Step]]:
        return [(_label(name, options), _STEPS[name](options)) for name, options in self.steps]

    def run(self) -> Result:
        check(bool(self.inputs), "Name the data with `input`.")
        paths, (first_name, first) = self.paths(), self.steps[0]
        renamed = list((first.columns or {}).values()) if first_name == "convert" else []
        sources = [Source(each, self.options, renamed) for each in self.inputs]
        check_new(paths, (source.path for source in sources if source.path))
        self._check_model_folders()
        steps, result = self.make_steps(), Result(paths[0], paths[1])
        with ExitStack() as stack:
            store = self.options.store and stack.enter_context(closing(ScoreStore(self.options.store, avoid=paths)))
            draft, aside = stack.enter_context(drafting(paths))
            with closing(_Tray(aside, result)) as tray:
                features = _shared_features(sources)
                items = self._read(sources, tray, result)
                for label, step in steps:
                    bench = Bench(draft.parent, partial(tray.drop, label), features, result.notes)
                    items = stack.enter_context(closing(_through(step, items, bench, label)))  # type: ignore[type-var]
                write_rows(self._written(items, tray, result), draft, features)
            if store:
                written = Source(Dataset.from_file(str(draft)) if draft.suffix == ".arrow" else draft)
                store.replace(str(paths[0].resolve()), written.whole())
        return result

    def _check_model_folders(self) -> None:
        for _, options in self.steps:
            for role in ("", "judge_", "reward_"):
                name, is_remote = getattr(options, f"{role}model", None), getattr(options, f"{role}base_url", None)
                if name and not is_remote:
                    check_model_folder(name)

    def _read(self, sources: Sequence[Source], tray: "_Tray", result: Result) -> Iterator[Item]:
        for source in sources:
            for item in _with_progress(source, "read"):
                result.read += 1
                if isinstance(item, Item):
                    yield item
                else:
                    location, (cause, text, is_header) = item
                    tray.put(location, "read", "header" if is_header else "malformed", cause, text=text)

    def _written(self, items: Iterator[Item], tray: "_Tray", result: Result) -> Iterator[Row]:
        for item in items:
            result.written += 1
            yield item.written()
        if not result.read:
            raise DataError(f"{', '.join(Source(each, self.options).name for each in self.inputs)} has no rows.")
        if not result.written:
            raise DataError(f"No row is left, so nothing was written: {_counted(result.reasons)}. {tray.first}")


def _with_progress(values: Iterable[Any], name: str) -> Iterable[Any]:
    return tqdm(iter(values), desc=name, unit=" rows", disable=None, leave=False, delay=1)


def _through(step: Step, items: Iterator[Item], bench: Bench, label: str) -> Iterator[Item]:
    with closing(step(items, bench)) as made:  # type: ignore[type-var]
        for item in _with_progress(made, label.partition("(")[0]):
            item.steps = [*item.steps, label]
            yield item


def _shared_features(sources: Sequence[Source]) -> dict[str, Any]:
    first, *others = (source.features for source in sources)
    return {name: each for name, each in first.items() if all(other.get(name) == each for other in others)}


class _Tray:
    """Takes the rows that are dropped."""

    def __init__(self, path: Path, result: Result) -> None:
        self._path, self._reasons, self.first = path, result.reasons, ""
        self._file: TextIO | None = None
        self._encode = json.JSONEncoder(ensure_ascii=False, default=repr).encode

    def drop(self, step: str, item: Item, reason: str, cause: str) -> None:
        self.put(item.source, step, reason, cause, row=item.written() if item.steps else item.row)

    def put(self, source: str, step: str, reason: str, cause: str, **held: Any) -> None:
        self._file = self._file or self._path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
        entry = {"source": source, "step": step, "reason": reason, "cause": cause, **held}
        self._file.write(self._encode(entry) + "\n")
        self._reasons[reason] += 1
        if not self.first and reason != "header":
            self.first = f"The first is {source}: {cause.rstrip('.')}."

    def close(self) -> None:
        if self._file:
            self._file.close()

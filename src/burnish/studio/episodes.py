"""A run's episodes with their rewards: from its buffer, or from its logged completions."""

import json
import math
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from burnish.experience.buffer import Record, UnknownEpisode
from burnish.extras import require
from burnish.studio.rows import Spans
from burnish.studio.runs import Run, has_stages
from burnish.studio.tails import read_object


class Episode(NamedTuple):
    title: str
    numbers: dict[str, float]  # its rewards first
    texts: dict[str, Any]  # each text or messages
    sequences: list[Spans]  # where only tokens were kept
    note: str = ""


def has_buffer(run: Run) -> bool:
    return has_stages(run.record) and "buffer" in run.record


def _buffer(folder: Path) -> Any:
    for module in ("sqlalchemy", "tenacity"):
        require(module, extra="cluster", feature="Reading a run's buffer")
    from burnish.cluster.folder import RunFolder

    return closing(RunFolder(folder).open_buffer())


def awaiting(folder: Path, limit: int) -> list[Record]:
    with _buffer(folder) as buffer:
        return buffer.awaiting(limit)


def reward(folder: Path, episode_id: str, value: float, group: str) -> None:
    with _buffer(folder) as buffer:
        try:
            buffer.reward(episode_id, value, group)
        except UnknownEpisode as error:
            raise ValueError(str(error)) from None


def latest(run: Run, offset: int, count: int) -> list[Episode]:
    """The newest first. This runs in a worker."""
    if run.kind.startswith("skill"):
        scenarios = read_object(run.folder / "report.json").get("scenarios", {})
        return [Episode(f"Scenario {name}", _numbers(each), {}, []) for name, each in scenarios.items()][offset:][
            :count
        ]
    if not has_buffer(run):
        return _logged(run.folder, offset, count)
    with _buffer(run.folder) as buffer:
        return [_from_record(run, record) for record in buffer.latest(count, offset)]


def _from_record(run: Run, record: Record) -> Episode:
    info, title = record.info, f"{record.id} · weights of step {record.version}"
    is_rewarded = record.reward is not None and not math.isnan(record.reward)
    numbers = ({"reward": record.reward} if is_rewarded else {}) | info.get("metrics", {})
    note = info.get("error") or ("" if is_rewarded else "Awaits its reward." if record.reward is None else "No reward.")
    if "prompt" in info or not record.data:
        return Episode(
            title, numbers, {name: info[name] for name in ("prompt", "completion") if name in info}, [], note
        )
    if (tokenizer := _tokenizer(run)) is None:
        return Episode(title, numbers, {}, [], f"{note} Its text needs the model's tokenizer, which was not found.")
    from burnish.cli.show import spans
    from burnish.rollout.calls import decode_calls, episode_of

    sequences = episode_of(decode_calls(record.data)).sequences
    return Episode(title, numbers, {}, [spans(each.sample(), tokenizer) for each in sequences], note)


def _tokenizer(run: Run) -> Any:
    stage = run.folder / run.record["buffer"]["run"].partition("/")[2]
    saved = [each for each in (stage, run.folder) if (each / "tokenizer_config.json").exists()]
    return next(filter(None, map(_loaded, map(str, filter(None, [*saved, run.record.get("model")])))), None)


@lru_cache(maxsize=4)
def _loaded(name: str) -> Any:
    from burnish.models.loading import load_tokenizer

    with suppress(OSError, ValueError):
        return load_tokenizer(name, trust_remote_code=False, local_files_only=True)


def _logged(folder: Path, offset: int, count: int) -> list[Episode]:
    import pyarrow.parquet as pq

    files = [*folder.glob("completions/*.parquet"), *folder.glob("*/completions/*.parquet")]
    rows: list[dict[str, Any]] = []
    for path in sorted(files, key=lambda path: (path.stat().st_mtime_ns, path.name), reverse=True):
        with suppress(ValueError):  # it is being written
            size = pq.read_metadata(path).num_rows
            rows += pq.read_table(path).slice(offset, count - len(rows)).to_pylist() if offset < size else []
            offset = max(offset - size, 0)
        if len(rows) == count:
            break
    return list(map(_from_row, rows))


def _from_row(row: dict[str, Any]) -> Episode:
    step = row.pop("step", "")
    texts = {name: _messages(value) for name, value in row.items() if isinstance(value, str)}
    return Episode(f"Step {step}", _numbers(row), texts, [])


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _messages(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if text.startswith('[{"'):
            return json.loads(text)
    return text

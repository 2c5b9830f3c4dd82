"""How two datasets, or two versions of one, differ."""

import json
from array import array
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.curate.content import canonical, content_of, squeezed
from burnish.curate.items import Item, Spool
from burnish.curate.options import CompareOptions
from burnish.curate.reading import Source
from burnish.declare import check

_SHOWN = 70  # characters of a value


@dataclass
class Profile:
    name: str
    rows: int = 0
    malformed: int = 0
    repeated: int = 0  # rows that equal an earlier one
    model_made: int = 0  # rows with a column that a model wrote
    columns: dict[str, int] = field(default_factory=dict)  # in how many rows each stands
    characters: dict[str, float] = field(default_factory=dict)  # of a row's text
    scores: dict[str, float] = field(default_factory=dict)  # their means


@dataclass
class Comparison:
    """Each row of the first is the `same` in the second, `changed` there, or `removed`."""

    first: Profile
    second: Profile
    same: int
    changed: int
    removed: int
    added: int
    changed_columns: dict[str, int]
    examples: dict[str, list[str]]

    def __str__(self) -> str:
        sides = (self.first, self.second)
        table = [["", *(side.name for side in sides)]]
        table += [
            [name.replace("_", "-"), *(f"{getattr(side, name):,}" for side in sides)]
            for name in ("rows", "malformed", "repeated", "model_made")
        ]
        for part, title, form in (
            ("characters", "{} characters", ",.0f"),
            ("columns", "column {!r}", ","),
            ("scores", "mean {}", ".4g"),
        ):
            ours, theirs = (getattr(side, part) for side in sides)
            table += [
                [title.format(name), *(format(each[name], form) if name in each else "-" for each in (ours, theirs))]
                for name in ours | theirs
            ]
        widths = [max(len(line[at]) for line in table) for at in range(3)]
        lines = [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}" for a, b, c in table]
        kept = f"{self.same:,} rows are the same, {self.changed:,} changed"
        lines += ["", f"{kept}, {self.removed:,} removed and {self.added:,} added."]
        if self.changed_columns:
            lines.append(
                "Changes by column: " + ", ".join(f"{name!r} {count:,}" for name, count in self.changed_columns.items())
            )
        return "\n".join(lines + [f"{kind}: {example}" for kind, some in self.examples.items() for example in some])


@lru_cache
def _resolved(path: str) -> Path:
    return Path(path.replace("\0", "")).resolve()


def _digest(text: str | bytes) -> bytes:
    return blake2b(text if isinstance(text, bytes) else text.encode(errors="replace"), digest_size=8).digest()


class _Side:
    def __init__(self, source: Source, spool: Spool[Item], key: str | None) -> None:
        self.items, self.profile, self.is_curated = spool, Profile(source.name), False
        digests, lengths, sums = bytearray(), array("q"), dict[str, float]()
        columns, scored = Counter[str](), Counter[str]()
        for item in source:
            if not isinstance(item, Item):
                self.profile.malformed += not item[1].is_header
                continue
            spool.append(item)
            content, whole = content_of(item.row), _digest(canonical(item.row))
            if key:
                identities = [_digest(str(item.row[key])) if key in item.row else whole] * 2
            else:  # a place in a file is no identity until curation has recorded it, as rows may have moved
                path, _, place = item.source.rpartition(", ")
                identities = [_digest(f"{_resolved(path)}, {place}"), _digest(squeezed([content.request]) or whole)]
            digests += b"".join([whole, *identities])
            lengths.append(sum(map(len, content.texts)))
            columns.update(item.row.keys())
            scored.update(item.scores.keys())
            sums |= {name: sums.get(name, 0.0) + value for name, value in item.scores.items()}
            self.profile.model_made += bool(item.model_made.keys() - item.scores.keys())
            self.is_curated |= bool(item.steps)
        check(
            not key or not spool or key in columns,
            f"{source.name} has no column `{key}`. Its columns are: {', '.join(columns)}.",
        )
        self.wholes, self.origins, self.requests = np.frombuffer(digests, np.uint64).reshape(-1, 3).T
        self.left = np.arange(len(spool))  # the rows that have no partner yet
        profile, marks = self.profile, {"least": 0, "median": 50, "95th percentile": 95, "most": 100}
        profile.rows, profile.columns = len(spool), dict(columns)
        profile.repeated = len(spool) - len(np.unique(self.wholes))
        profile.characters = {name: float(np.percentile(lengths, mark)) for name, mark in marks.items() if lengths}
        profile.scores = {name: total / scored[name] for name, total in sums.items()}


def _numbered(keys: NDArray[Any]) -> NDArray[Any]:
    """Equal keys are told apart by their order, so that each row gets one partner at most."""
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.uint64)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return keys + ranks


def _paired(first: _Side, second: _Side, by: str) -> NDArray[Any]:
    """`[pairs, 2]`. It takes them from those that are left."""
    keys = (_numbered(getattr(side, by)[side.left]) for side in (first, second))
    _, ours, theirs = np.intersect1d(*keys, return_indices=True)  # type: ignore[call-overload]
    pairs = np.stack([first.left[ours], second.left[theirs]], 1)
    first.left, second.left = np.delete(first.left, ours), np.delete(second.left, theirs)
    return pairs


def _difference(name: str, before: Item, after: Item) -> str:
    old, new = (
        json.dumps(item.row[name], ensure_ascii=False, default=repr) if name in item.row else "nothing"
        for item in (before, after)
    )
    start = next((at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
    start = max(start - _SHOWN // 3, 0)
    old, new = ("..." * bool(start) + each[start : start + _SHOWN] for each in (old, new))
    return f"{name!r} from {old} to {new}"


def compare_sources(sources: tuple[Source, Source], options: CompareOptions) -> Comparison:
    with Spool[Item](None) as ours, Spool[Item](None) as theirs:
        first, second = _Side(sources[0], ours, options.key), _Side(sources[1], theirs, options.key)
        same = len(_paired(first, second, "wholes"))
        ways = ["origins"] * (first.is_curated or second.is_curated) + ["requests"]
        pairs = np.concatenate([_paired(first, second, way) for way in ways])
        columns, changes = Counter[str](), list[str]()
        for at, other in pairs[np.argsort(pairs[:, 0])]:
            before, after = ours[at], theirs[other]
            old, new = ({name: canonical(value) for name, value in each.row.items()} for each in (before, after))
            names = [name for name in old | new if old.get(name) != new.get(name)]
            columns.update(names)
            if names and len(changes) < options.examples:
                changes.append(f"{before.source}: {_difference(names[0], before, after)}")
        examples = {"changed": changes}
        for kind, side in (("removed", first), ("added", second)):
            some = (side.items[at] for at in side.left[: max(options.examples, 0)].tolist())
            examples[kind] = [f"{item.source}: {content_of(item.row).request[:_SHOWN]!r}" for item in some]
        return Comparison(
            first.profile, second.profile, same, len(pairs), len(first.left), len(second.left), dict(columns), examples
        )

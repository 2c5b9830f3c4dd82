"""Choices between answers, kept as the very file that `burnish dpo` trains on."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from burnish.declare import check
from burnish.disk import replacing
from burnish.studio.pairs import Pair
from burnish.studio.tails import as_object

FORMAT_VERSION = 1

_OPENING = b'{"pair_id": '


def _encode_row(row: dict[str, Any]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode() + b"\n"


class _Lines:
    """A file with a row for each pair. Every change is on the disk before it returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ids: dict[str, int | None] = {}  # in order, each with the `label_count` that a skip has
        self._stamp: tuple[int, ...] = ()

    def refresh(self) -> None:
        """Read it again, if something else has changed it."""
        if self._stamp != self._stamped():
            self.ids = {row["pair_id"]: row.get("label_count") for _, row in self._read()}
            self._stamp = self._stamped()

    def add(self, row: dict[str, Any]) -> None:
        line, is_new = _encode_row(row), not self.path.exists()
        with self.path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError(f"The choice was not saved, as there is no room for {self.path}.")
            os.fsync(file)
        if is_new:
            self._sync_folder()
        self.ids[row["pair_id"]], self._stamp = row.get("label_count"), self._stamped()

    def remove(self, pair_id: str) -> dict[str, Any]:
        lines = self._read()
        self._replace([line for line, row in lines if row["pair_id"] != pair_id])
        del self.ids[pair_id]
        self._stamp = self._stamped()
        return next(row for _, row in lines if row["pair_id"] == pair_id)

    def set_label_counts(self, label_counts: dict[str, int]) -> None:
        if label_counts != self.ids:
            rows = (row | {"label_count": label_counts[row["pair_id"]]} for _, row in self._read())
            self._replace(list(map(_encode_row, rows)))
            self.ids, self._stamp = {**label_counts}, self._stamped()

    def _stamped(self) -> tuple[int, ...]:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()

    def _read(self) -> list[tuple[bytes, dict[str, Any]]]:
        data = self.path.read_bytes() if self.path.exists() else b""
        lines, rows = data.splitlines(keepends=True), []
        for number, line in enumerate(lines, 1):
            row = as_object(line)
            is_torn = not row and not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
            if line.strip() and not is_torn:  # by a crash, before its choice was acknowledged
                check(
                    row.keys() >= {"pair_id", "chosen", "rejected"},
                    f"{self.path}, line {number}: this is not one of the studio's labels. Choose another output.",
                )
                is_known = row.get("format_version", FORMAT_VERSION) == FORMAT_VERSION
                check(is_known, f"{self.path}, line {number}: a later version of Burnish wrote this label.")
                rows.append((line.rstrip() + b"\n", row))
        if data and not data.endswith(b"\n"):
            self._replace([line for line, _ in rows])
        return rows

    def _replace(self, lines: list[bytes]) -> None:
        with replacing(self.path) as draft:
            draft.write_bytes(b"".join(lines))
        self._sync_folder()

    def _sync_folder(self) -> None:
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class Labels:
    """Threads and processes may share the file. Of two decisions on a pair, the first stands.

    Skips are in a second file. Each has a `label_count`, the number of labels before it, which orders the two files.
    """

    def __init__(self, path: Path) -> None:
        check(path.suffix == ".jsonl", "The output's name must end in `.jsonl`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.chosen, self.skipped = _Lines(path), _Lines(path.with_name(f".{path.name}.skipped"))
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=30)

    def __contains__(self, pair_id: str) -> bool:
        """As of the last call."""
        return pair_id in self.chosen.ids or pair_id in self.skipped.ids

    def get_decided_ids(self) -> list[str]:
        """Return the ids of the labelled and the skipped pairs, oldest decision first."""
        with self._current():
            positions = self._get_label_counts() | {pair_id: index for index, pair_id in enumerate(self.chosen.ids)}
        return sorted(positions, key=positions.__getitem__)  # stable, so a skip precedes the label of equal position

    def decide(self, pair: Pair, side: int | None) -> bool:
        """`side` is the better answer's, or None to skip the pair. Returns whether it was still open."""
        answers = {"chosen": pair.answers[side or 0], "rejected": pair.answers[1 - (side or 0)]}
        row = {"pair_id": pair.id, **pair.context, **answers, "pair_source": pair.source}
        row |= {"labelled_in": "studio", "format_version": FORMAT_VERSION}
        with self._current():
            if pair.id in self:
                return False
            if None in self.skipped.ids.values():
                self.skipped.set_label_counts(self._get_label_counts())
            if side is None:
                self.skipped.add(row | {"label_count": len(self.chosen.ids)})
            else:
                self.chosen.add(row)
            return True

    def undo(self, pair_id: str) -> Pair | None:
        with self._current():
            if pair_id in self.chosen.ids:
                label_index, label_counts = list(self.chosen.ids).index(pair_id), self._get_label_counts()
                row = self.chosen.remove(pair_id)
                self.skipped.set_label_counts(
                    {skipped_id: count - (count > label_index) for skipped_id, count in label_counts.items()}
                )
            elif pair_id in self.skipped.ids:
                row = self.skipped.remove(pair_id)
            else:
                return None
        return Pair.from_row(row, row.get("pair_source", ""))._replace(id=pair_id)

    def forget_skips(self) -> None:
        with self._current():
            self.skipped.path.unlink(missing_ok=True)

    def _get_label_counts(self) -> dict[str, int]:
        """Version 0.1.0 recorded none. Its skips count as the latest decisions, since undoing a skip loses nothing."""
        total = len(self.chosen.ids)
        return {pair_id: total if count is None else count for pair_id, count in self.skipped.ids.items()}

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self._lock:
            self.chosen.refresh()
            self.skipped.refresh()
            yield

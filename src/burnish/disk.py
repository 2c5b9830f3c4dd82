"""Write files that a kill, a full disk or a second run cannot spoil."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def move_durably(source: Path, target: Path) -> None:
    """Flush `source` before it replaces `target`, so that a power failure leaves one of the two complete."""
    with source.open("rb+") as file:
        os.fsync(file)
    source.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write, which then takes the place of `path` at once. A file has one writer at a time."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        move_durably(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def claimed(lock_file: Path, refusal: str) -> Iterator[None]:
    """Raises `refusal` if another holds the lock. The system frees it when its holder dies."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        raise ValueError(refusal) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                lock_file.unlink()

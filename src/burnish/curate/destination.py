"""New files that appear whole or not at all, and never in place of another."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from burnish.declare import check
from burnish.disk import claimed, replace_text

REPLIES = "replies.sqlite"  # the one thing in a working folder that is worth keeping after a failure
_MOVING = "moving"


def working_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.partial")


def check_new(paths: Sequence[Path], inputs: Iterable[Path] = ()) -> None:
    """The first is the output, and the others go with it."""
    resolved = [path.resolve() for path in paths]
    check(len(set(resolved)) == len(paths), f"{paths[0]} is named for two things. Give each a file of its own.")
    for given in (each for each in inputs if each.exists()):
        for path, place in zip(paths, resolved, strict=True):
            check(not place.is_relative_to(given.resolve()), f"{path} would change the input, {given}. Choose another.")
    # A run that was killed between moving its files has left its own.
    left = working_folder(paths[0]) / _MOVING
    own = left.read_text(encoding="utf-8").splitlines() if left.exists() else []
    for path, place in zip(paths, resolved, strict=True):
        if os.path.lexists(path) and (path is paths[0] or str(place) not in own):
            raise FileExistsError(f"{path} exists already, and is never replaced. Choose another name, or remove it.")


@contextmanager
def drafting(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields where to write each. Unless it raises, those that were written move into place, the first last."""
    folder = working_folder(paths[0])
    drafts = [folder / f"draft{number}{''.join(path.suffixes[-2:])}" for number, path in enumerate(paths)]
    is_done = False
    with claimed(folder / "lock", f"Another command is writing {paths[0]}."):
        try:
            check_new(paths)
            for draft in drafts:
                draft.unlink(missing_ok=True)
            yield drafts
            check_new(paths)
            replace_text(folder / _MOVING, "\n".join(str(path.resolve()) for path in paths[1:]))
            for draft, path in reversed([*zip(drafts, paths, strict=True)]):
                path.unlink(missing_ok=True)  # only a killed run's own can be there
                if draft.exists():
                    _move(draft, path)
            is_done = True
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            if is_done or not ((folder / REPLIES).exists() or (folder / _MOVING).exists()):
                shutil.rmtree(folder, ignore_errors=True)


def _move(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(draft, path)

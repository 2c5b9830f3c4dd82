"""Directory trees as dictionaries, and a simulated kill at any change to the file system."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest


class Killed(BaseException):
    pass


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_files(root):
    """Without manifests, locks and their temporary files."""
    paths = (path for path in Path(root).rglob("*") if path.is_file() and "_burnish." not in path.name)
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths if path.suffix != ".lock"}


@contextmanager
def kill_after(change_count):
    """After that many changes every further one raises `Killed`, so cleanup code has no effect either."""
    remaining = [change_count]

    def limit(function):
        def call(*arguments, **options):
            remaining[0] -= 1
            if remaining[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, limit(getattr(os, name)))
        yield

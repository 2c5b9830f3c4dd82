"""The record of which files in a directory Burnish wrote."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import BaseFileLock, FileLock

from burnish import disk
from burnish.declare import check

FORMAT_VERSION = 2  # directories of format 1 have no manifest
MANIFEST_NAME = "_burnish.json"  # `push_to_hub` skips names that begin with an underscore
WRITE_LOCK_NAME = "_burnish.lock"
_MAX_DIGEST_BYTES = 2**20


def create_write_lock(root: Path) -> BaseFileLock:
    """The lock that is held briefly to change a file that several processes share. It is not reentrant."""
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / WRITE_LOCK_NAME)


def is_within(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}/")


def compute_digest(path: Path) -> str | None:
    """None for a file that is missing or large."""
    is_small = path.is_file() and path.stat().st_size <= _MAX_DIGEST_BYTES
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if is_small else None


def list_files(root: Path, name: str) -> list[str]:
    """The files at or beneath `name`, relative to `root`. Symbolic links count as files and are not followed."""
    path = root / name
    if path.is_symlink() or not path.is_dir():
        return [name] if os.path.lexists(path) else []
    return [file for child in sorted(path.iterdir()) for file in list_files(root, str(PurePosixPath(name, child.name)))]


@dataclass
class Manifest:
    """One component's entries. Names are POSIX paths relative to the run directory."""

    kind: str | None = None
    files: set[str] = field(default_factory=set)
    directories: set[str] = field(default_factory=set)
    # Of small published files, to detect that the user has edited or replaced one.
    digests: dict[str, str] = field(default_factory=dict)
    # Directories that are being written. Everything in one is owned, except the listed files that were there before.
    open_directories: dict[str, list[str]] = field(default_factory=dict)
    # The `target`, and the names to `move` and to `copy`, of an archive operation that has not finished.
    pending_archive: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Manifest":
        manifest = cls(**{**stored, "files": set(stored["files"]), "directories": set(stored["directories"])})
        for name in map(PurePosixPath, manifest._iterate_names()):
            is_inside = bool(name.parts) and not name.is_absolute() and ".." not in name.parts
            check(is_inside, f"the entry {str(name)!r} is not inside the directory")
        return manifest

    def _iterate_names(self) -> Iterator[str]:
        yield from (*self.files, *self.directories, *self.open_directories)
        if archive := self.pending_archive:
            yield from (archive["target"], *archive["move"], *archive["copy"])

    def owns(self, name: str) -> bool:
        if name in self.files or name in self.directories:
            return True
        return any(is_within(name, parent) and name not in foreign for parent, foreign in self.open_directories.items())

    def list_owned_files(self, root: Path) -> list[str]:
        unrecorded = (name for parent in self.open_directories for name in list_files(root, parent) if self.owns(name))
        return sorted({name for name in self.files if os.path.lexists(root / name)}.union(unrecorded))

    def close_directory(self, root: Path, name: str) -> None:
        if name in self.open_directories:
            self.files.update(filter(self.owns, list_files(root, name)))
            del self.open_directories[name]


def read_manifests(root: Path) -> dict[str, Manifest]:
    """Each component's entries, in the order in which the components first wrote to `root`."""
    path = root / MANIFEST_NAME
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            return {component: Manifest.from_json(entries) for component, entries in stored["components"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a valid manifest: {error}. Remove it, or choose another `output_dir`."
        ) from None
    raise ValueError(
        f"{root} was written by a newer Burnish: its `format_version` is {stored['format_version']}, "
        f"and this version reads up to {FORMAT_VERSION}. Upgrade Burnish."
    )


def write_manifests(root: Path, manifests: Mapping[str, Manifest]) -> None:
    components = {component: asdict(manifest) for component, manifest in manifests.items()}
    stored = {"format_version": FORMAT_VERSION, "components": components}
    disk.replace_text(root / MANIFEST_NAME, json.dumps(stored, indent=1, default=sorted) + "\n")

"""A run's output directory, in which Burnish deletes, overwrites and archives only what it wrote."""

import filecmp
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import count
from pathlib import Path, PurePosixPath

from burnish import disk
from burnish.declare import check
from burnish.runs.format1 import INFERENCE_FUNCTIONS
from burnish.runs.manifest import (
    Manifest,
    compute_digest,
    create_write_lock,
    is_within,
    list_files,
    read_manifests,
    write_manifests,
)

logger = logging.getLogger(__name__)

STAGING_NAME = "_burnish-staging"
_MAX_LISTED_NAMES = 5


class OverwriteError(ValueError):
    """A run would overwrite a file that it did not write."""


def read_kind(path: str | Path) -> str | None:
    """The run's kind: a trainer's method in lower case, `run`, `control` or `skills`. None if it is unknown."""
    manifests = read_manifests(Path(path)).values() or (infer(Path(path)) for infer in INFERENCE_FUNCTIONS.values())
    return next((manifest.kind for manifest in manifests if manifest.kind), None)


class RunDirectory:
    """The files of one component (`trainer`, `cluster`, `weights`, `control` or `skills`) in a directory.

    Names are POSIX paths relative to `path`. A name enters the manifest before its file is written and leaves it after
    the file is gone, so a kill never leaves an unowned file. The constructor and the queries write nothing. Of several
    ranks, only the one that saves calls the other methods.
    """

    def __init__(self, path: str | Path, component: str) -> None:
        self.path = Path(path)
        self.component = component

    # Queries

    def read_manifest(self) -> Manifest:
        return read_manifests(self.path).get(self.component) or INFERENCE_FUNCTIONS[self.component](self.path)

    def list_owned_files(self) -> list[str]:
        return self.read_manifest().list_owned_files(self.path)

    def find_conflicts(self, patterns: Iterable[str]) -> list[str]:
        """The existing paths that match a glob pattern and that this component did not write."""
        manifest = self.read_manifest()
        names = {path.relative_to(self.path).as_posix() for pattern in patterns for path in self.path.glob(pattern)}
        return sorted(name for name in names if not manifest.owns(name))

    def check_outputs(self, patterns: Iterable[str]) -> None:
        """Raise `OverwriteError` if writing the paths that match the glob patterns could overwrite an unowned one."""
        check(self.path.is_dir() or not self.path.exists(), f"`output_dir` is {self.path}, which is not a directory.")
        self.raise_if_conflicts(self.find_conflicts(patterns))

    def raise_if_conflicts(self, names: Collection[str], advice: str = "") -> None:
        if names:
            listed = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
            if len(names) > _MAX_LISTED_NAMES:
                listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
            raise OverwriteError(
                f"{self.path} contains files that this run did not write and could overwrite: {listed}. "
                + (advice or "Choose another `output_dir`, or move them.")
            )

    # Changes

    @contextmanager
    def lock(self, role: str = "training") -> Iterator[None]:
        """Exclude other runs in the same role, and finish an archive operation that a kill interrupted."""
        message = f"Another run is {role} in {self.path}. Wait for it, or choose another `output_dir`."
        with disk.claimed(self.path / f"_{role}.lock", message):
            if self.read_manifest().pending_archive:
                self._finish_archive()
            yield

    @contextmanager
    def _edit_manifest(self) -> Iterator[Manifest]:
        with create_write_lock(self.path):
            manifests = read_manifests(self.path)
            previous = deepcopy(manifests)
            if self.component not in manifests:
                manifests[self.component] = self.read_manifest()
            yield manifests[self.component]
            if manifests != previous:
                write_manifests(self.path, manifests)

    def set_kind(self, kind: str) -> None:
        with self._edit_manifest() as manifest:
            manifest.kind = kind

    def reserve(self, *names: str) -> None:
        """Take ownership of files before writing them. Raises `OverwriteError` if one exists and is not owned."""
        with self._edit_manifest() as manifest:
            unowned = [name for name in names if not manifest.owns(name)]
            self.raise_if_conflicts([name for name in unowned if os.path.lexists(self.path / name)])
            manifest.files.update(names)
            manifest.digests = {name: digest for name, digest in manifest.digests.items() if name not in names}

    def open_directory(self, name: str) -> Path:
        """Take ownership of all that appears beneath `name` until `close_directory`. It does not create `name`.

        Files that are there already and are not owned stay so. The caller checks that it will not overwrite them.
        """
        with self._edit_manifest() as manifest:
            unowned = [file for file in list_files(self.path, name) if not manifest.owns(file)]
            self.raise_if_conflicts({name}.intersection(unowned))  # it is a file or a link
            manifest.directories.add(name)
            manifest.open_directories[name] = unowned
        return self.path / name

    def close_directory(self, *names: str) -> None:
        """Record the files beneath the directories. Files that appear there later are the user's."""
        with self._edit_manifest() as manifest:
            for name in names:
                manifest.close_directory(self.path, name)

    def remove(self, *names: str) -> None:
        """Delete the owned files at or beneath `names`, and the directories that this leaves empty."""
        if names:
            with self._edit_manifest() as manifest:
                files = self._select_files(manifest, names)
                for file in files:
                    (self.path / file).unlink(missing_ok=True)
                self._forget(manifest, names, files)

    def _select_files(self, manifest: Manifest, names: Collection[str]) -> list[str]:
        files = manifest.list_owned_files(self.path)
        return [file for file in files if any(is_within(file, name) for name in names)]

    def _forget(self, manifest: Manifest, names: Collection[str], removed_files: Iterable[str]) -> None:
        def is_selected(entry: str) -> bool:
            return any(is_within(entry, name) for name in names)

        parents = {str(parent) for file in removed_files for parent in PurePosixPath(file).parents}
        for directory in sorted(filter(is_selected, parents | manifest.directories), reverse=True):
            with suppress(OSError):  # it holds a user's file
                (self.path / directory).rmdir()
        manifest.files = {file for file in manifest.files if not is_selected(file)}
        manifest.digests = {name: digest for name, digest in manifest.digests.items() if name in manifest.files}
        manifest.directories = {it for it in manifest.directories if not is_selected(it) or (self.path / it).is_dir()}
        for name in list(filter(is_selected, manifest.open_directories)):
            del manifest.open_directories[name]

    def _choose_name(self, prefix: str) -> str:
        return next(name for index in count(1) if not os.path.lexists(self.path / (name := f"{prefix}-{index}")))

    def archive(self, move: Collection[str], copy: Collection[str] = ()) -> Path:
        """Move the owned files at or beneath `move` to a new `_earlier-N`, and copy the files in `copy` there."""
        with self._edit_manifest() as manifest:
            target = self._choose_name("_earlier")
            manifest.pending_archive = {"target": target, "move": sorted(move), "copy": sorted(copy)}
        self._finish_archive()
        return self.path / target

    def _finish_archive(self) -> None:
        """Idempotent, so that it can be repeated after a kill."""
        with self._edit_manifest() as manifest:
            assert manifest.pending_archive is not None
            move, copy = manifest.pending_archive["move"], manifest.pending_archive["copy"]
            target = self.path / manifest.pending_archive["target"]
            target.mkdir(exist_ok=True)
            files = self._select_files(manifest, move)
            if not read_manifests(target):
                directories = {it for it in manifest.directories if any(is_within(file, it) for file in files)}
                archived = Manifest(manifest.kind, {*files, *filter(manifest.owns, copy)}, directories)
                write_manifests(target, {self.component: archived})
            for file in (*copy, *files):
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                if file not in copy:
                    shutil.move(self.path / file, target / file)
                elif (self.path / file).is_file():
                    shutil.copy2(self.path / file, target / file)
            self._forget(manifest, move, [*files, *read_manifests(target)[self.component].files])
            manifest.pending_archive = None

    def begin_staging(self) -> Path:
        """An empty directory, for a library that chooses its own file names. `publish_staged` moves them into place."""
        staging = self.path / STAGING_NAME
        self.discard_staged()
        staging.mkdir(parents=True)
        return staging

    def publish_staged(self, optional: Collection[str] = ()) -> list[str]:
        """Move the staged files into the directory, and return their names.

        An unowned file is left as it is if the staged one is identical or `optional`. Any other conflict raises
        `OverwriteError` before a file is moved, and the staged files are then kept in `_unsaved-N`.
        """
        staging, manifest = self.path / STAGING_NAME, self.read_manifest()
        staged = list_files(staging, ".")
        unowned = {name for name in staged if os.path.lexists(self.path / name) and not manifest.owns(name)}
        identical = filecmp.cmpfiles(staging, self.path, unowned, shallow=False)[0]
        if conflicts := unowned.difference(identical, optional):
            self.raise_if_conflicts(conflicts, f"They are unchanged, and the new files are in {self.keep_staged()}.")
        published = [name for name in staged if name not in unowned]
        self._back_up_edited_files(manifest, published)
        self.reserve(*published)
        for name in published:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            disk.move_durably(staging / name, self.path / name)
        with self._edit_manifest() as manifest:
            manifest.digests |= {name: digest for name in published if (digest := compute_digest(self.path / name))}
        self.discard_staged()
        return published

    def _back_up_edited_files(self, manifest: Manifest, names: Collection[str]) -> None:
        edited = [
            name
            for name, digest in manifest.digests.items()
            if name in names
            and (self.path / name).is_file()
            and compute_digest(self.path / name) not in (digest, compute_digest(self.path / STAGING_NAME / name))
        ]
        if edited:
            logger.warning("Replacing the edited %s. A copy is in %s.", ", ".join(edited), self.archive((), edited))

    def discard_staged(self) -> None:
        """Like the manifest's, the staging directory's name is reserved for Burnish, so it needs no entry."""
        shutil.rmtree(self.path / STAGING_NAME, ignore_errors=True)

    def keep_staged(self) -> Path:
        """Rename staged files that cannot be published to a new `_unsaved-N`, which is then the user's."""
        return (self.path / STAGING_NAME).rename(self.path / self._choose_name("_unsaved"))

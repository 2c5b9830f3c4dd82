"""An agent's folder: a run of `burnish.control` for each learned part, and what each was trained against."""

import hashlib
import importlib
import itertools
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from burnish import disk
from burnish.declare import check
from burnish.runs import outputs
from burnish.runs.directory import RunDirectory
from burnish.runs.manifest import MANIFEST_NAME, WRITE_LOCK_NAME, list_files

FORMAT_VERSION = 1
# What a run directory has besides the files in its manifest.
_UNLISTED_ENTRIES = ("kept", "tensorboard", "wandb", MANIFEST_NAME, WRITE_LOCK_NAME)


def _storage() -> Any:
    """Imported on use, since an exported agent runs without safetensors."""
    return importlib.import_module("burnish.control.storage")


def get_directory(path: Path) -> RunDirectory:
    return RunDirectory(path, "skills")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    is_ours = isinstance(record, dict) and isinstance(record.get("format_version"), int)
    check(
        not is_ours or record["format_version"] <= FORMAT_VERSION,
        f"{path} is from a newer Burnish. Upgrade to read it.",
    )
    check(is_ours and record.keys() >= set(keys), f"{path} was not written by `burnish.skills`.")
    return record


def write_json(path: Path, record: Mapping[str, Any], indent: int | None = 2) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=indent, allow_nan=False)
    disk.replace_text(path, text + "\n")


class Source(NamedTuple):
    """Where a skill's policy is: a run, and which of its policies."""

    folder: Path
    position: int

    @property
    def exists(self) -> bool:
        return (self.folder / _storage().CHECKPOINT).is_file()

    def digest(self) -> str:
        arrays = _storage().part_of(_storage().read_arrays(self.folder, replay=False), f"learner{self.position}")
        weights = [array.tobytes() for name, array in sorted(arrays.items()) if name.startswith("policy.")]
        assert weights
        return hashlib.sha256(b"".join(weights)).hexdigest()[:16]


class Ledger:
    """A lesson trains one skill or selector, or the members of a team. Its entry has:

    - `trains`: the skills in its run, in order;
    - `kept`: members that stayed frozen in it, each with its position in a copy of the run that trained it;
    - `basis`: fingerprints of all that it was trained against.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._index = folder, folder / outputs.SKILLS_RECORD
        self._directory = get_directory(folder)
        record = read_json(self._index, "spaces", "lessons") if self._index.exists() else {}
        self.spaces: dict[str, Any] | None = record.get("spaces")  # the simulator's
        self.lessons: dict[str, Any] = record.get("lessons", {})

    def run(self, lesson: str) -> Path:
        return self.folder / "skills" / lesson

    def source(self, lesson: str, skill: str) -> Source | None:
        entry = self.lessons.get(lesson, {"trains": (), "kept": ()})
        if skill in entry["kept"]:
            return Source(self.run(lesson) / "kept" / skill, entry["kept"][skill])
        return Source(self.run(lesson), entry["trains"].index(skill)) if skill in entry["trains"] else None

    def steps(self, lesson: str) -> int:
        return _storage().read_record(self.run(lesson))["steps"]

    def check_free(self, lesson: str) -> None:
        """For a lesson with no entry. A run that has taken no step was killed before it got one."""
        if not Source(self.run(lesson), 0).exists or self.steps(lesson):
            _storage().check_free(self.run(lesson), None)

    def check_outputs(self, lesson: str) -> None:
        """Raise `OverwriteError` if training would overwrite a user's file."""
        _storage().get_directory(self.run(lesson)).check_outputs((*outputs.CONTROL_OUTPUTS, *outputs.REPORT_OUTPUTS))

    def note(self, lesson: str, **entry: Any) -> None:
        self.lessons[lesson] = self.lessons.get(lesson, {}) | entry
        self._directory.reserve(outputs.SKILLS_RECORD)
        self._directory.set_kind("skills")
        write_json(self._index, {"spaces": self.spaces, "lessons": self.lessons})

    def set_aside(self, lesson: str, keep: Sequence[str]) -> dict[str, int]:
        """Move its run to `replaced`, and leave copies of the policies in `keep`. Returns the new entry's `kept`."""
        run, sources = self.run(lesson), {skill: self.source(lesson, skill) for skill in keep}
        if run.exists():
            places = (self.folder / "replaced" / f"{lesson}.{number}" for number in itertools.count(1))
            old = next(place for place in places if not place.exists())
            old.parent.mkdir(exist_ok=True)
            run.rename(old)
            _restore_user_files(old, run)
        kept = {}
        for skill, source in sources.items():
            assert source is not None
            (run / "kept" / skill).mkdir(parents=True)
            shutil.copy(old / source.folder.relative_to(run) / _storage().CHECKPOINT, run / "kept" / skill)
            kept[skill] = source.position
        return kept


def _restore_user_files(archive: Path, run: Path) -> None:
    """The whole directory was renamed, as that is atomic. Files that training did not write go back."""
    manifest = _storage().get_directory(archive).read_manifest()
    for name in list_files(archive, "."):
        if not manifest.owns(name) and name.partition("/")[0] not in _UNLISTED_ENTRIES:
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            (archive / name).rename(run / name)

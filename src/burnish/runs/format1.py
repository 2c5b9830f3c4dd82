"""Infer the manifest of a format 1 directory, which has none, from the contents of its files."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from burnish.runs import outputs
from burnish.runs.manifest import Manifest, list_files

_SAVED_FILES = (
    *("*.safetensors", "*.pt", "*.pth", "*.distcp", "*.jinja", "*_state.json", "logged_completions.json", "*fsdp*"),
    *("latest", "zero_to_fp32.py", "*/adapter_config.json", outputs.MODEL_CARD),
    *outputs.MODEL_OUTPUTS,
    *outputs.TOKENIZER_OUTPUTS,
)


def _read_object(path: Path, first_line: bool = False) -> dict[str, Any]:
    with suppress(OSError, ValueError), path.open("rb") as file:
        value = json.loads(file.readline() if first_line else file.read())
        return value if isinstance(value, dict) else {}
    return {}


def _is_empty(path: Path) -> bool:
    return path.is_file() and path.stat().st_size == 0


def _add_files(manifest: Manifest, root: Path, patterns: Iterable[str]) -> None:
    manifest.files.update(path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern))


def _add_directory(manifest: Manifest, root: Path, name: str) -> None:
    manifest.directories.add(name)
    manifest.files.update(f"{name}/{file}" for file in _list_saved_files(root / name))


def _list_saved_files(directory: Path) -> list[str]:
    return [file for file in list_files(directory, ".") if outputs.matches_any(file, _SAVED_FILES)]


def _infer_trainer(root: Path) -> Manifest:
    manifest = Manifest()
    for state in root.glob("checkpoint-*/burnish_state.json"):
        if outputs.get_checkpoint_step(state.parent.name) is not None:
            _add_directory(manifest, root, state.parent.name)
    has_model = "max_tokens_per_pack" in _read_object(root / "training_args.json")
    if has_model:
        is_adapter = (root / "adapter_config.json").exists()  # a full model beside it is then the user's
        model = outputs.ADAPTER_OUTPUTS if is_adapter else outputs.FULL_MODEL_OUTPUTS
        _add_files(manifest, root, (*model, *outputs.TOKENIZER_OUTPUTS, "training_args.json"))
    log = root / outputs.TRAINER_LOG
    entry = _read_object(log, first_line=True)
    has_log = {"method", "max_steps"} <= entry.keys()
    if has_log or manifest.files or _is_empty(log):
        manifest.kind = str(entry["method"]).lower() if has_log else None
        results = [f"{split}_results.json" for split in ("all", "train", "eval", "test")]
        _add_files(manifest, root, (*outputs.TRAINING_OUTPUTS, outputs.TRAINER_STATE, *results))
        with suppress(OSError):
            if b"<!-- Written by Burnish." in (root / outputs.MODEL_CARD).read_bytes():
                manifest.files.add(outputs.MODEL_CARD)
        if "transformers_version" in _read_object(root / "bema/config.json") or any(root.glob("bema/adapter_model.*")):
            _add_directory(manifest, root, "bema")
    return manifest


def _read_cluster_record(root: Path) -> dict[str, Any]:
    record = _read_object(root / outputs.RUN_RECORD)
    return record if record.get("format_version") == 1 and {"id", "trained", "finished"} <= record.keys() else {}


def _infer_cluster(root: Path) -> Manifest:
    manifest = Manifest()
    if record := _read_cluster_record(root):
        manifest.kind = "run"
        _add_files(manifest, root, outputs.CLUSTER_OUTPUTS)
        manifest.files.update(name for name in outputs.CLUSTER_OUTPUTS if name.startswith("buffer.sqlite"))
        _add_files(
            manifest, root, [f"{stage}/{name}" for stage in record["finished"] for name in outputs.DATA_STAGE_OUTPUTS]
        )
    return manifest


def _infer_weights(root: Path) -> Manifest:
    manifest = Manifest()
    if _read_cluster_record(root.parent) or _read_cluster_record(root.parent.parent):
        for directory in root.glob("*"):
            files = list_files(directory, ".")
            has_only_buckets = "0.safetensors" in files and all(re.fullmatch(r"\d+\.safetensors", it) for it in files)
            if has_only_buckets and re.fullmatch(r"\d+-\d+|unfinished", directory.name):
                _add_directory(manifest, root, directory.name)
    return manifest


def _infer_control(root: Path) -> Manifest:
    manifest = Manifest()
    with suppress(OSError), (root / outputs.AGENT_CHECKPOINT).open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        if b'"burnish.control"' in file.read(min(header_size, 2**24)):
            manifest.kind = "control"
            _add_files(manifest, root, outputs.AGENT_OUTPUTS)
            metrics = root / outputs.METRICS
            if "steps_per_second" in _read_object(metrics, first_line=True) or _is_empty(metrics):
                _add_files(manifest, root, (outputs.METRICS, outputs.CURVE))
            _add_files(manifest, root, ["play.gif"])
            for graph in root.glob("policy*.onnx"):
                manifest.files.update([graph.name] if b"burnish.control" in graph.read_bytes() else [])
            if {"format_version", "scenarios"} <= _read_object(root / outputs.REPORT_OUTPUTS[0]).keys():
                _add_files(manifest, root, outputs.REPORT_OUTPUTS)
    return manifest


def _infer_skills(root: Path) -> Manifest:
    is_record = {"format_version", "spaces"} <= _read_object(root / outputs.SKILLS_RECORD).keys()
    return Manifest("skills", {outputs.SKILLS_RECORD}) if is_record else Manifest()


# The cluster comes before the trainer, which it may run in the same directory.
INFERENCE_FUNCTIONS: dict[str, Callable[[Path], Manifest]] = {
    "cluster": _infer_cluster,
    "weights": _infer_weights,
    "skills": _infer_skills,
    "control": _infer_control,
    "trainer": _infer_trainer,
}

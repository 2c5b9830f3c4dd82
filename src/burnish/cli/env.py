"""`burnish env`."""

import os
import platform
from collections.abc import Sequence
from importlib import metadata

import torch
from packaging.requirements import Requirement

from burnish.models.memory import free_bytes


def run(command: str, arguments: Sequence[str]) -> None:
    facts = {
        "burnish": metadata.version("burnish"),
        "Python": platform.python_version(),
        "platform": platform.platform(),
    }
    for requirement in map(Requirement, metadata.requires("burnish") or []):
        facts.setdefault(requirement.name, _installed(requirement))
    free = free_bytes(torch.device("cpu")) / 2**30
    facts["CPU"] = f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, {free:.1f} GiB free"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    facts["GPUs"] = ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus) or "none"
    print("\n".join(f"- {name}: {value}" for name, value in facts.items()))


def _installed(requirement: Requirement) -> str:
    try:
        version = metadata.version(requirement.name)
    except metadata.PackageNotFoundError:
        return "not installed"
    supported = requirement.specifier.contains(version, prereleases=True)
    return version if supported else f"{version} (Burnish needs {requirement.specifier})"

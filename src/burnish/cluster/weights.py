"""Send the weights that train, and only those, from the trainer to the explorers, a bucket at a time."""

import datetime
import json
import os
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn

from burnish.cluster.hosts import Shared
from burnish.declare import check
from burnish.models.loading import load_model
from burnish.models.sharding import is_split, named_weights, read_whole
from burnish.runs.directory import RunDirectory
from burnish.runs.manifest import is_within

Bucket = dict[str, Tensor]

_ALIGNMENT = 8  # bytes, so that a tensor of any type can be viewed in place
_KEPT_VERSIONS = 2  # an explorer may still be reading the one before the latest
_COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=2)


def trained_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in named_weights(model).items() if weight.requires_grad}


def buckets_of(model: nn.Module, size: float) -> Iterator[Bucket]:
    """Every rank must run through all of them. They may be views of the weights, so use them before the next step."""
    bucket, filled = {}, 0
    for name, weight in trained_weights(model).items():
        bucket[name] = read_whole(weight) if is_split(weight) else weight.detach().contiguous()
        filled += bucket[name].nbytes
        if filled >= size:
            yield bucket
            bucket, filled = {}, 0
    if bucket:
        yield bucket


@torch.no_grad()
def write_weights(model: nn.Module, buckets: Iterable[Bucket]) -> None:
    missing = trained_weights(model)
    for name, value in (entry for bucket in buckets for entry in bucket.items()):
        check(
            name in missing and missing[name].shape == value.shape, f"The explorer's model has no weight like {name}."
        )
        missing.pop(name).copy_(value)
    check(not missing, f"The weights that the explorer got lack {next(iter(missing), None)}.")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)


def _flattened(bucket: Bucket) -> Tensor:
    """As bytes: the header's length, the header, and each tensor."""
    header = json.dumps([(name, str(each.dtype), each.shape) for name, each in bucket.items()]).encode()
    device = next(iter(bucket.values())).device
    opening = [torch.tensor([len(header)]), torch.frombuffer(bytearray(header), dtype=torch.uint8)]
    parts = [_bytes(each.to(device)) for each in (*opening, *bucket.values())]
    return torch.cat([each for part in parts for each in (part, part.new_zeros(-len(part) % _ALIGNMENT))])


def _unflattened(flat: Tensor) -> Bucket:
    def take(size: int) -> Tensor:
        nonlocal flat
        part, flat = flat[:size], flat[size + -size % _ALIGNMENT :]
        return part

    bucket = {}
    for name, kind, shape in json.loads(take(int(take(8).view(torch.int64))).numpy().tobytes()):
        dtype = getattr(torch, kind.removeprefix("torch."))
        bucket[name] = take(int(np.prod(shape)) * dtype.itemsize).view(dtype).view(shape)
    return bucket


@dataclass(frozen=True)
class Source(ABC):
    """Where an explorer finds the weights of one version."""

    version: int

    @abstractmethod
    def fetch(self, device: torch.device) -> list[Bucket]:
        """Into memory of the host, while the old weights are still in use. Raises `OSError` if they are gone."""


@dataclass(frozen=True)
class Parcel(Source):
    @abstractmethod
    def send(self, buckets: Iterator[Bucket], device: torch.device) -> "Parcel":
        """On the trainer's first rank. Returns what explorers can fetch from."""


@dataclass(frozen=True)
class InObjectStore(Parcel):
    stored: tuple[Shared, ...] = ()

    def send(self, buckets: Iterator[Bucket], device: torch.device) -> Parcel:
        # Ray copies NumPy's arrays once, and maps them for every reader on a node. NumPy has no bfloat16.
        arrays = (
            {name: (_bytes(each).cpu().numpy(), each.dtype, each.shape) for name, each in bucket.items()}
            for bucket in buckets
        )
        return replace(self, stored=tuple(map(Shared, arrays)))

    def fetch(self, device: torch.device) -> list[Bucket]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
            return [
                {
                    name: torch.from_numpy(array).view(dtype).view(shape)
                    for name, (array, dtype, shape) in each.get().items()
                }
                for each in self.stored
            ]


@dataclass(frozen=True)
class InFiles(Parcel):
    """A folder named `NUMBER-VERSION`. The version falls if the trainer resumes, but the number only grows."""

    folder: Path
    number: int = 0

    @classmethod
    def published(cls, folder: Path) -> list["InFiles"]:
        """Oldest first."""
        manifest = RunDirectory(folder, "weights").read_manifest()
        complete = {name.partition("/")[0] for name in manifest.files}
        matches = filter(None, (re.fullmatch(r"(\d+)-(\d+)", name) for name in complete))
        return sorted((cls(int(match[2]), folder, int(match[1])) for match in matches), key=lambda it: it.number)

    @classmethod
    def latest(cls, folder: Path) -> "InFiles | None":
        return next(reversed(cls.published(folder)), None)

    @property
    def _name(self) -> str:
        return f"{self.number}-{self.version}"

    def send(self, buckets: Iterator[Bucket], device: torch.device) -> Parcel:
        directory, earlier = RunDirectory(self.folder, "weights"), self.published(self.folder)
        candidates = (replace(self, number=number) for number in count(earlier[-1].number + 1 if earlier else 0))
        sent = next(candidate for candidate in candidates if not os.path.lexists(self.folder / candidate._name))
        path = directory.open_directory(sent._name)
        try:
            path.mkdir()
            for index, bucket in enumerate(buckets):
                save_file(bucket, path / f"{index}.safetensors")
        except SafetensorError as error:
            directory.remove(sent._name)
            raise OSError(f"Weights could not be written in {self.folder}. Is the disk full? {error}") from error
        directory.close_directory(sent._name)  # which publishes it
        retained = {version._name for version in [*earlier, sent][-_KEPT_VERSIONS:]}
        directory.remove(*directory.read_manifest().directories - retained)
        return sent

    def fetch(self, device: torch.device) -> list[Bucket]:
        """Raises `FileNotFoundError` if newer versions have replaced it, even in part."""
        files = RunDirectory(self.folder, "weights").read_manifest().files
        if not (names := [name for name in files if is_within(name, self._name)]):
            raise FileNotFoundError(f"{self.folder / self._name} has been replaced by newer weights.")
        return [load_file(self.folder / name) for name in names]


@dataclass(frozen=True)
class InBroadcast(Parcel):
    """Explorers fetch while it is sent. The members find each other through `meeting`, a file that is new for each
    group. The sender has rank 0."""

    meeting: Path
    members: int
    on_gpus: bool
    rank: int = 0

    _groups: ClassVar[dict[int, tuple[Path, Any]]] = {}  # by rank, the latest that this process joined

    def _broadcast(self, tensor: Tensor) -> Tensor:
        try:
            if self._groups.get(self.rank, (None,))[0] != self.meeting:
                store = distributed.FileStore(str(self.meeting), self.members)  # type: ignore[attr-defined]
                store.set_timeout(_COLLECTIVE_TIMEOUT)
                kind: Any = getattr(distributed, "ProcessGroupNCCL" if self.on_gpus else "ProcessGroupGloo")
                self._groups[self.rank] = self.meeting, kind(store, self.rank, self.members, _COLLECTIVE_TIMEOUT)
            self._groups[self.rank][1].broadcast(tensor, 0).wait()
        except RuntimeError as error:
            self._groups.pop(self.rank, None)
            raise ConnectionError(f"The broadcast of weights broke off: {error}") from error
        return tensor

    def send(self, buckets: Iterator[Bucket], device: torch.device) -> Parcel:
        device = device if self.on_gpus else torch.device("cpu")
        for flat in map(_flattened, buckets):
            self._broadcast(torch.tensor([len(flat)], device=device))
            self._broadcast(flat.to(device))
        self._broadcast(torch.tensor([0], device=device))
        return self

    def fetch(self, device: torch.device) -> list[Bucket]:
        device, buckets = device if self.on_gpus else torch.device("cpu"), []
        while size := int(self._broadcast(torch.tensor([0], device=device))):
            buckets.append(_unflattened(self._broadcast(torch.empty(size, dtype=torch.uint8, device=device)).cpu()))
        return buckets


@dataclass(frozen=True)
class InSavedModel(Source):
    folder: Path

    def fetch(self, device: torch.device) -> list[Bucket]:
        return [dict(trained_weights(load_model(str(self.folder), dtype="auto")))]

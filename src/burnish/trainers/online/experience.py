"""Episodes that wait to be trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from itertools import accumulate, groupby, pairwise, starmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from burnish.data.sample import IGNORE, Floats, Images, Sample
from burnish.declare import check
from burnish.models.scores import Scores
from burnish.rollout.episode import Episode
from burnish.trainers.objective import Extreme, Metrics, Objective

UNSCORED = Sample(np.zeros(1, dtype=np.int64), np.full(1, IGNORE))  # no pack takes it


@dataclass(eq=False)
class Experience:
    """The arrays have a value for each scored token, sample after sample, which is NaN where it is not known."""

    samples: Sequence[Sample]  # one for each of the episode's branches
    version: int  # the step whose weights sampled it
    sampling_logps: Floats  # where they may differ from `old_logps`
    entropies: Floats
    old_logps: Floats  # what the training pass would have given with those weights
    reference_logps: Floats
    advantage: float = 0.0

    @classmethod
    def of(cls, episode: Episode, version: int, *, masked: bool, foreign: bool, exact: bool) -> "Experience":
        """A `foreign` sampler is not the model in training. An `exact` one has the training pass's log-probs."""
        kept = [] if masked else episode.sequences
        logps, entropies = (
            np.concatenate([episode.logps[:0], *(getattr(each, name) for each in kept)])
            for name in ("logps", "entropies")
        )
        unknown = np.full_like(logps, np.nan)
        sampling_logps, old_logps = logps if foreign else unknown, logps if exact and not foreign else unknown
        return cls(
            [each.sample() for each in kept] or [UNSCORED], version, sampling_logps, entropies, old_logps, unknown
        )


def samples_of(experiences: Sequence[Experience]) -> list[Sample]:
    return [sample for each in experiences for sample in each.samples]


def by_experience(values: Tensor, experiences: Sequence[Experience]) -> list[Floats]:
    """Cut a value for each scored token of `samples_of(experiences)`."""
    ends = accumulate((len(each.old_logps) for each in experiences), initial=0)
    array = values.cpu().numpy()
    return [array[start:end].copy() for start, end in pairwise(ends)]


@dataclass
class Backlog:
    """This rank's micro-batches of the latest generation batch. They are gone through `passes` times."""

    batches: list[list[Experience]] = field(default_factory=list)
    even_tokens: float = 0.0  # a micro-batch's even share of the scored tokens on all ranks
    passes: int = 0
    used: int = 0

    def __len__(self) -> int:
        return self.passes * len(self.batches) - self.used

    def take(self) -> list[Experience]:
        self.used += 1
        return self.batches[(self.used - 1) % len(self.batches)]

    def save(self, path: Path, ranks: int) -> None:
        arrays = {"even_tokens": np.array(self.even_tokens)}
        for number, batch in enumerate(self.batches):
            for row, experience in enumerate(batch):
                (sample,) = experience.samples  # those with branches come from a buffer, and never wait here
                values = vars(experience) | {"input_ids": sample.input_ids, "labels": sample.labels}
                if images := sample.images:
                    values["images"] = (images.key, images.start, images.end)
                    for kind in ("pixels", "per_token"):  # once for a group
                        arrays |= {f"{images.key}/{kind}/{name}": each for name, each in getattr(images, kind).items()}
                arrays |= {
                    f"{number}/{row}/{name}": np.array(each) for name, each in values.items() if name != "samples"
                }
        sizes = {"batches": len(self.batches), "rows": len(self.batches[0]), "passes": self.passes, "used": self.used}
        save_file(arrays, path, {name: str(size) for name, size in (sizes | {"ranks": ranks}).items()})

    @classmethod
    def load(cls, path: Path, ranks: int) -> "Backlog":
        with safe_open(path, "np") as file:
            sizes = {name: int(size) for name, size in file.metadata().items()}
            check(
                sizes["ranks"] == ranks, f"{path.parent} has rollouts waiting for {sizes['ranks']} ranks. Use as many."
            )

            names = set(file.keys())

            @cache
            def read_images(key: int, start: int, end: int) -> Images:
                prefixes = (f"{key}/{kind}/" for kind in ("pixels", "per_token"))
                parts = ({n.removeprefix(p): file.get_tensor(n) for n in names if n.startswith(p)} for p in prefixes)
                return Images(key, start, end, *parts)

            def read(prefix: str) -> Experience:
                images = (
                    read_images(*file.get_tensor(f"{prefix}images").tolist()) if f"{prefix}images" in names else None
                )
                sample = Sample(file.get_tensor(f"{prefix}input_ids"), file.get_tensor(f"{prefix}labels"), images)
                arrays = [file.get_tensor(prefix + each.name) for each in fields(Experience)[1:]]
                return Experience([sample], *(array if array.ndim else array.item() for array in arrays))

            batches = [[read(f"{number}/{row}/") for row in range(sizes["rows"])] for number in range(sizes["batches"])]
            return cls(batches, file.get_tensor("even_tokens").item(), sizes["passes"], sizes["used"])


def step_blocks(batches: int, passes: int, first: int, accumulation: int) -> list[int]:
    """How many consecutive micro-batches always fall in the same steps. The `first` is that far into a step."""

    def steps(batch: int) -> list[int]:
        return [(first + each * batches + batch) // accumulation for each in range(passes)]

    return [len(list(block)) for _, block in groupby(range(batches), steps)]


class Tokens(NamedTuple):
    """`[samples, most scored tokens]`, and 0 where there is none."""

    logps: Tensor
    old_logps: Tensor
    entropy: Tensor


class ExperienceObjective(Objective):
    """A sample that is not `needed` is not run, as it could not affect the gradient. It still counts."""

    tokens = 0  # they were counted when they were sampled

    def __init__(self, batch: Sequence[Experience], needed: Sequence[bool], version: int, device: torch.device) -> None:
        self._batch, self._device = batch, device
        running = [each.samples if runs else [UNSCORED] for each, runs in zip(batch, needed, strict=True)]
        self.samples = [sample for own in running for sample in own]
        self._first_samples = list(accumulate(map(len, running), initial=0))
        self.groups = list(starmap(range, pairwise(self._first_samples)))
        self.counts: Mapping[str, float] = {"sequences": len(batch), "batches": 1}
        self.mask = self.padded([np.ones_like(each.old_logps) for each in batch])
        self.advantages = self.column([each.advantage for each in batch]).float()
        self.runs = self.column(needed).bool()
        self._is_fresh = self.column([each.version == version for each in batch]).bool()
        self._old_logps, self._entropies = self.field("old_logps").nan_to_num(), self.field("entropies")

    def column(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._device)[:, None]

    def padded(self, rows: Sequence[Floats]) -> Tensor:
        # One more row keeps a batch without tokens from having no width.
        table = pad_sequence([*map(torch.from_numpy, rows), torch.zeros(1)], batch_first=True)
        return table[:-1].to(self._device)

    def field(self, name: str) -> Tensor:
        return self.padded([getattr(each, name) for each in self._batch])

    def read(self, scores: Scores) -> Tokens:
        summary = Scores(scores.values, scores.offsets[self._first_samples]).padded()  # a row for each episode
        logps, entropy = (
            pad(each, (0, self.mask.shape[1] - each.shape[1])) for each in (summary.logps, summary.entropy)
        )
        logps = logps.where(self.runs, self._old_logps)
        # Under the weights that sampled it, a token's ratio is exactly 1.
        return Tokens(
            logps, logps.detach().where(self._is_fresh, self._old_logps), entropy.where(self.runs, self._entropies)
        )

    def mean(self, values: Tensor, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A metric over tokens, or over samples if it has one value for each. NaN is left out."""
        counted = self.counted(values, among)
        return values.where(counted, 0).sum(), counted.sum()

    def counted(self, values: Tensor, among: Tensor | None = None) -> Tensor:
        counted = ~values.isnan() & (self.mask.bool() if values.shape[1] == self.mask.shape[1] else True)
        return counted if among is None else counted & among

    def clip_metrics(self, low: Tensor, high: Tensor) -> Metrics:
        sides = {"low": low.float(), "high": high.float(), "region": (low | high).float()}
        metrics: Metrics = {f"clip_ratio/{name}_mean": self.mean(side) for name, side in sides.items()}
        for name, extreme in (("low", "min"), ("high", "max")):
            side = sides[name]
            shares = side if side.shape[1] == 1 else (side * self.mask).sum(-1) / self.mask.sum(-1)
            metrics[f"clip_ratio/{name}_{extreme}"] = Extreme.of(shares, extreme)
        return metrics

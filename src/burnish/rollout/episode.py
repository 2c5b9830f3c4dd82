"""One prompt and all that followed it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.formats import Row
from burnish.data.prompts import Prompt
from burnish.data.sample import IGNORE, Floats, Images, Ints, Sample
from burnish.generation.protocol import Completion


def _nothing(dtype: Any) -> Any:
    return field(default_factory=lambda: np.empty(0, dtype=dtype))


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    prompt_ids: Ints
    images: Images | None = None
    completion: Prompt = ""  # text for a text prompt, and messages for messages
    completion_ids: Ints = _nothing(np.int64)  # the model's tokens, and those of tools' results between them
    sampled: NDArray[np.bool_] = _nothing(bool)  # which of them are the model's
    logps: Floats = _nothing(np.float32)  # of the sampled tokens; NaN where the generator cannot tell
    entropies: Floats = _nothing(np.float32)
    truncated: bool = False
    tool_calls: int = 0
    tool_failures: int = 0
    rewards: Sequence[float] = ()  # one for each reward function; NaN where it gave None
    notes: dict[str, Any] = field(default_factory=dict)  # what reward functions logged of it
    row: Row = field(default_factory=dict)
    branches: "list[Episode]" = field(default_factory=list)  # its other sequences, which this one does not continue

    @property
    def sequences(self) -> "list[Episode]":
        return [*self.branches, self]

    @property
    def length(self) -> int:
        """How many tokens the model sampled, in all branches."""
        return sum(len(each.logps) for each in self.sequences)

    @property
    def ids(self) -> Ints:
        return np.append(self.prompt_ids, self.completion_ids)

    def add_completion(self, completion: Completion) -> None:
        unknown = np.full(len(completion.ids), np.nan, dtype=np.float32)
        self.logps = np.append(self.logps, unknown if completion.logps is None else completion.logps)
        self.entropies = np.append(self.entropies, unknown if completion.entropies is None else completion.entropies)
        self.truncated = completion.stop == "length"
        self.add_tokens(completion.ids, sampled=True)

    def add_tokens(self, ids: Sequence[int] | Ints, sampled: bool) -> None:
        self.completion_ids = np.append(self.completion_ids, np.array(ids, dtype=np.int64))
        self.sampled = np.append(self.sampled, np.full(len(ids), sampled))

    def sample(self) -> Sample:
        """Only the model's own tokens are scored."""
        labels = np.where(self.sampled, self.completion_ids, IGNORE)
        return Sample(self.ids, np.append(np.full(len(self.prompt_ids), IGNORE), labels), self.images)

"""What every generator takes and gives: token ids, never text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

import torch

from burnish.data.sample import Floats, Images, Ints
from burnish.declare import check

StopReason = Literal["stop_id", "stop_string", "length"]

# By accelerate's name for mixed precision.
MIXED_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The rules apply in the order and with the meaning that transformers gives them."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    min_tokens: int = 0  # no stop id is drawn until there are this many
    banned_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check(self.temperature >= 0, "`temperature` must not be negative.")
        check(self.top_k >= 0, "`top_k` must not be negative.")
        check(0 < self.top_p <= 1, "`top_p` must be above 0 and at most 1.")
        check(0 <= self.min_p <= 1, "`min_p` must be from 0 to 1.")
        check(self.repetition_penalty > 0, "`repetition_penalty` must be positive.")
        check(all(self.stop_strings), "A stop string must not be empty.")

    @property
    def scoring_temperature(self) -> float:
        """The temperature at which log-probs are taken, here and in training."""
        return self.temperature or 1.0


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Ints
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0  # below 2**63; requests with equal prompts and seeds get equal completions
    on_token: Callable[[int], None] | None = None  # gets each token by the time the request finishes
    images: Images | None = None

    def __post_init__(self) -> None:
        check(len(self.prompt) > 0, "A prompt must have at least one token.")
        check(self.max_tokens > 0, "`max_tokens` must be positive.")


@dataclass(frozen=True, eq=False)
class Completion:
    ids: Ints  # including the token that stopped it
    stop: StopReason
    # Over the whole vocabulary at `scoring_temperature`, before any penalty or filter, as in the training pass.
    # None if the generator cannot tell them.
    logps: Floats | None
    entropies: Floats | None = None


class Generator(ABC):
    """Serves requests as they come. Call it from one thread."""

    max_length: int | None = None  # of a prompt and its completion together

    @property
    def matches_training(self) -> bool:
        """Whether its log-probs differ from the training pass's by no more than fp32 rounds."""
        return False

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """Generate inside this, with the weights that the model has on entry. Nothing cached outlives it.

        All ranks enter and leave together. In between, each has its own requests.
        """

    @abstractmethod
    def add(self, request: Request) -> None: ...

    @abstractmethod
    def step(self) -> list[tuple[Request, Completion]]:
        """Work briefly, and return what has finished. It is also called now and then with nothing to do."""

    def close(self) -> None:  # noqa: B027
        """Release what is kept between sessions."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """Finish these requests, inside a session that has no others."""
        for request in requests:
            self.add(request)
        finished: dict[Request, Completion] = {}
        while len(finished) < len(set(requests)):
            finished.update(self.step())
        return [finished[request] for request in requests]

"""Draw each row's next token, and tell when a row is done."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.sample import Ints
from burnish.generation.protocol import Completion, Request, Sampling, StopReason

_FIRST_CANDIDATES = 256  # top-p sorts this many tokens, and more only if they do not hold enough mass


class Draft:
    """A request and its tokens so far. It has its own random numbers, so its batch does not affect it."""

    def __init__(self, request: Request, tokenizer: Any) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._tokens = np.concatenate([request.prompt, np.empty(request.max_tokens, dtype=np.int64)])
        self._statistics: list[Sequence[float]] = []
        self.random = np.random.default_rng(request.seed)
        self.completion: Completion | None = None

    @property
    def count(self) -> int:
        return len(self._statistics)

    @property
    def tokens(self) -> Ints:
        """The prompt too."""
        return self._tokens[: len(self.request.prompt) + self.count]

    def append(self, token: int, logp_and_entropy: Sequence[float]) -> None:
        self._statistics.append(logp_and_entropy)
        self.tokens[-1] = token
        if self.request.on_token:
            self.request.on_token(token)
        if stop := self._stop_reason(token):
            logps, entropies = np.array(self._statistics, dtype=np.float32).T
            self.completion = Completion(self.tokens[-self.count :].copy(), stop, logps, entropies)

    def _stop_reason(self, token: int) -> StopReason | None:
        sampling = self.request.sampling
        if token in sampling.stop_ids:
            return "stop_id"
        strings = sampling.stop_strings
        if strings and ends_with_stop_string(self.tokens[-self.count :], strings, self._tokenizer):
            return "stop_string"
        return "length" if self.count == self.request.max_tokens else None


def ends_with_stop_string(completion_ids: Ints, stop_strings: Sequence[str], tokenizer: Any) -> bool:
    """Whether the last token completes a stop string, given that no earlier token did."""
    # A token has at least one byte. One more token keeps a leading space from being stripped.
    tail_length = 1 + max(len(string.encode()) for string in stop_strings)
    tail = tokenizer.decode(completion_ids[-tail_length:].tolist())
    return any(string in tail for string in stop_strings)


def sample(drafts: Sequence[Draft], logits: Tensor, preferences: Tensor | None = None) -> None:
    """Append a token to each draft, from its row of `logits`. If given, `preferences` are drawn from instead."""
    by_sampling = defaultdict(list)
    for row, draft in enumerate(drafts):
        by_sampling[draft.request.sampling].append(row)
    for sampling, rows in by_sampling.items():
        members, picked = [drafts[row] for row in rows], rows if len(by_sampling) > 1 else slice(None)
        own = logits[picked].float()
        logps = _tempered(own, sampling).log_softmax(-1)
        probabilities = logps.exp()
        changed = _adjusted(own if preferences is None else preferences[picked].float(), members, sampling)
        if sampling.temperature == 0:
            tokens = changed.argmax(-1, keepdim=True)
        else:
            weights = probabilities if changed is own else _tempered(changed, sampling).softmax(-1)
            tokens = _draw(_filtered(weights, sampling), [draft.random.random() for draft in members])
        chosen = logps.gather(1, tokens)[:, 0]
        statistics = torch.stack([chosen, -logps.mul_(probabilities).nansum(-1)], dim=1).tolist()
        if not np.isfinite(statistics).all():
            raise FloatingPointError("The model's logits are not finite, so it cannot generate.")
        for draft, (token,), numbers in zip(members, tokens.tolist(), statistics, strict=True):
            draft.append(token, numbers)


def _tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    return logits if sampling.scoring_temperature == 1 else logits / sampling.temperature


def _adjusted(logits: Tensor, drafts: Sequence[Draft], sampling: Sampling) -> Tensor:
    """With repeats penalised and banned tokens out of reach."""
    too_short = [row for row, draft in enumerate(drafts) if draft.count < sampling.min_tokens]
    if sampling.repetition_penalty == 1 and not sampling.banned_ids and not too_short:
        return logits
    logits = logits.clone()
    if (penalty := sampling.repetition_penalty) != 1:
        width = max(len(draft.tokens) for draft in drafts)
        seen = torch.from_numpy(np.stack([np.resize(draft.tokens, width) for draft in drafts])).to(logits.device)
        own = logits.gather(1, seen)
        logits.scatter_(1, seen, torch.where(own < 0, own * penalty, own / penalty))
    logits[:, list(sampling.banned_ids)] = -torch.inf
    for stop in sampling.stop_ids:
        logits[too_short, stop] = -torch.inf
    return logits


def _filtered(weights: Tensor, sampling: Sampling) -> Tensor:
    """Zero what top-k, top-p and min-p leave out. Each keeps the tokens at or above some probability."""
    vocabulary = weights.shape[1]
    floors = [sampling.min_p * weights.amax(-1, keepdim=True)] if sampling.min_p else []
    if sampling.top_k or sampling.top_p < 1:
        top = weights.topk(min(sampling.top_k or _FIRST_CANDIDATES, vocabulary)).values
        while not sampling.top_k and top.shape[1] < vocabulary and top.sum(-1).min() < sampling.top_p:
            top = weights.topk(min(16 * top.shape[1], vocabulary)).values
        mass = top.cumsum(-1)
        wanted = sampling.top_p * (mass[:, -1:] if sampling.top_k else 1) if sampling.top_p < 1 else torch.inf
        floors.append(top.gather(1, (mass[:, :-1] < wanted).sum(-1, keepdim=True)))
    return weights.where(weights >= torch.stack(floors).amax(0), 0) if floors else weights


def _draw(weights: Tensor, uniforms: Sequence[float]) -> Tensor:
    """Invert the cumulative weights, which takes one random number for a row and not one for each token."""
    mass = weights.cumsum(-1, dtype=torch.float32 if weights.is_mps else torch.float64)
    thresholds = (1 - mass.new_tensor(uniforms))[:, None] * mass[:, -1:]
    return torch.searchsorted(mass, thresholds).clamp_(max=mass.shape[1] - 1)

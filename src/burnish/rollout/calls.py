"""The calls that an episode made of the model: as bytes to store, and as sequences to train on."""

import secrets
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from burnish.data.sample import Ints
from burnish.data.tree import shared_length
from burnish.generation.protocol import Completion
from burnish.rollout.episode import Episode

# Its id, the id of the earlier call whose first tokens it repeats, how many those are, the number of other prompt
# tokens and of sampled ones, the version, and whether the length limit ended it. The buffer's schema versions this.
_HEADER = struct.Struct("<QQIIIi?3x")


@dataclass(frozen=True, eq=False)
class Call:
    prompt: Ints
    completion: Completion
    version: int  # the number of steps that had trained the weights
    id: int = field(default_factory=lambda: secrets.randbits(64))

    @cached_property
    def ids(self) -> Ints:
        return np.append(self.prompt, self.completion.ids)


def encode_call(call: Call, earlier: Sequence[Call] = ()) -> bytes:
    """An episode's bytes are those of its calls, joined. What an `earlier` one has is not stored again."""
    shared, parent = max(((shared_length(call.prompt, each.ids), each.id) for each in earlier), default=(0, 0))
    completion, unknown = call.completion, np.full(len(call.completion.ids), np.nan)
    sizes = (shared, len(call.prompt) - shared, len(completion.ids))
    statistics = [unknown if each is None else each for each in (completion.logps, completion.entropies)]
    header = _HEADER.pack(call.id, parent, *sizes, call.version, completion.stop == "length")
    return header + call.ids[shared:].astype("<i4").tobytes() + np.array(statistics, dtype="<f4").tobytes()


def encode_calls(calls: Sequence[Call]) -> bytes:
    return b"".join(encode_call(call, calls[:index]) for index, call in enumerate(calls))


def decode_calls(data: bytes) -> list[Call]:
    """A call that was stored twice, as a retry may do, counts once."""
    calls: dict[int, Call] = {}
    offset = 0
    while offset < len(data):
        own_id, parent, shared, added, sampled, version, truncated = _HEADER.unpack_from(data, offset)
        ids = np.frombuffer(data, "<i4", added + sampled, offset + _HEADER.size).astype(np.int64)
        offset += _HEADER.size + 4 * len(ids)
        logps, entropies = np.frombuffer(data, "<f4", 2 * sampled, offset).reshape(2, sampled)
        offset += 8 * sampled
        prompt = np.append(calls[parent].ids[:shared], ids[:added]) if shared else ids[:added]
        completion = Completion(ids[added:], "length" if truncated else "stop_id", logps, entropies)
        calls[own_id] = Call(prompt, completion, version, own_id)
    return list(calls.values())


def episode_of(calls: Iterable[Call]) -> Episode:
    """A call that goes on from another joins its sequence. Any other begins a branch."""
    sequences: list[tuple[Episode, Ints]] = []
    for call in calls:
        continued = (each for each in sequences if shared_length(each[1], call.prompt) == len(each[1]))
        episode, ids = max(continued, key=lambda each: len(each[1]), default=(Episode("", call.prompt), call.prompt))
        episode.add_tokens(call.prompt[len(ids) :], sampled=False)
        episode.add_completion(call.completion)
        sequences = [each for each in sequences if each[0] is not episode] + [(episode, call.ids)]
    *branches, last = [episode for episode, _ in sequences] or [Episode("", np.zeros(1, dtype=np.int64))]
    last.branches = branches
    return last

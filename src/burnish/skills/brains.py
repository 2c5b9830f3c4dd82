"""Trained policies, read from their checkpoints to act while frozen."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from burnish.control.actors import Actor, actor_for
from burnish.control.catalogue import load
from burnish.control.export import export
from burnish.control.policy import Policy
from burnish.control.spaces import Array, Arrays
from burnish.skills.blame import Blame
from burnish.skills.ledger import Source


class TorchBrain:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.team, self.memory_size = policy, policy.team, policy.actor.memory_size
        self._actors: dict[int, Actor] = {}  # by the size of the batch

    def __call__(self, observations: Arrays, live: Array, memory: Array) -> tuple[Arrays, Array]:
        if (actor := self._actors.get(len(live))) is None:
            actor = self._actors[len(live)] = actor_for(self.policy, len(live))
        if self.memory_size:
            actor.memory = torch.from_numpy(memory).to(self.policy.device)
        _, actions = actor.act(observations, live)
        return actions, actor.memory.numpy(force=True) if self.memory_size else memory

    def export(self, path: Path) -> None:
        export(self.policy, path)


def brains(sources: Mapping[str, tuple[Source, Any]], device: str = "auto") -> dict[str, TorchBrain]:
    found = {}
    for name, (source, module) in sources.items():
        with Blame(f"`{name}`"):
            policy = load(source.folder, module=module, replay=False, device=device).policies[source.position]
        found[name] = TorchBrain(policy)
    return found

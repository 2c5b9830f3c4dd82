"""Play a policy on arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from burnish.control.networks.actions import NEVER
from burnish.control.networks.inputs import CLIP, OneHot, Standardised
from burnish.control.networks.layer import Tensors
from burnish.control.policy import Policy
from burnish.control.spaces import ACTION, MASK, Array, Arrays, clip_array


class Actor:
    """Plays a policy in a batch of environments, and keeps its memory. Arrays are `[envs, members, ...]`."""

    def __init__(self, policy: Policy, num_envs: int) -> None:
        self.policy, self.memory, self._device = policy, policy.blank_memory(num_envs), policy.device
        self._names = [*policy.team.seen, *[MASK] * policy.team.masked]
        self._decode, self._on_cpu = policy.actions.decode, self._device.type == "cpu"

    def _tensor(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array[None])
        return tensor if self._on_cpu else tensor.to(self._device)

    def _arrays(self, given: Tensors) -> Arrays:
        return {name: (tensor if self._on_cpu else tensor.cpu()).numpy()[0] for name, tensor in given.items()}

    def act(self, observations: Arrays, live: Array, noise: Array | None = None) -> tuple[Arrays, Arrays]:
        """The draws, for learning from, and the actions, for the environment."""
        inputs = {name: self._tensor(observations[name]) for name in self._names}
        with torch.no_grad():
            draws, self.memory = self.policy(
                inputs, self.memory, self._tensor(live), None if noise is None else self._tensor(noise)
            )
            return self._arrays(draws), self._arrays(self._decode(draws))


class PlainActor(Actor):
    """For the usual policy, from vectors to one choice or a Box, where torch's bookkeeping would take most of the time.

    It holds views of the policy's tensors, and so follows them as they learn.
    """

    @staticmethod
    def suits(policy: Policy) -> bool:
        team, network = policy.team, policy.actor
        is_plain = network.is_plain and network.encoder.custom is None and type(policy).forward is Policy.forward
        sees_vectors = all(len(leaf.shape) == 1 or isinstance(leaf, spaces.Discrete) for leaf in team.seen.values())
        acts_plainly = team.members == 1 and isinstance(team.action_space, spaces.Discrete | spaces.Box)
        return is_plain and sees_vectors and acts_plainly and policy.device.type == "cpu"

    def __init__(self, policy: Policy, num_envs: int) -> None:
        super().__init__(policy, num_envs)
        part: Any = policy.actions.parts[0]
        self._readers = list(zip(policy.team.seen, map(_on_arrays, policy.inputs.readers), strict=False))
        self._head, self._width, self._space = policy.actor.head, part.width, policy.team.action_space
        self._affine = tuple(part.affine.numpy()) if isinstance(self._space, spaces.Box) else None

    def act(self, observations: Arrays, live: Array, noise: Array | None = None) -> tuple[Arrays, Arrays]:
        parts = [read(observations[name]) for name, read in self._readers]
        rows = self._head.on_rows(parts[0] if len(parts) == 1 else np.concatenate(parts, 1))[0]
        outputs, space = rows[:, None, : self._width], self._space  # a further one is a value, and changes no choice
        if noise is not None:
            outputs = outputs + noise
        if self._affine:
            centre, radius, low, high = self._affine
            actions = clip_array(centre + outputs * radius, low, high)
            return {ACTION: outputs}, {ACTION: actions.reshape(-1, 1, *space.shape)}
        choices = (np.where(observations[MASK], outputs, NEVER) if self.policy.team.masked else outputs).argmax(-1)
        return {ACTION: choices[..., None]}, {ACTION: (choices + space.start).astype(space.dtype, copy=False)}


def _on_arrays(reader: Any) -> Callable[[Array], Array]:
    """From a leaf's values for one member, to rows."""
    if isinstance(reader, OneHot):
        parts, categories = reader.parts.numpy(), reader.values.numpy()
        return lambda values: (values.reshape(len(values), -1).take(parts, 1) == categories).astype(np.float32)
    if isinstance(reader, Standardised):
        centre, scale, low, high = reader.centre.numpy(), reader.scale.numpy(), np.float32(-CLIP), np.float32(CLIP)
        return lambda values: clip_array((_floats(values) - centre) * scale, low, high)
    return _floats


def _floats(values: Array) -> Array:
    return values[:, 0].astype(np.float32, copy=False)


def actor_for(policy: Policy, num_envs: int) -> Actor:
    return (PlainActor if PlainActor.suits(policy) else Actor)(policy, num_envs)

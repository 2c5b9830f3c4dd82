from contextlib import contextmanager
from unittest import mock

import numpy as np

from burnish.control import storage
from burnish.control.algorithms.ppo import ClippedLearner


@contextmanager
def rollouts():
    """All that PPO is given to learn from."""
    seen, update = [], ClippedLearner.update

    def spy(self, rollout, random):
        seen.append(rollout)
        update(self, rollout, random)

    with mock.patch.object(ClippedLearner, "update", spy):
        yield seen


def weights(folder, skill):
    arrays = storage.read_arrays(folder / "skills" / skill, replay=False)
    return np.concatenate([array.ravel() for name, array in sorted(arrays.items()) if name.startswith("learner")])


def play(player, env, seed=0, options=None):
    """The actions of one episode, and who took each."""
    (observation, info), over, steps = env.reset(seed=seed, options=options), False, []
    player.reset()
    while not over:
        action = player.act(observation, info)
        steps.append((action, player.acting))
        observation, _, terminated, truncated, info = env.step(action)
        over = terminated or truncated
    return steps

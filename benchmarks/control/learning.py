"""Check that each kind of agent learns. Prints the mean return of new episodes for each seed, and of random play."""

import argparse
import json
import time

import gymnasium
import numpy as np

from burnish import control


class Corridor(gymnasium.Env):
    """The first step shows left or right, and the tenth pays 1 for turning that way. Guessing earns 0.5."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.left = self.np_random.integers(2), 10
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.left -= 1
        return np.float32([0, self.left == 1]), float(not self.left and action == self.side), not self.left, False, {}


# The algorithm, the environment, the steps, and the options that are not defaults.
RUNS = {
    "spread-ippo": ("PPO", "simple_spread", 120_000, {}),
    "spread-mappo": ("MAPPO", "simple_spread", 120_000, {}),
    "spread-mat": ("MAT", "simple_spread", 120_000, {}),
    "corridor-mlp": ("PPO", Corridor, 15_000, {}),
    "corridor-gru": ("PPO", Corridor, 15_000, {"memory": "gru"}),
    "corridor-lstm": ("PPO", Corridor, 15_000, {"memory": "lstm"}),
    "minatar": ("PPO", "MinAtar/Breakout-v1", 60_000, {}),
    "mario": ("PPO", "SuperMarioBros-1-1-v0", 20_000, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--steps", type=int)
    parser.add_argument("--episodes", type=int, default=96)
    parser.add_argument("--film", help="a GIF of the last agent")
    given = parser.parse_args()
    for name in given.runs:
        algorithm, env, steps, options = RUNS[name]
        for index, seed in enumerate(given.seeds):
            agent, start = getattr(control, algorithm)(env, seed=seed, disable_tqdm=True, **options), time.time()
            result = {"run": name, "seed": seed}
            if not index:  # a new policy is uniform
                result["random"] = agent.evaluate(given.episodes, deterministic=False, max_steps=500)["mean_return"]
            agent.train(given.steps or steps)
            result |= {"steps": agent.steps, "trained": agent.evaluate(given.episodes, max_steps=500)["mean_return"]}
            print(json.dumps(result | {"seconds": round(time.time() - start)}), flush=True)
    if given.film:
        agent.record(given.film, deterministic=False, max_steps=200)


if __name__ == "__main__":
    main()

"""A population: four rooms' heaters share one policy, under a coach that caps their total power and charges for it.

python examples/skills/population.py [OUTPUT_DIR]
"""

import sys

import numpy as np
from gymnasium.spaces import Box
from pettingzoo import ParallelEnv

from burnish import skills

POWER_LIMIT = 2.5


class Rooms(ParallelEnv):
    possible_agents = ("hall", "kitchen", "office", "workshop")

    def observation_space(self, agent):
        return Box(-50, 50, (2,))

    def action_space(self, agent):
        return Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.outside = list(self.possible_agents), options["outside"]
        self.temperatures = dict(zip(self.agents, np.random.default_rng(seed).uniform(18, 24, 4).tolist(), strict=True))
        return self.observe(), {}

    def step(self, powers):
        for room, temperature in self.temperatures.items():
            self.temperatures[room] += 2 * float(powers[room][0]) - 0.05 * (temperature - self.outside)
        return self.observe(), {}, {}, {}, {}

    def observe(self):
        return {room: np.array([own, self.outside], np.float32) for room, own in self.temperatures.items()}


class Grid(skills.Coach):
    max_steps = 40

    def transform(self, s, powers):
        cut = POWER_LIMIT / max(sum(power[0] for power in powers.values()), POWER_LIMIT)
        return {room: cut * power for room, power in powers.items()}

    def reward(self, s, powers):
        return -0.02 * sum(power[0] for power in powers.values())

    def terminate(self, s):
        return "frost" if any(room.temperature < 5 for room in s.agents.values()) else None


def make_agent(output_dir, steps=15_000):
    return skills.Agent(
        Rooms,
        skills.Population("heaters", skills.maintain("temperature", 21, tolerance=1), Grid),
        sensors=["temperature", "outside"],
        scenarios=[skills.Scenario("winter", outside=(0, 8)), skills.Scenario("spring", outside=(8, 16))],
        output_dir=output_dir,
        steps=steps,
        gamma=0.8,
    )


if __name__ == "__main__":
    print(make_agent(*sys.argv[1:2] or ["runs/population"]).train().evaluate(episodes=100))

"""A coordinated set: one policy for a hot valve and one for a cold, which a coach rewards for what they mix.

python examples/skills/coordinated_set.py [OUTPUT_DIR]
"""

import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from burnish import skills


class Mixer(gymnasium.Env):
    observation_space, action_space = Box(0, 100, (4,)), Dict(hot=Box(0, 1, (1,)), cold=Box(0, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        self.state = np.array([0, 20, options["flow"], options["temperature"]], np.float32)
        return self.state, {}

    def step(self, valves):
        hot, cold = valves["hot"][0], valves["cold"][0]
        mixed = np.array([hot + cold, (80 * hot + 10 * cold + 0.02) / (hot + cold + 0.001)])
        self.state[:2] += 0.7 * (mixed - self.state[:2])
        return self.state, 0.0, False, False, {}


def make_agent(output_dir, steps=60_000):
    goal = skills.maintain("flow", "wanted_flow", 0.1) & skills.maintain("temperature", "wanted_temperature", 4)
    members = {"hot": skills.Skill("hot_valve"), "cold": skills.Skill("cold_valve")}
    return skills.Agent(
        Mixer,
        skills.CoordinatedSet("mixer", members, skills.Coach(goal=goal, max_steps=20)),
        sensors=["flow", "temperature", "wanted_flow", "wanted_temperature"],
        scenarios=skills.Scenario("demand", flow=(0.5, 1.2), temperature=(30, 60)),
        output_dir=output_dir,
        steps=steps,
        gamma=0.5,
    )


if __name__ == "__main__":
    print(make_agent(*sys.argv[1:2] or ["runs/set"]).train().evaluate(episodes=100))

"""A group: a learned skill gives the speed set-point, and a PI controller follows it, to dock a cart before a wall.

python examples/skills/group.py [OUTPUT_DIR]
"""

import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from burnish import skills


class Cart(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        self.state, self.slope = np.array([-options["distance"], 0], np.float32), options["slope"]
        return self.state, {}

    def step(self, force):
        position, speed = self.state
        speed += 0.2 * (force[0] - self.slope - 0.1 * speed)
        self.state = np.array([position + 0.2 * speed, speed], np.float32)
        return self.state, 0.0, False, False, {}


class SpeedLoop:
    integral = 0.0

    def __call__(self, s):
        error = s.set_point - s.speed
        self.integral = min(max(self.integral + 0.2 * error, -1), 1)
        return 3 * error + self.integral


def make_agent(output_dir, steps=40_000):
    docked = skills.maintain("position", 0, tolerance=0.2, steps=5) & skills.avoid("position", above=0.5)
    teacher = skills.Teacher(goal=docked, max_steps=60, action_space=Box(-3, 3, (1,)))
    curriculum = skills.Curriculum(
        [
            skills.Scenario("near", distance=(0.5, 2), slope=0),
            skills.Scenario("far", distance=(2, 10), slope=(-0.5, 0.5)),
        ],
        success_rate=0.5,
        episodes=20,
    )
    root = skills.Group("dock", [skills.Skill("set_point", teacher, hold=2), skills.Controller("loop", SpeedLoop)])
    options = {"steps": steps, "gamma": 0.95, "n_steps": 24}
    return skills.Agent(
        Cart, root, sensors=["position", "speed"], scenarios=curriculum, output_dir=output_dir, **options
    )


if __name__ == "__main__":
    print(make_agent(*sys.argv[1:2] or ["runs/group"]).train().evaluate(episodes=100))

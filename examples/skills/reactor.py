"""Three ways to run a stirred-tank reactor: a linear controller, one learned skill, and three under a selector.

    python examples/skills/reactor.py --seed 0 --output_dir runs/reactor

Run it again after an interruption, and it goes on from its checkpoints.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from cstr import RUNAWAY, SENSORS, Linear, Reactor, tune

from burnish import skills

OPTIONS = {
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "ent_coef": 0.0,
    "lr_schedule": "linear",
    "num_envs": 32,
    "batch_size": 512,
    "n_epochs": 5,
    "logging_steps": 10_000,
}
FIRST_UNSEEN_SEED = 2**31  # those of training are all below it


class Change:
    """Of a sensor, since the step before."""

    def __init__(self, sensor):
        self.sensor, self.last = sensor, None

    def __call__(self, s):
        before, self.last = self.last, s[self.sensor]
        return 0.0 if before is None else self.last - before


PERCEPTORS = [
    skills.Perceptor("error", lambda s: s.concentration - s.target),
    skills.Perceptor("ramp", lambda s: s.upcoming - s.target),
    skills.Perceptor("warming", Change("temperature")),
    skills.Perceptor("last_move", Change("coolant")),
]
ON_TARGET = skills.maintain("concentration", "target", tolerance=0.2) & skills.avoid("temperature", above=RUNAWAY)


class Operator(skills.Teacher):
    """Without a price on moves, a policy would swing the coolant by its full 10 K in every step."""

    goal = ON_TARGET

    def reward(self, s, move):
        return -0.001 * float(move[0]) ** 2


def single(share):
    return skills.Skill("run", Operator(), steps=round(700_000 * share))


def selector(share):
    """Each skill practises its own stretch of the run, and a little beyond."""

    def skill(name, start, length, steps):
        scenario = skills.Scenario(name, start=start, upset=(-2, 2))
        return skills.Skill(name, Operator(max_steps=length), scenarios=scenario, steps=round(steps * share))

    children = [
        skill("start_up", range(6), 20, 150_000),
        skill("transition", range(15, 57), 20, 350_000),
        skill("produce", range(66, 76), 24, 150_000),
    ]
    return skills.Selector("operator", children, ON_TARGET, hold=2, steps=round(100_000 * share))


def score(player, episodes):
    """The true concentration's error, over every step that is played. A runaway ends its episode."""
    reactor, errors, moves, runaways = Reactor(), [], [], 0
    for episode in range(episodes):
        observation, _ = reactor.reset(seed=FIRST_UNSEEN_SEED + episode)
        player.reset()
        ran_away = finished = False
        while not (ran_away or finished):
            moves.append(player.act(observation))
            observation, _, ran_away, finished, info = reactor.step(moves[-1])
            errors.append(info["error"])
        runaways += ran_away
    rms_error, rms_move = (float(np.sqrt(np.mean(np.square(each)))) for each in (errors, moves))
    return {"rms_error": rms_error, "runaways": runaways, "rms_move": rms_move, "episodes": episodes}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/reactor"))
    parser.add_argument("--share", type=float, default=1.0, help="Train and tune for this share of the usual time.")
    parser.add_argument("--episodes", type=int, default=100, help="Unseen episodes to compare them on.")
    parser.add_argument("--workers", type=int, help="Skills to train at once. By default, one for each core.")
    given = parser.parse_args()

    roots = {
        "single": single(given.share),
        "selector": selector(given.share),
        "controller": skills.Controller("linear", Linear(gains := tune(given.seed, given.share)), ON_TARGET),
    }
    comparison = {}
    for name, root in roots.items():
        folder = given.output_dir / name
        agent = skills.Agent(
            Reactor,
            root,
            sensors=SENSORS,
            perceptors=PERCEPTORS,
            scenarios=skills.Scenario("whole run"),
            output_dir=folder,
            seed=given.seed,
            **OPTIONS,
        )
        agent.train(workers=given.workers)
        agent.evaluate(episodes=given.episodes).save(folder, overwrite=True)
        exported = agent.export(folder / "export", overwrite=True)
        comparison[name] = score(skills.load(exported, code=agent), given.episodes)
        print(name, comparison[name])
    comparison["controller"]["gains"] = gains
    (given.output_dir / "comparison.json").write_text(json.dumps(comparison, indent=2) + "\n")


if __name__ == "__main__":
    main()

"""The textbook exothermic stirred-tank reactor, and a linear controller for it.

A -> B, with the parameters of Seborg and others as MathWorks' examples have them. Time is in hours, temperatures in
kelvin and concentrations in kmol/m³. The task is to move from low to high conversion, through steady states that are
unstable, by changing the coolant's temperature.
"""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np

FLOW, VOLUME, FEED_CONCENTRATION, FEED_TEMPERATURE = 1.0, 1.0, 10.0, 298.2
RATE_FACTOR, ACTIVATION_ENERGY, GAS_CONSTANT = 34_930_800.0, 11_843.0, 1.985875
REACTION_HEAT, HEAT_CAPACITY, HEAT_TRANSFER = -5960.0, 500.0, 150.0

SAMPLE_TIME, SUBSTEPS, STEPS = 0.5, 5, 90
LARGEST_MOVE, RUNAWAY = 10.0, 400.0
NOISE = (0.05, 0.5)  # the deviations of the concentration and temperature sensors
PREVIEW = 3  # steps for which the target is known in advance
TARGETS = np.interp(range(STEPS + PREVIEW + 1), [22, 74], [8.57, 2.0]).tolist()
SENSORS = ["concentration", "temperature", "coolant", "target", "upcoming"]


def slopes(concentration, temperature, coolant, exp):
    rate = RATE_FACTOR * exp(-ACTIVATION_ENERGY / GAS_CONSTANT / temperature) * concentration
    heat = -REACTION_HEAT * rate - HEAT_TRANSFER / VOLUME * (temperature - coolant)
    return (
        FLOW / VOLUME * (FEED_CONCENTRATION - concentration) - rate,
        FLOW / VOLUME * (FEED_TEMPERATURE - temperature) + heat / HEAT_CAPACITY,
    )


def substep(c, t, coolant, exp=math.exp):
    """Runge-Kutta, for numbers or for arrays of them."""
    h = SAMPLE_TIME / SUBSTEPS
    c1, t1 = slopes(c, t, coolant, exp)
    c2, t2 = slopes(c + h / 2 * c1, t + h / 2 * t1, coolant, exp)
    c3, t3 = slopes(c + h / 2 * c2, t + h / 2 * t2, coolant, exp)
    c4, t4 = slopes(c + h * c3, t + h * t3, coolant, exp)
    return c + h / 6 * (c1 + 2 * c2 + 2 * c3 + c4), t + h / 6 * (t1 + 2 * t2 + 2 * t3 + t4)


def steady_state(concentration):
    """The reactor's and the coolant's temperature that hold it."""
    rate = FLOW / VOLUME * (FEED_CONCENTRATION - concentration)
    temperature = ACTIVATION_ENERGY / GAS_CONSTANT / math.log(RATE_FACTOR * concentration / rate)
    warming = slopes(concentration, temperature, temperature, math.exp)[1]
    return temperature, temperature - warming * HEAT_CAPACITY * VOLUME / HEAT_TRANSFER


class Reactor(gymnasium.Env):
    """An episode begins in its target's steady state. A scenario may set its `start` step and an `upset` in kelvin.

    The action is the coolant's move. `info` has the true `error`, which no sensor shows.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(SENSORS),))
    action_space = gymnasium.spaces.Box(-LARGEST_MOVE, LARGEST_MOVE, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        options = options or {}
        self.time = options.get("start", 0)
        self.concentration = TARGETS[self.time]
        self.temperature, self.coolant = steady_state(self.concentration)
        self.temperature += options.get("upset", 0)
        self.noise = self.np_random.normal(0, NOISE, (STEPS + 1, 2)).tolist()
        return self.measure(), {"error": 0.0}

    def step(self, action):
        self.coolant += min(max(float(action[0]), -LARGEST_MOVE), LARGEST_MOVE)
        for _ in range(SUBSTEPS):
            self.concentration, self.temperature = substep(self.concentration, self.temperature, self.coolant)
            if ran_away := not 0 < self.temperature < RUNAWAY:
                self.concentration, self.temperature = min(max(self.concentration, 0), FEED_CONCENTRATION), RUNAWAY
                break
        self.time += 1
        error = self.concentration - TARGETS[self.time]
        return self.measure(), -(error**2), ran_away, self.time == STEPS, {"error": error}

    def measure(self):
        noise, time = self.noise[self.time], self.time
        measured = self.concentration + noise[0], self.temperature + noise[1]
        return np.array([*measured, self.coolant, TARGETS[time], TARGETS[time + PREVIEW]], np.float32)


class Linear:
    """A move is a weighted sum of every sensor, of their latest changes, and of the move before.

    That takes in any PID loop, any cascade of a PI loop and a PD loop, and feedforward from the target.
    """

    scales = (10, 10, 0.3, 0.2, 3, 10, 2, 10, 10, 10, 2, 0.5)  # of the gains, from which the search starts
    first_temperature, first_coolant = steady_state(TARGETS[0])

    def __init__(self, gains):
        self.gains, self.last, self.changes, self.move = gains, None, (0, 0, 0, 0), 0

    def __call__(self, s):
        now = s.concentration, s.temperature, s.target, s.upcoming
        changes = [new - old for new, old in zip(now, self.last or now, strict=True)]
        gaps = s.concentration - s.target, s.upcoming - s.target
        levels = s.temperature - self.first_temperature, s.coolant - self.first_coolant, s.target - TARGETS[0]
        terms = (*gaps, *levels, *changes, *self.changes[:2], self.move)
        self.last, self.changes = now, changes
        wanted = sum(gain * term for gain, term in zip(self.gains, terms, strict=True))
        self.move = np.clip(wanted, -LARGEST_MOVE, LARGEST_MOVE)
        return self.move


def linear_errors(gains, noise):
    """The RMS error of each row of gains, over all episodes of `noise` at once. A runaway counts as a large error."""
    controller, shape = Linear(gains.T[..., None]), (len(gains), noise.shape[-1])
    c, (t, coolant) = np.full(shape, TARGETS[0]), steady_state(TARGETS[0])
    squares, ran_away = np.zeros(shape), np.zeros(shape, bool)
    with np.errstate(all="ignore"):
        for time in range(STEPS):
            measured = {"concentration": c + noise[time, 0], "temperature": t + noise[time, 1], "coolant": coolant}
            s = SimpleNamespace(**measured, target=TARGETS[time], upcoming=TARGETS[time + PREVIEW])
            coolant = coolant + controller(s)
            for _ in range(SUBSTEPS):
                c, t = substep(c, t, coolant, np.exp)
                ran_away |= ~(t < RUNAWAY)
            squares += np.where(ran_away, 100, (c - TARGETS[time + 1]) ** 2)
    return np.sqrt(squares.mean(1) / STEPS)


def tune(seed, share=1.0, rounds=320, candidates=400, episodes=4):
    """The cross-entropy method with a full covariance, on new training episodes in each round."""
    random, spread = np.random.default_rng(seed), np.diag(np.square(Linear.scales))
    mean, covariance = np.zeros(len(spread)), spread
    for number in range(1, math.ceil(share * rounds) + 1):
        gains = random.multivariate_normal(mean, covariance, candidates)
        noise = random.normal(size=(STEPS, 2, episodes)) * np.array(NOISE)[:, None]
        best = gains[linear_errors(gains, noise).argsort()[: candidates // 8]]
        # About the old mean, so that the search keeps its reach along a valley.
        mean, covariance = best.mean(0), 0.7 * covariance + 0.3 * (best - mean).T @ (best - mean) / len(best)
        if number % 80 == 0:  # it narrows too soon, so it is opened again
            covariance = spread / 4
    return mean.tolist()

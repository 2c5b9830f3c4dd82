"""Run one control workload on one library, and print a line of JSON for each seed."""

import argparse
import json
import time

from tasks import SCORE, SPEED

EPISODES, AT_ONCE = 50, 10

# What Stable-Baselines3 does unless told otherwise, in Burnish's options.
_PLAIN = {"normalize_observations": False, "gamma": 0.99, "lr_schedule": "constant", "hidden_sizes": [64, 64]}
_PLAIN_PPO = {
    "activation": "tanh",
    "learning_rate": 3e-4,
    "batch_size": 64,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "value_norm": "none",
    "target_kl": None,
}
_PLAIN_DQN = {
    "activation": "relu",
    "adam_epsilon": 1e-8,
    "train_freq": 4,
    "exploration_final_eps": 0.05,
    "double": False,
    "dueling": False,
    "n_step": 1,
    "huber_delta": 1.0,
}
_NATURE = {"hidden_sizes": [512], "activation": "relu"}


class Burnish:
    def __init__(self, task, seed, options=None):
        """With no `options`, it takes the peer's hyperparameters."""
        from burnish import control

        envs = task.env
        if options is None:
            envs = control.make(task.env, num_envs=task.num_envs)
            options = _PLAIN | (_PLAIN_PPO if task.algorithm == "PPO" else _PLAIN_DQN) | task.zoo
            options["hidden_sizes"] = options.pop("net_arch", [64, 64])
            options |= _NATURE if "Pong" in str(task.env) else {}
        self.agent = getattr(control, task.algorithm)(envs, seed=seed, device="cpu", disable_tqdm=True, **options)
        self.act, self.evaluate = self.agent.act, self.agent.evaluate
        self.save, self.load = self.agent.save, control.load

    @property
    def steps(self):
        return self.agent.steps

    def train(self, steps, is_done=lambda: False):
        self.agent.train(steps, [lambda agent, _: is_done() and agent.stop()])


class StableBaselines:
    def __init__(self, task, seed):
        import stable_baselines3
        from stable_baselines3.common import env_util, vec_env

        options, self._normalise = dict(task.zoo), lambda observations: observations
        if pixels := "Pong" in str(task.env):
            envs = vec_env.VecFrameStack(env_util.make_atari_env(f"ale_py:{task.env}", task.num_envs, seed), 4)
        else:
            envs = env_util.make_vec_env(task.env, task.num_envs, seed)
        if options.pop("normalize", False):
            envs = vec_env.VecNormalize(envs)
            self._normalise = envs.normalize_obs
        for name in options.pop("linear", ()):
            options[name] = lambda remaining, first=options[name]: first * remaining
        if "net_arch" in options:
            options["policy_kwargs"] = {"net_arch": options.pop("net_arch")}
        algorithm = getattr(stable_baselines3, task.algorithm)
        policy = "CnnPolicy" if pixels else "MlpPolicy" if envs.observation_space.shape else "MultiInputPolicy"
        self.model = algorithm(policy, envs, seed=seed, device="cpu", **options)
        self.save, self.load, self._env = self.model.save, algorithm.load, task.env

    @property
    def steps(self):
        return self.model.num_timesteps

    def act(self, observations):
        return self.model.predict(self._normalise(observations), deterministic=True)[0]

    def evaluate(self, episodes):
        from stable_baselines3.common import env_util, evaluation

        return evaluation.evaluate_policy(self.model, env_util.make_vec_env(self._env, episodes), episodes)

    def train(self, steps, is_done=lambda: False):
        from stable_baselines3.common.callbacks import BaseCallback

        class AfterEachUpdate(BaseCallback):
            done = False

            def _on_rollout_start(self):
                self.done = is_done()

            def _on_step(self):
                return not self.done

        self.model.learn(steps, AfterEachUpdate(), reset_num_timesteps=False)


def mean_return(act, task):
    """Of the best actions, in the same episodes for both libraries."""
    import gymnasium
    import numpy as np

    envs, returns = gymnasium.make_vec(task.env, AT_ONCE), []
    while len(returns) < EPISODES and (not returns or np.mean(returns) >= task.hopeless):
        observations, _ = envs.reset(seed=10**6 + len(returns))
        totals, running = np.zeros(AT_ONCE), np.ones(AT_ONCE, bool)
        while running.any():
            observations, rewards, terminated, truncated, _ = envs.step(act(observations))
            totals += rewards * running
            running &= ~(terminated | truncated)
        returns += totals.tolist()
    return float(np.mean(returns))


def speed(library, task, seed):
    """The environments are running before the clock starts."""
    trainer = Burnish(task, seed) if library == "burnish" else StableBaselines(task, seed)
    if library == "burnish":
        trainer.agent.collector.start()
    else:
        trainer.train(0)
    start = time.perf_counter()
    trainer.train(task.steps - 64)  # whole rollouts, though Burnish does not count the steps that only reset
    return {"steps_per_second": trainer.steps / (time.perf_counter() - start)}


def score(library, task, seed, launched, options, limit):
    """Seconds from the launch of the process to the first evaluation that reaches the score, less the evaluations."""
    trainer = Burnish(task, seed, options) if library == "burnish" else StableBaselines(task, seed)
    result = {"start_up": time.time() - launched, "steps": 0, "reached": False}
    evaluating = 0.0

    def is_done():
        nonlocal evaluating
        if trainer.steps // task.check_every > result["steps"] // task.check_every:
            now = time.time()
            found = mean_return(trainer.act, task)
            result.update(
                seconds=now - launched - evaluating, steps=trainer.steps, reached=found >= task.score, last=found
            )
            evaluating += time.time() - now
        return result["reached"] or result.get("seconds", 0) > limit

    trainer.train((library == "burnish" and task.own_steps) or task.steps, is_done)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("burnish", "sb3"))
    parser.add_argument("kind", choices=("speed", "score"))
    parser.add_argument("task")
    parser.add_argument("--limit", type=float, default=float("inf"), help="seconds after which a score is given up")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--launched", type=float, default=time.time(), help="when this process was started")
    parser.add_argument("--options", type=json.loads, default={}, help="Burnish's, in place of its defaults")
    given = parser.parse_args()
    for seed in given.seeds:
        if given.kind == "speed":
            result = speed(given.library, SPEED[given.task], seed)
        else:
            result = score(given.library, SCORE[given.task], seed, given.launched, given.options, given.limit)
        print(json.dumps({"library": given.library, "task": given.task, "seed": seed, **result}), flush=True)


if __name__ == "__main__":
    main()

"""The control workloads. Hyperparameters are those of RL Baselines3 Zoo 2.9.2, under Stable-Baselines3's names."""

from typing import NamedTuple


class Task(NamedTuple):
    algorithm: str
    env: str
    num_envs: int
    zoo: dict
    steps: int  # to train for, or to time
    score: float = 0.0
    hopeless: float = 0.0  # an evaluation whose mean so far is below this is given up
    check_every: int = 0
    own_steps: int = 0  # Burnish's, where they differ from the zoo's


_CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "learning_rate": 1e-3}
_ACROBOT = {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}
_PENDULUM = {"n_steps": 1024, "gamma": 0.9, "n_epochs": 10, "learning_rate": 1e-3}
_LANDER = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
_ATARI = {
    "n_steps": 128,
    "n_epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "ent_coef": 0.01,
}
_DQN_CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "net_arch": [256, 256],
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
_DQN_LANDER = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": 4,
    "net_arch": [256, 256],
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
}
_DQN_ATARI = {"learning_rate": 1e-4, "batch_size": 32, "buffer_size": 10_000, "target_update_interval": 1000}

# Both libraries run these with the same hyperparameters. Learning starts at once.
SPEED = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 8, _CARTPOLE, 4096),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", 4, _PENDULUM, 4096),
    "ppo-lander": Task("PPO", "LunarLander-v3", 16, _LANDER, 16384),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 1, _DQN_CARTPOLE | {"learning_starts": 0}, 4096),
    "dqn-lander": Task("DQN", "LunarLander-v3", 1, _DQN_LANDER, 2048),
    "ppo-pong": Task("PPO", "PongNoFrameskip-v4", 8, _ATARI, 1024),
    "dqn-pong": Task("DQN", "PongNoFrameskip-v4", 1, _DQN_ATARI | {"learning_starts": 0, "gradient_steps": 1}, 320),
}

# Stable-Baselines3 runs these with the zoo's settings, and Burnish with its defaults.
_FALLING = {"linear": ("learning_rate", "clip_range"), "clip_range": 0.2}
_SDE = {"use_sde": True, "sde_sample_freq": 4}
SCORE = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 8, _CARTPOLE | _FALLING, 100_000, 475, 400, 2048),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", 16, _ACROBOT | {"normalize": True}, 1_000_000, -90, -110, 4096),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", 4, _PENDULUM | _SDE, 300_000, -220, -330, 4096),
    "ppo-lander": Task("PPO", "LunarLander-v3", 16, _LANDER, 1_000_000, 200, 150, 16384),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 1, _DQN_CARTPOLE, 50_000, 475, 400, 2048, own_steps=100_000),
}

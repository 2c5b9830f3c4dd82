from burnish.trainers.online.config import PPOConfig
from burnish.trainers.online.ppo import PPOTrainer

__all__ = ["PPOConfig", "PPOTrainer"]

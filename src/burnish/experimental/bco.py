from burnish.trainers.bco import BCOTrainer
from burnish.trainers.config import BCOConfig

__all__ = ["BCOConfig", "BCOTrainer"]

from burnish.trainers.config import PRMConfig
from burnish.trainers.reward import PRMTrainer

__all__ = ["PRMConfig", "PRMTrainer"]

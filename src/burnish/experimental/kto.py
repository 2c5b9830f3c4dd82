from burnish.trainers.config import KTOConfig
from burnish.trainers.kto import KTOTrainer

__all__ = ["KTOConfig", "KTOTrainer"]

from burnish.trainers.config import CPOConfig
from burnish.trainers.reference_free import CPOTrainer

__all__ = ["CPOConfig", "CPOTrainer"]

from burnish.trainers.config import ORPOConfig
from burnish.trainers.reference_free import ORPOTrainer

__all__ = ["ORPOConfig", "ORPOTrainer"]

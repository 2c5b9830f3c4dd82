from burnish.trainers.online.config import OnlineDPOConfig
from burnish.trainers.online.dpo import OnlineDPOTrainer

__all__ = ["OnlineDPOConfig", "OnlineDPOTrainer"]

from burnish.trainers.online.distillation import DistillationConfig, DistillationTrainer

__all__ = ["DistillationConfig", "DistillationTrainer"]

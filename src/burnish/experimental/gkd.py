from burnish.trainers.online.gkd import GKDConfig, GKDTrainer

__all__ = ["GKDConfig", "GKDTrainer"]

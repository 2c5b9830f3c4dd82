"""Train agents on Gymnasium and PettingZoo environments."""

from typing import TYPE_CHECKING, Any

from burnish.extras import require
from burnish.imports import exported

if TYPE_CHECKING:
    from burnish.control.agent import Agent
    from burnish.control.catalogue import DQN, MAPPO, MAT, PPO, load
    from burnish.control.envs.batch import Envs, make
    from burnish.control.envs.worker import WorkerError

__all__ = ["DQN", "MAPPO", "MAT", "PPO", "Agent", "Envs", "WorkerError", "load", "make"]

# Lightest first: a name is imported on first use, so that help and worker processes start without torch.
_MODULES = ("envs.worker", "envs.batch", "catalogue")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("gymnasium", extra="control", feature="`burnish.control`")
    return exported(name, __name__, _MODULES)


def __dir__() -> list[str]:
    return __all__

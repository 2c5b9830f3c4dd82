"""The options of `burnish run`, besides those of its trainers. This module imports nothing heavy."""

from dataclasses import dataclass
from typing import Any

from burnish.declare import check, option
from burnish.experience.buffer import READ_ORDERS

_USUAL_LEAD = 4  # steps


@dataclass
class ClusterOptions:
    """For every stage."""

    mode: str = option(
        "both",
        "Explore and train; do one of them, beside another job with the same `output_dir`; or evaluate checkpoints.",
        choices=("both", "explore", "train", "benchmark"),
    )
    use_ray: bool = option(True, "Without it, everything runs in this process, where a debugger can reach it.")
    ray_address: str | None = option(None, "A Ray cluster to join, or `auto`. By default, one is started on loopback.")
    num_trainers: int = option(1, "The trainer's ranks.")
    cpus_per_trainer: float | None = option(None, "By default, 1 on a cluster that is joined, and else an even share.")
    gpus_per_trainer: float | None = option(None, "By default, 1, or a share if there are fewer GPUs than workers.")
    max_restarts: int = option(5, "How often in a row a worker that died is started again.")
    placement_timeout: float = option(60.0, "Seconds to wait for the cluster to make room for a worker.")

    def __post_init__(self) -> None:
        check(self.num_trainers > 0, "`num_trainers` must be positive.")
        check(self.use_ray or self.num_trainers == 1, "Several trainer ranks need `use_ray`.")

    @property
    def trains(self) -> bool:
        return self.mode in ("both", "train")


@dataclass
class ExploringOptions:
    """For a stage that learns from episodes."""

    workflow: str = option("single_turn", "How a task is played: a built-in name, or your own as `module.name`.")
    workflow_options: dict[str, Any] | str | None = option(None, "The workflow's arguments.")
    workflows: dict[str, Any] | str | None = option(
        None, "More that a row's `workflow` may pick, as in {short: {workflow: my.play, turns: 2}}."
    )
    auxiliary_models: dict[str, Any] | str | None = option(
        None, "Models that workflows may ask, as in {judge: {model: NAME, base_url: URL}}."
    )
    task_timeout: float = option(600.0, "Seconds for one attempt at an episode. A row's `task_timeout` overrides it.")
    task_retries: int = option(2, "Further attempts at an episode that fails or times out.")
    reward_timeout: float | None = option(None, "Seconds to await a reward that comes later. By default, for ever.")

    num_explorers: int = option(1, "Workers that play tasks, each with a copy of the model.")
    cpus_per_explorer: float | None = option(None, "As `cpus_per_trainer`.")
    gpus_per_explorer: float | None = option(None, "As `gpus_per_trainer`.")
    max_concurrent_episodes: int = option(256, "Most episodes that one explorer plays at once.")

    sync_interval: int = option(1, "Steps between sending weights to the explorers.")
    max_staleness: int | None = option(
        None,
        "Most steps between an episode's oldest weights and the step that learns from it. 0 is lock-step, and -1 is "
        "no bound. Older episodes are discarded. By default none is discarded, and explorers run up to "
        f"{_USUAL_LEAD - 1} more steps ahead than `sync_interval`.",
    )
    weight_transport: str = option(
        "object_store",
        "How weights travel. Between separate jobs, it is always checkpoint.",
        choices=("object_store", "collective", "checkpoint"),
    )
    weight_bucket_mb: float = option(256.0, "Weights travel in pieces of about this size.")

    buffer_url: str | None = option(
        None, "An SQLAlchemy URL of SQLite or PostgreSQL, or `queue` for memory. By default, SQLite in `output_dir`."
    )
    buffer_order: str = option("fifo", "Which groups a step reads first.", choices=READ_ORDERS)
    buffer_max_uses: int = option(1, "How many steps may read a group.")
    buffer_capacity: int = option(100_000, "Most groups that are unread or await rewards.")
    buffer_keeps_used: bool = option(True, "Keep episodes in the database after a checkpoint has learned from them.")
    buffer_timeout: float = option(300.0, "Seconds to wait for a database that has gone away.")

    eval_datasets: dict[str, Any] | str | None = option(
        None, "Task sets to evaluate on, by name: each a file or Hub id, or {path, name, split}."
    )
    benchmark_checkpoints: str = option("latest", "What benchmark mode evaluates: latest, all, or a model's folder.")

    def __post_init__(self) -> None:
        positive = ("task_timeout", "num_explorers", "max_concurrent_episodes", "sync_interval", "weight_bucket_mb")
        for name in (*positive, "buffer_max_uses", "buffer_capacity", "reward_timeout"):
            check(getattr(self, name) is None or getattr(self, name) > 0, f"`{name}` must be positive.")
        check(self.task_retries >= 0, "`task_retries` must not be negative.")
        check(
            self.staleness is None or self.staleness >= self.sync_interval - 1,
            f"With a `sync_interval` of {self.sync_interval}, `max_staleness` must be at least "
            f"{self.sync_interval - 1}, or the trainer would wait for episodes that cannot come.",
        )

    @property
    def staleness(self) -> int | None:
        if self.max_staleness is None:
            return self.sync_interval - 1 + _USUAL_LEAD
        return None if self.max_staleness == -1 else self.max_staleness

    def oldest_version(self, step: int) -> int:
        """Of the weights with which a step's tasks may start. The first step is 0."""
        return 0 if self.staleness is None else max(step - self.staleness, 0)

"""Show and keep a run's metrics."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

from burnish import disk
from burnish.control.algorithms.learner import Progress
from burnish.control.options import AgentOptions
from burnish.extras import require
from burnish.runs.metrics import MetricsWriter
from burnish.runs.outputs import CURVE, METRICS

Log: TypeAlias = Callable[[Mapping[str, Any]], None]


def check_installed(options: AgentOptions) -> None:
    for name in options.report_to:
        require(name, extra="tracking", feature=f"`report_to={name}`")


@contextmanager
def monitor(options: AgentOptions, run: str, start: Progress) -> Iterator[Log]:
    """Gives a function that sends a line of metrics wherever the options ask."""
    with ExitStack() as stack:
        logs = [] if options.disable_tqdm else [stack.enter_context(_progress_bar(start))]
        if options.output_dir:
            folder = Path(options.output_dir)
            logs.append(stack.enter_context(_files(folder, start.steps)))
            if "tensorboard" in options.report_to:
                logs.append(stack.enter_context(_tensorboard(folder, start.steps)))
            if "wandb" in options.report_to:
                logs.append(stack.enter_context(_wandb(folder, run, options)))

        def log(metrics: Mapping[str, Any]) -> None:
            for each in logs:
                each(metrics)

        yield log


@contextmanager
def _progress_bar(start: Progress) -> Iterator[Log]:
    with importlib.import_module("tqdm").tqdm(total=start.goal, initial=start.steps, unit="step") as bar:

        def log(metrics: Mapping[str, Any]) -> None:
            if "mean_return" in metrics:
                bar.set_postfix_str(f"return={metrics['mean_return']:.4g}", refresh=False)
            bar.update(min(metrics["step"], start.goal) - bar.n)

        yield log


@contextmanager
def _files(folder: Path, steps: int) -> Iterator[Log]:
    """Lines from after the checkpoint are dropped, since those steps will be taken again."""
    writer = MetricsWriter(folder / METRICS)
    writer.truncate(steps)
    try:
        yield lambda metrics: writer.append([metrics])
    finally:
        _draw(writer.read(), folder / CURVE)


def _draw(lines: list[dict[str, Any]], path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("mean_return", "Training", ".-"), ("eval/mean_return", "Evaluation", "o-")):
        if points := [(line["step"], line[name]) for line in lines if line.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=3)
            axes.legend()
    axes.set(xlabel="Step", ylabel="Mean return")
    with disk.replacing(path) as draft:
        figure.savefig(draft, format="png", dpi=110)


@contextmanager
def _tensorboard(folder: Path, steps: int) -> Iterator[Log]:
    module = importlib.import_module("torch.utils.tensorboard")
    with module.SummaryWriter(folder / "tensorboard", purge_step=steps + 1) as writer:

        def log(metrics: Mapping[str, Any]) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])

        yield log


@contextmanager
def _wandb(folder: Path, run: str, options: AgentOptions) -> Iterator[Log]:
    wandb = importlib.import_module("wandb")
    with wandb.init(id=run, name=folder.name, dir=folder, config=asdict(options), resume="allow") as session:
        session.define_metric("*", step_metric="step")
        yield lambda metrics: session.log(dict(metrics))

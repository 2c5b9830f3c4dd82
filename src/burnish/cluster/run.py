"""Carry out a run's stages, in one of the modes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from burnish.cluster.exploring import Tasks
from burnish.cluster.folder import RunFolder
from burnish.cluster.hosts import Demand, Host, LocalHost, RayHost, connected
from burnish.cluster.learner import OfflineLearner
from burnish.cluster.modes import Modes
from burnish.cluster.resuming import prepare_resume, record_start
from burnish.cluster.stage import DataStage, OfflineStage, OnlineStage, Stage
from burnish.cluster.team import Team
from burnish.cluster.waiting import first_of
from burnish.runs.outputs import DATA_STAGE_OUTPUTS
from burnish.signals import Interrupted, Interruption, holding_signals
from burnish.trainers.checkpoints import saved_steps

_REPORT_SECONDS = 1.0


def run_stages(
    stages: Sequence[Stage],
    tasks: Mapping[str, Callable[[], Tasks]],
    folder: RunFolder,
    resume: bool,
    variables: Mapping[str, str],
) -> bool:
    """`tasks` gives those of each online stage, once its turn has come. `variables` are set in each worker.

    Returns False if every stage had finished already.
    """
    cluster = stages[0].cluster
    subdirectories = [stage.name for stage in stages if stage.folder != folder.path]
    with folder.claimed(cluster.mode, resume, subdirectories):
        if cluster.mode == "benchmark":
            stages = [stage for stage in stages if isinstance(stage, OnlineStage)][-1:]
        else:
            prepare_resume(stages, tasks, folder, resume)
            stages = [stage for stage in stages if not folder.is_finished(stage.name)]
        if not stages:
            return False
        with connected(cluster):
            hosts = [
                RayHost(cluster, _demands(stage), variables)
                if cluster.use_ray and not isinstance(stage, DataStage)
                else None
                for stage in stages
            ]
            for stage, host in zip(stages, hosts, strict=True):
                stage.folder.mkdir(exist_ok=True)
                record_start(stage, tasks, folder)
                trains = cluster.trains and not isinstance(stage, DataStage)
                with holding_signals(trains) as interruption, suppress(Interrupted):
                    asyncio.run(_run_stage(host or LocalHost(), stage, tasks, folder, interruption))
    return True


def _demands(stage: Stage) -> dict[str, Demand]:
    cluster, demands = stage.cluster, {}
    if cluster.trains:
        demands["trainer"] = Demand(cluster.num_trainers, cluster.cpus_per_trainer, cluster.gpus_per_trainer)
    if cluster.mode != "train" and isinstance(stage, OnlineStage):
        own = stage.exploring
        demands["explorer"] = Demand(own.num_explorers, own.cpus_per_explorer, own.gpus_per_explorer)
    return {role: each._replace(gpus=0) if stage.use_cpu else each for role, each in demands.items()}


async def _run_stage(
    host: Host, stage: Stage, tasks: Mapping[str, Callable[[], Tasks]], folder: RunFolder, interruption: Interruption
) -> None:
    mode = stage.cluster.mode
    if isinstance(stage, OnlineStage):
        await getattr(Modes(host, stage, tasks[stage.name](), folder, interruption), mode)()
    elif mode == "explore":
        await until_finished(folder, stage)
    elif isinstance(stage, DataStage):
        folder.directory.reserve(*(f"{stage.name}/{name}" for name in DATA_STAGE_OUTPUTS))
        folder.write_metrics(stage.name, [{**stage.curate(), "step": 0}])
    else:
        assert isinstance(stage, OfflineStage)
        await _fit(host, stage, folder, interruption)
    if stage.cluster.trains:
        folder.finish(stage.name, stage.settings)


async def until_finished(folder: RunFolder, stage: Stage) -> None:
    while not folder.is_finished(stage.name):
        await asyncio.sleep(_REPORT_SECONDS)


async def _fit(host: Host, stage: OfflineStage, folder: RunFolder, interruption: Interruption) -> None:
    team = Team(host, stage, OfflineLearner, stage)

    async def report() -> None:
        folder.write_metrics(stage.name, (await team.call("report")).entries)

    async def keep_reporting() -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            await report()
            if interruption:
                await team.call("interrupt")

    async def attempt() -> None:
        folder.update(trained=True)
        checkpoint = stage.find_checkpoint()
        folder.rewind_metrics(stage.name, checkpoint)
        has_finished = await first_of(team.call("fit", checkpoint), keep_reporting())
        await report()
        if not has_finished:
            raise Interrupted

    await team.carry_out(attempt, lambda: saved_steps(stage.folder), interruption)

"""What all tabs share: the runs, the workers, and launching and stopping."""

import asyncio
import os
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from burnish.declare import check
from burnish.studio import jobs, processes, ray_jobs
from burnish.studio.checks import check_config
from burnish.studio.curves import Curves
from burnish.studio.document import to_yaml
from burnish.studio.drafts import DraftStore
from burnish.studio.fields import CONTROL_RESUME, Config
from burnish.studio.labels import Labels
from burnish.studio.runs import Run, Runs
from burnish.studio.scoring_session import RewardQueue
from burnish.studio.supervisor import encode_order
from burnish.studio.worker import Worker

_STOPPING_SECONDS = 30.0


class Cluster(NamedTuple):
    address: str  # of Ray's Jobs API
    gpus: float = 0  # for the job's own process


def _resolve_output_dir(config: Config) -> Path:
    check(bool(config.get("output_dir")), "Name the run's directory with `output_dir`.")
    return Path(str(config["output_dir"])).expanduser().resolve()


def _build_command_line(command: str, config: Config, output_dir: Path) -> tuple[list[str], str | None]:
    """Return the arguments of `burnish`, and the YAML for `--config` if the command takes one."""
    if command != CONTROL_RESUME:
        return command.split(), to_yaml(config | {"output_dir": str(output_dir)})
    flags = (f"--{name}={value}" for name, value in config.items() if name != "output_dir" and value is not None)
    return [*command.split(), str(output_dir), *flags], None


class Workspace:
    def __init__(self, root: Path) -> None:
        self.runs = Runs(root)
        # A large dataset, or a cluster that does not answer, holds up no form.
        self.checker, self.reader, self._ray = Worker(120), Worker(1800), Worker(30)
        self.curves_of, self._labels_at = lru_cache(maxsize=64)(Curves), lru_cache(maxsize=None)(Labels)
        self.drafts, self.reward_queue = DraftStore(), RewardQueue()
        self.ray_faults: dict[str, str] = {}  # why a job could not be asked after, by its id
        self._on_ray: dict[str, jobs.Job] = {}

    def close(self) -> None:
        for worker in (self.checker, self.reader, self._ray):
            worker.close()

    def labels_at(self, name: str) -> Labels:
        return self._labels_at(Path(name).expanduser().resolve())

    def new_folder(self, command: str) -> str:
        folders = (self.runs.root / f"{command.split()[0]}-{number}" for number in count(1))
        return self.as_typed(next(each for each in folders if not each.exists()))

    @staticmethod
    def as_typed(folder: Path) -> str:
        return os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)

    async def all_runs(self) -> list[Run]:
        return [self._watched(run) for run in await asyncio.to_thread(self.runs.all)]

    async def run_named(self, name: str) -> Run:
        return self._watched(await asyncio.to_thread(self.runs.named, name))

    async def check(self, command: str, config: Config) -> str:
        """Raise ValueError if the launch would be refused. Return any warning."""
        output_dir = _resolve_output_dir(config)
        warning = await self.checker.call(check_config, command, config | {"output_dir": self.as_typed(output_dir)})
        await asyncio.to_thread(jobs.raise_if_running, output_dir, command, config)
        return warning

    async def launch(self, command: str, config: Config, modules: Path | None, cluster: Cluster | None) -> str:
        """Returns the run's name."""
        if cluster:
            await self._ray.call(ray_jobs.reach, cluster.address)
            if command == "run" and not config.get("ray_address"):
                config = config | {"ray_address": "auto"}  # or it would start a cluster within the cluster
        await self.check(command, config)
        folder = _resolve_output_dir(config)
        job = await asyncio.to_thread(jobs.claim, folder, command, config, modules)
        order = encode_order(*_build_command_line(command, config, folder), job.folder, modules)
        try:
            if cluster:
                await self._ray.call(ray_jobs.submit, cluster.address, job.id, order, cluster.gpus)
                jobs.announce(job, ray_address=cluster.address)
            else:
                jobs.announce(job, pid=await asyncio.to_thread(processes.start, job.id, order, job.log))
        except (ValueError, OSError) as error:
            jobs.announce(job, pid=0).close(None, f"It could not be started: {error}")
        await asyncio.to_thread(self.runs.remember, folder)
        return self.runs.name_of(folder)

    async def stop(self, run: Run) -> None:
        await asyncio.gather(*(self._stop(job) for job in run.jobs if not job.end))

    async def _stop(self, job: jobs.Job) -> None:
        check(job.is_ours, f"This run was launched from {job.record['host']}. Stop it from a studio there.")
        with job.stopping():
            if job.ray_address:
                await self._ray.call(ray_jobs.stop, job.ray_address, job.id)
            else:
                await asyncio.to_thread(processes.stop, job.id, _STOPPING_SECONDS)

    def _watched(self, run: Run) -> Run:
        if run.state in jobs.GOING:
            self._on_ray |= {job.id: job for job in run.jobs if job.ray_address and job.is_ours}
        return run

    async def ask_ray(self) -> None:
        """After the jobs that a page has shown since the last time. One may have ended before its supervisor began."""
        watched, self._on_ray = self._on_ray, {}
        for job in watched.values():
            try:
                if not job.end and (ending := await self._ray.call(ray_jobs.ending, job.ray_address, job.id)):
                    job.close(*ending)
                self.ray_faults.pop(job.id, None)
            except ValueError as error:
                self.ray_faults[job.id] = str(error)

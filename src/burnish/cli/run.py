"""`burnish run` and `burnish serve`. Every stage is checked before any begins."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from burnish.cli.usage import EXPLORING_METHODS
from burnish.declare import check
from burnish.experience.options import GatewayOptions, check_gateway
from burnish.extras import require
from burnish.runs.preflight import check_output_directory


def run(command: str, arguments: Sequence[str]) -> None:
    for module in ("sqlalchemy", "tenacity", *["aiohttp"] * (command == "serve")):
        require(module, extra="cluster", feature=f"`burnish {command}`")
    from burnish.cli.stages import place_plans, read_plans
    from burnish.cluster.folder import RunFolder
    from burnish.cluster.run import run_stages
    from burnish.cluster.stage import DataStage, OnlineStage

    plans, variables = read_plans(arguments)
    first = plans[0].namespace
    check(bool(first.model_name_or_path), "Name the model with `model_name_or_path`.")
    check(bool(first.output_dir), "Name the run's folder with `--output_dir`.")
    resume = str(first.resume_from_checkpoint or False).lower()
    check(resume in ("true", "false"), "`resume_from_checkpoint` is true or false here: a run goes on from its latest.")
    folder = RunFolder(Path(first.output_dir).resolve())
    place_plans(plans, folder.path)
    stages = [plan.stage() for plan in plans]
    online = {at: stage for at, stage in enumerate(stages) if isinstance(stage, OnlineStage)}
    mode = "serve" if command == "serve" else stages[0].cluster.mode
    stage_names = [stage.name for stage in stages] if len(stages) > 1 else []
    check_output_directory(folder.path, "run", resume=resume == "true", mode=mode, stage_names=stage_names)
    needs_episodes = command == "serve" or not stages[0].cluster.trains
    check(bool(online) or not needs_episodes, f"No stage has the `method` {' or '.join(EXPLORING_METHODS)}.")

    if command == "serve":
        from burnish.cluster.serve import serve

        at, options = max(online), plans[max(online)].build(GatewayOptions)
        check_gateway(options)
        with folder.claimed("serve", resume == "true", stage_names):
            asyncio.run(serve(online[at], stages[at - 1] if at else None, options, folder))
        return
    tasks = {plan.name: plan.tasks_on_demand(stage, first) for plan, stage in zip(plans, stages, strict=True)}
    has_run = run_stages(stages, tasks, folder, resume == "true", variables)
    *_, last = (stage for stage in stages if not isinstance(stage, DataStage))
    if not has_run:
        print(f"The run has already finished, and its model is in {last.folder}. Raise `max_steps` to continue it.")
    elif stages[0].cluster.trains:
        print(f"Saved the model in {last.folder}.")

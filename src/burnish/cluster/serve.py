"""An explorer whose episodes come over HTTP."""

import asyncio
from contextlib import suppress
from itertools import count

from burnish.cluster.explorer import Explorer
from burnish.cluster.folder import RunFolder, weights_folder
from burnish.cluster.modes import opened_buffer
from burnish.cluster.run import until_finished
from burnish.cluster.stage import OnlineStage, Stage
from burnish.cluster.waiting import POLL_SECONDS
from burnish.cluster.weights import InFiles
from burnish.experience.gateway import serving
from burnish.experience.options import GatewayOptions


async def serve(stage: OnlineStage, before: Stage | None, options: GatewayOptions, folder: RunFolder) -> None:
    """Until it is cancelled. It takes up the weights of a trainer that has the same folder."""
    if before is not None and not folder.is_finished(before.name):
        print(f"Waiting for the stage {before.name} to finish.", flush=True)
        await until_finished(folder, before)
    explorer, loads, loaded = Explorer(stage), count(), None

    async def catch_up() -> None:
        nonlocal loaded
        if (latest := InFiles.latest(weights_folder(stage.folder))) and latest != loaded:
            with suppress(FileNotFoundError):  # newer ones have taken their place
                await explorer.load(latest, next(loads))
                loaded = latest

    try:
        await catch_up()
        with opened_buffer(stage, explorer.config, folder) as buffer:
            async with serving(explorer.policy, buffer, options) as url:
                print(f"Serving at {url}", flush=True)
                while True:
                    await asyncio.sleep(POLL_SECONDS)
                    await catch_up()
    finally:
        await explorer.close()

import asyncio

import pytest

from burnish.background import within
from burnish.cluster.waiting import wait_or_poll


@pytest.mark.parametrize("turns_between", range(4))
@pytest.mark.parametrize("wait", [lambda event: wait_or_poll(event, 9), lambda event: within(9, event.wait())])
def test_a_cancellation_just_as_the_wait_ends_is_not_lost(wait, turns_between):
    """The loop that waited would run on, and the command would never end."""

    async def loop(event):
        await wait(event)
        await asyncio.sleep(1)

    async def race():
        task = asyncio.ensure_future(loop(event := asyncio.Event()))
        await asyncio.sleep(0.001)
        event.set()
        for _ in range(turns_between):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(race())

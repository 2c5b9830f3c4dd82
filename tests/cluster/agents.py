"""Workflows and rewards that the tests name. Workers import this, so it imports little."""

import asyncio
import random
import zlib
from collections import Counter

ATTEMPTS = Counter()


def rate(text):
    return zlib.crc32(text.encode()) % 1000 / 1000


def by_text(completions, **_):
    return [rate(completion[-1]["content"]) for completion in completions]


def constant(completions, **_):
    return [7.0] * len(completions)


async def uneven(model, task, auxiliary):
    """Some tasks take far longer than others."""
    await asyncio.sleep(random.Random(task.seed).choice([0, 0, 0, 0.15]))
    await model.chat(task.messages)


async def unreliable(model, task, auxiliary):
    """The row's `fault` says what it does."""
    fault = task.row["fault"]
    attempt = ATTEMPTS[fault] = ATTEMPTS[fault] + 1
    reply = await model.chat(task.messages)
    if fault == "always" or (fault == "at first" and attempt <= 4):
        raise ConnectionError("the simulator is down")
    await asyncio.sleep({"hangs": 999, "slow": 1}.get(fault, 0))
    return {"reward": rate(reply["content"]), "recovered": fault == "at first"}


class Judged:
    """Counts the instances that are made and closed."""

    made = closed = 0

    def __init__(self, question):
        self._question = question
        Judged.made += 1

    async def run(self, model, task, auxiliary):
        reply = await model.chat(task.messages)
        verdict = await auxiliary["judge"].chat([{"role": "user", "content": self._question + reply["content"]}])
        return rate(verdict["content"])

    def close(self):
        Judged.closed += 1

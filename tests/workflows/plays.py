"""Play episodes with a model whose words are given."""

import asyncio
import inspect
import json
import pkgutil
from contextlib import asynccontextmanager
from functools import cache

from burnish.data.prompts import PromptEncoder
from burnish.generation.protocol import Sampling
from burnish.rollout.model import Model, Policy
from burnish.rollout.service import GeneratorService
from burnish.workflows import BUILT_IN, Task
from tests import tiny
from tests.online.runs import Scripted

END = 3
tokenizer = cache(tiny.tokenizer)


def built_in(name, **options):
    return pkgutil.resolve_name(BUILT_IN[name])(**options)


def act(*actions):
    return [f"Let me see.\n<action>{action}</action>" for action in actions]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


@asynccontextmanager
async def closing(workflow):
    try:
        yield workflow
    finally:
        if hasattr(workflow, "close") and inspect.isawaitable(closed := workflow.close()):
            await closed


async def episode(workflow, row, replies, auxiliary=None, context=100_000):
    """The outcome, and the model's handle. The last of the replies repeats."""
    left = list(replies)
    generator = Scripted(lambda _: [*tokenizer().encode(left.pop(0) if left[1:] else left[0]), END])
    generator.max_length = context
    service = GeneratorService(generator)
    model = Model(Policy(service, PromptEncoder(processing_class=tokenizer()), Sampling(stop_ids=(END,)), 500))
    try:
        if hasattr(workflow, "check_row"):
            workflow.check_row(row)
        return await workflow.run(model, Task(row, "id", seed=7), auxiliary or {}), model
    finally:
        await service.close()


def play(workflow, *arguments, **options):
    async def whole():
        async with closing(workflow):
            return await episode(workflow, *arguments, **options)

    return asyncio.run(whole())


def seen(model, turn=-1):
    """The text of each message that the model was shown in a turn."""
    return [message["content"] for message in model.turns[turn].prompt]

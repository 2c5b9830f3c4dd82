"""A slow game of a few turns: the wind blows from one side, and the way home is with the wind."""

import asyncio
import random

OPPOSITE = {"north": "south", "south": "north", "east": "west", "west": "east"}


async def play(model, task, auxiliary, seconds_per_turn=0.05):
    weather = random.Random(task.seed)  # a group's episodes meet the same winds
    turns = int(task.row["turns"])
    messages, right = [{"role": "system", "content": task.prompt}], 0
    for _ in range(turns):
        wind = weather.choice(list(OPPOSITE))
        messages.append({"role": "user", "content": f"the wind blows from {wind}"})
        messages.append(await model.chat(messages))
        right += messages[-1]["content"].strip() == OPPOSITE[wind]
        await asyncio.sleep(seconds_per_turn)
    return {"reward": right / turns, "got_home": right == turns}

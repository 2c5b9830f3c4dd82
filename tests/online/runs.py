"""Short online runs, and ways to fix what they sample."""

from contextlib import nullcontext

import numpy as np
import torch

from burnish.generation.protocol import Completion, Generator
from tests import tiny
from tests.trainers import runs

STOP_IDS = [3, *range(100, 130)]  # so that a random model's completions end at many lengths


def save_model(folder, family="llama", **overrides):
    model = tiny.model(family, **overrides)
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def share_low(completion_ids, **_):
    """With a little more, so that rewards are seldom equal."""
    return [sum(token < 200 for token in ids) / len(ids) + ids[0] ** 0.5 / 1000 for ids in completion_ids]


def shortness(completion_ids, **_):
    return [1 / len(ids) for ids in completion_ids]


def build(method, model, output_dir, rewards=share_low, rows=None, trainer=None, **options):
    sizes = {"response_length": 12} if method == "PPO" else {"num_generations": 4, "max_completion_length": 12}
    options = {"per_device_train_batch_size": 8, **sizes, **options}
    arguments = ({"reward_funcs": rewards} if rewards else {}) | (trainer or {})
    rows = tiny.rows("chat_prompts", 16) if rows is None else rows
    return runs.build(method, model, rows, output_dir, trainer=arguments, **options)


def train(*arguments, **options):
    trainer = build(*arguments, **options)
    trainer.train()
    return trainer


def record_episodes(trainer):
    """A list that gets each batch of episodes."""
    batches, collect = [], trainer._collector.collect

    def recording(*arguments):
        episodes, metrics = collect(*arguments)
        batches.append(episodes)
        return episodes, metrics

    trainer._collector.collect = recording
    return batches


def replay_in_trl(trainer, batches):
    """Have TRL's model say what Burnish's did. Each prompt must come in the same place."""
    episodes = iter([episode for batch in batches for episode in batch])

    def generate(input_ids, attention_mask, **_):
        completions = []
        for ids, mask in zip(input_ids, attention_mask, strict=True):
            episode = next(episodes)
            assert ids[mask.bool()].tolist() == episode.prompt_ids.tolist()
            completions.append(torch.from_numpy(episode.completion_ids))
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(completions, batch_first=True)], dim=1)

    trainer.model.generate = generate


class Scripted(Generator):
    """`speak` gets a request, and gives the ids to answer with."""

    def __init__(self, speak):
        self._speak, self._asked = speak, []

    def session(self):
        return nullcontext()

    def add(self, request):
        self._asked.append(request)

    def step(self):
        asked, self._asked = self._asked, []
        said = [np.array(self._speak(request)[: request.max_tokens]) for request in asked]
        stops = [
            "stop_id" if ids[-1] in each.sampling.stop_ids else "length" for each, ids in zip(asked, said, strict=True)
        ]
        return [(request, Completion(ids, stop, None)) for request, ids, stop in zip(asked, said, stops, strict=True)]


def script(trainer, speak):
    trainer.generator = trainer._collector.generator = Scripted(speak)

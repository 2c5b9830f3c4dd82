"""One step on stale episodes with branches, against the formula on one call at a time."""

import asyncio

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from burnish.cli.stages import read_plans
from burnish.cluster.hosts import Shared
from burnish.cluster.learner import Learner, Lesson, Rank
from burnish.cluster.stage import Pace
from burnish.data.sample import IGNORE, Sample
from burnish.experience.buffer import Record
from burnish.generation.protocol import Completion
from burnish.rollout.calls import Call, encode_calls
from tests import tiny
from tests.cluster.runs import command

RANDOM = np.random.default_rng(0)


def call_after(model, context):
    """Its log-probs are as if from other weights."""
    prompt, said = np.append(context, RANDOM.integers(4, 300, 3)).astype(np.int64), RANDOM.integers(4, 300, 4)
    sample = Sample(np.append(prompt, said), np.append(np.full(len(prompt), IGNORE), said))
    logps = tiny.plain_logps(model, sample)
    sampled = logps.detach().numpy() + RANDOM.normal(0, 0.3, 4).astype(np.float32)
    return Call(prompt, Completion(said, "stop_id", sampled), version=0), logps - torch.from_numpy(sampled)


def test_a_step_equals_the_clipped_loss_of_each_call(policy_dir, tmp_path):
    model, rewards = AutoModelForCausalLM.from_pretrained(policy_dir), torch.tensor([0.0, 1.0, 0.5, 2.0])
    records, losses = [], []
    for number, advantage in enumerate((rewards - rewards.mean()) / (rewards.std() + 1e-4)):
        first = call_after(model, [5, 6])
        calls, log_ratios = zip(first, *(call_after(model, first[0].ids) for _ in range(number)), strict=True)
        records.append(Record(str(number), encode_calls(calls), 0, rewards[number].item()))
        ratio = torch.cat(log_ratios).exp()
        losses.append(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean())
    torch.stack(losses).mean().backward()

    options = {"loss_type": "grpo", "per_device_train_batch_size": 4, "max_tokens_per_pack": 20}
    (plan,), _ = read_plans(command(policy_dir, tmp_path, **options)[1:])
    learner = Learner(plan.stage(), Pace(groups=1, steps=1, save_steps=None, eval_steps=None), Rank(0, 1, tmp_path))

    async def one_step():
        await learner.begin(None)
        await learner.step(Lesson(Shared(records), [False] * 4, {}))
        await learner.close()

    asyncio.run(one_step())
    for found, before in zip(learner._trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(found, before - 0.05 * before.grad, rtol=1e-4, atol=1e-6)

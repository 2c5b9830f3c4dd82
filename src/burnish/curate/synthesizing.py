"""The step `synthesize`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from burnish.curate.asking import Ask, Reply, Speaker, asks_for
from burnish.curate.content import numbers, words
from burnish.curate.converting import remade
from burnish.curate.items import Bench, Item, batched
from burnish.curate.layouts import Example, Said, text_of
from burnish.curate.options import SynthesizeOptions
from burnish.curate.rating import Judge, Rewarder
from burnish.data.rows import DataError, as_messages


class _Job(NamedTuple):
    item: Item
    example: Example
    replies: list[Reply]  # those that are whole


class _Rejected(Exception):
    """With a reason, and the cause in words."""


class Synthesizing:
    def __init__(self, options: SynthesizeOptions) -> None:
        self._options, self._model = options, Speaker(options, "The model", options.skip_failures)
        self._judge, self._rewarder = Judge(options), Rewarder(options)

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        with ExitStack() as stack:
            for speaker in (self._model, self._judge.speaker):
                stack.enter_context(speaker.session(bench.folder))
            for batch in batched(enumerate(items), self._options.batch_size):
                jobs = self._answered(batch, bench)
                for job, rewards in zip(jobs, self._rated(jobs), strict=True):
                    try:
                        rewrites = self._options.make == "prompts"
                        yield from self._rewritten(job, bench) if rewrites else [self._best(job, rewards, bench)]
                    except _Rejected as rejection:
                        bench.drop(job.item, *rejection.args)

    def _answered(self, batch: Sequence[tuple[int, Item]], bench: Bench) -> list[_Job]:
        options, jobs, asks = self._options, list[_Job](), list[Ask]()
        for number, item in batch:
            try:
                example = Example.of(item.row)
                if options.make != "prompts" and (self._model.is_remote or self._model.local.chats):
                    example = example.as_chat()  # the new row trains in the context that wrote it
                own = asks_for(example, self._prompt(example), (options.seed, number), options.samples)
            except DataError as error:
                bench.drop(item, "malformed", str(error))
            else:
                asks += [Ask(ask.prompt, ask.seed) for ask in own] if options.make == "prompts" else own
                jobs.append(_Job(item, example, []))
        if options.has_rewards:
            self._rewarder.prepare([job.example for job in jobs])
        replies = iter(self._model.answer(asks))
        for job in jobs:
            own_replies = list(islice(replies, options.samples))
            job.replies.extend(reply for reply in own_replies if reply.is_whole and _says_something(reply.said))
            if not job.replies:
                cause = "each reply is empty, or was cut short. See `max_new_tokens`"
                bench.drop(job.item, "no_reply", next((each.failure for each in own_replies if each.failure), cause))
        return [job for job in jobs if job.replies]

    def _prompt(self, example: Example) -> Said:
        options, prompt = self._options, example.prompt
        if options.make == "prompts":
            prompt = as_messages(f"{options.instruction}\n\n{_last_request(prompt)[1]}", "user")
        if not options.system:
            return prompt
        first, *others = turns = as_messages(prompt, "user")
        if first["role"] == "system":  # many templates take only one
            return [first | {"content": f"{options.system}\n\n{first['content']}"}, *others]
        return as_messages(options.system, "system") + turns

    def _rated(self, jobs: Sequence[_Job]) -> list[list[float]]:
        """A judge's grade is added to the rewards. An answer that either could not rate has NaN."""
        options, cases = self._options, [(job.example, reply) for job in jobs for reply in job.replies]
        totals = self._rewarder.totals(cases) if options.has_rewards else [0.0] * len(cases)
        if options.judge_model:
            grades = self._judge.grades([(example.prompt, reply.said, example.task) for example, reply in cases])
            totals = [
                math.nan if isinstance(each, str) else total + each for total, each in zip(totals, grades, strict=True)
            ]
        remaining = iter(totals)
        return [list(islice(remaining, len(job.replies))) for job in jobs]

    def _best(self, job: _Job, rewards: Sequence[float], bench: Bench) -> Item:
        options, item = self._options, job.item
        rated = [
            (reward, reply.said) for reward, reply in zip(rewards, job.replies, strict=True) if not math.isnan(reward)
        ]
        if not rated:
            raise _Rejected("unrated", "no reply got a reward or a grade")
        high, best = max(rated, key=lambda each: each[0])
        if options.min_reward is not None and high < options.min_reward:
            raise _Rejected("low_reward", f"the best reply earned {high:g}")
        if options.min_reward is None and options.is_rated and not any(reward for reward, _ in rated):
            raise _Rejected("low_reward", "every reply earned 0. To keep such rows, set `min_reward` to 0")
        answers, scores = {"completion": best}, {"reward": high} if options.is_rated else {}
        if options.make == "pairs":
            low, worst = min(
                (each for each in rated if each[1] != best), key=lambda each: each[0], default=(high, best)
            )
            if high - low <= options.min_margin:
                raise _Rejected("no_preference", f"the replies' rewards differ by {high - low:g}")
            answers, scores = {"chosen": best, "rejected": worst}, scores | {"rejected_reward": low}

        rest = {name: value for name, value in job.example.rest.items() if name != "text"}  # it has the old answer
        row = {"prompt": job.example.prompt, **answers, **rest}
        raters = ", ".join([*self._rewarder.names, *filter(None, [options.judge_model])])
        # What was said of the old answer does not hold for the new one.
        kept = {name: value for name, value in item.scores.items() if name in ("pass_rate", "learnability")}
        marks = {name: model for name, model in item.model_made.items() if name in kept or name not in item.scores}
        made = remade(replace(item, scores=kept | scores, model_made=marks), row, bench)
        made.model_made |= dict.fromkeys(answers, self._model.name) | dict.fromkeys(scores, raters)
        return made

    def _rewritten(self, job: _Job, bench: Bench) -> list[Item]:
        example = job.example
        at, original = _last_request(example.prompt)
        old, texts, fault = words(original), dict[tuple[str, ...], str](), "it is the same as before"
        for text in (text_of(reply.said).strip() for reply in job.replies):
            new = words(text)
            if self._options.keep_numbers and set(numbers(new)) != set(numbers(old)):
                fault = f"its numbers differ: {text:.200}"
            elif new and new != old:
                texts.setdefault(tuple(new), text)
        if not texts:
            raise _Rejected("bad_rewrite", fault)
        made = []
        for text in texts.values():
            prompt: Said = text + original[len(original.rstrip()) :]  # an answer may count on the closing space
            if isinstance(turns := example.prompt, list):
                prompt = [*turns[:at], turns[at] | {"content": text}, *turns[at + 1 :]]
            row = _with_prompt(example._replace(prompt=prompt))
            marks = {name: model for name, model in job.item.model_made.items() if name not in job.item.scores}
            made.append(item := remade(replace(job.item, scores={}, model_made=marks), row, bench))
            item.model_made["messages" if "messages" in row else "prompt"] = self._model.name
        return made


def _with_prompt(example: Example) -> dict[str, object]:
    """In the layout that it came in. A `text` beside the prompt would still have the old wording."""
    example = example._replace(rest={name: value for name, value in example.rest.items() if name != "text"})
    return example.rows(example.layout)[0]


def _last_request(prompt: Said) -> tuple[int, str]:
    for at, turn in reversed(list(enumerate(as_messages(prompt, "user")))):
        if turn["role"] == "user" and isinstance(turn["content"], str):
            return at, turn["content"]
    raise DataError("it has no user's text to rewrite")


def _says_something(said: Said) -> bool:
    return bool(text_of(said).strip() or (isinstance(said, list) and said[-1].get("tool_calls")))

"""The step `score`."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice

import numpy as np

from burnish.curate.asking import Reply, Speaker, asks_for
from burnish.curate.content import content_of, squeezed
from burnish.curate.items import Bench, Item, Spool, batched
from burnish.curate.layouts import Example
from burnish.curate.options import ScoreOptions
from burnish.curate.rating import Judge, Rewarder
from burnish.curate.shingles import Corpus
from burnish.data.rows import DataError

DIVERSITY_WIDTH = 8  # bytes in a shingle
_GIVES = {
    "loss": ("loss", "difficulty"),
    "pass_rate": ("pass_rate", "difficulty", "learnability"),
    "quality": ("quality",),
}
_PATIENCE = 256  # rows without any score, after which the data or the model is taken to be the wrong one

_Outcome = Sequence[float] | str  # a metric's scores, or why there are none


def diversity_text(item: Item) -> bytes:
    return squeezed(content_of(item.row).own_texts)


class Scoring:
    """A row that cannot be scored stays, without that score."""

    def __init__(self, options: ScoreOptions) -> None:
        self._options, self._metrics = options, [name for name in _GIVES if name in options.wanted]
        self._model = Speaker(options, "The model", options.skip_failures)
        self._judge, self._rewarder = Judge(options), Rewarder(options)

    def __call__(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        items = self._by_models(items, bench) if self._metrics else items
        yield from _with_diversity(items, bench) if "diversity" in self._options.wanted else items

    def _by_models(self, items: Iterator[Item], bench: Bench) -> Iterator[Item]:
        scored, first_faults, seen = Counter[str](), dict[str, str](), 0

        def check_some_scored() -> None:
            for metric in (name for name in first_faults if not scored[name]):
                raise DataError(f"None of {seen:,} rows could be scored for {metric}. {first_faults[metric]}.")

        with ExitStack() as stack:
            for speaker in (self._model, self._judge.speaker):
                stack.enter_context(speaker.session(bench.folder))
            for batch in batched(items, self._options.batch_size):
                for metric in self._metrics:
                    model = (self._judge.speaker if metric == "quality" else self._model).name
                    for item, outcome in zip(batch, getattr(self, f"_{metric}")(batch, seen), strict=True):
                        stale = (*_GIVES[metric], "priority")  # from an earlier model
                        item.scores = {name: value for name, value in item.scores.items() if name not in stale}
                        if isinstance(outcome, str):
                            fault = first_faults.setdefault(metric, f"The first is {item.source}: {outcome}")
                            bench.notes[f"Rows with no {metric} ({fault[0].lower()}{fault[1:]})"] += 1
                        else:
                            item.scores |= zip(_GIVES[metric], outcome, strict=True)
                            item.model_made = item.model_made | dict.fromkeys(_GIVES[metric], model)
                            scored[metric] += 1
                if (seen := seen + len(batch)) >= _PATIENCE:
                    check_some_scored()
                yield from batch
            check_some_scored()

    def _loss(self, batch: Sequence[Item], _: int) -> list[_Outcome]:
        losses = self._model.local.losses([item.row for item in batch])
        return [
            (loss, -math.expm1(-loss)) if isinstance(loss, float) and math.isfinite(loss) else str(loss)
            for loss in losses
        ]

    def _pass_rate(self, batch: Sequence[Item], start: int) -> list[_Outcome]:
        options, count = self._options, self._options.num_generations or 8
        outcomes, examples, asks = dict[int, _Outcome](), dict[int, Example](), []
        for index, item in enumerate(batch):
            try:
                example = Example.of(item.row)
                example = example.as_chat() if self._model.is_remote else example
                asks += asks_for(example, example.prompt, (options.seed, start + index), count)
                examples[index] = example
            except DataError as error:
                outcomes[index] = str(error)
        self._rewarder.prepare(list(examples.values()))
        replies, answered = iter(self._model.answer(asks)), dict[int, list[Reply]]()
        for index in examples:
            own = list(islice(replies, count))
            answered[index] = [reply for reply in own if not reply.failure]
            outcomes[index] = "no reward applies to it" if answered[index] else own[0].failure
        totals = iter(self._rewarder.totals([(examples[at], reply) for at, own in answered.items() for reply in own]))
        for index, own in answered.items():
            if rewards := [total for total in islice(totals, len(own)) if not math.isnan(total)]:
                rate = sum(reward >= options.pass_reward for reward in rewards) / len(rewards)
                outcomes[index] = (rate, 1 - rate, 2 * math.sqrt(rate * (1 - rate)))
        return [outcomes[index] for index in range(len(batch))]

    def _quality(self, batch: Sequence[Item], _: int) -> list[_Outcome]:
        outcomes, cases = dict[int, _Outcome](), {}
        for index, item in enumerate(batch):
            try:
                is_text = isinstance(item.row.get("text"), str) and not {"prompt", "messages"} & item.row.keys()
                prompt, answer = ("", item.row["text"]) if is_text else Example.of(item.row)[:2]
                if answer is None:
                    raise DataError("it has no answer to judge")
                cases[index] = (prompt, answer, item.row)
            except DataError as error:
                outcomes[index] = str(error)
        for index, grade in zip(cases, self._judge.grades(list(cases.values())), strict=True):
            outcomes[index] = grade if isinstance(grade, str) else (grade,)
        return [outcomes[index] for index in range(len(batch))]


def _with_diversity(items: Iterator[Item], bench: Bench) -> Iterator[Item]:
    """A row's mean inverse document frequency, from 0 if all rows say the same to 1 if no other shares its wording."""
    with Spool[Item](bench.folder) as spool, Corpus(bench.folder, DIVERSITY_WIDTH) as corpus:
        for item in items:
            spool.append(item)
            corpus.add(diversity_text(item))
        waiting = iter(spool)
        for _, shingles in corpus.read():
            rarity = (1 - np.log(corpus.counts[shingles.cells()]) / math.log(max(corpus.texts, 2))).clip(0)
            means = shingles.sums(rarity) / np.diff(shingles.offsets).clip(1)
            for diversity, item in zip(means.round(6).tolist(), waiting, strict=False):
                item.scores = item.scores | {"diversity": diversity}
                yield item

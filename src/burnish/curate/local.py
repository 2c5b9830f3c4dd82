"""Models that run in this process."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from burnish.curate.asking import Ask, Reply
from burnish.curate.encoding import Encoders
from burnish.curate.options import ModelOptions
from burnish.data.formats import Row
from burnish.data.prompts import PromptEncoder
from burnish.data.replies import Replies
from burnish.data.rows import DataError
from burnish.data.sample import Sample
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Request, Sampling
from burnish.models import vocabulary
from burnish.models.head import Needs
from burnish.models.loading import has_tokenizer, load_classifier, load_model, load_tokenizer, transformer_of
from burnish.models.memory import choose_budget
from burnish.models.scorer import Scorer
from burnish.models.scores import Scores
from burnish.trainers.online.reward_models import RewardModel
from burnish.trainers.setup import input_limits


def _loading(options: ModelOptions) -> dict[str, Any]:
    placed = {"device_map": "auto"} if torch.cuda.is_available() else {}
    return {"dtype": options.dtype, "trust_remote_code": options.trust_remote_code, **placed}


def _scoring(model: Any) -> Callable[[list[Sample]], Scores]:
    transformer = transformer_of(model)
    exact = transformer.device.type == "cpu" and transformer.dtype.itemsize >= 4
    scorer = Scorer(transformer, choose_budget([transformer], transformer.device), wrapped=model, exact=exact)
    return lambda samples: scorer.score(
        samples, scorer.plan(samples, [[at] for at in range(len(samples))], Needs()), Needs()
    )


def reward_model(name: str, options: ModelOptions) -> RewardModel:
    model: Any = load_classifier(name, **_loading(options)).eval().requires_grad_(False)
    tokenizer = load_tokenizer(name, trust_remote_code=options.trust_remote_code)
    return RewardModel(model.config, tokenizer, _scoring(model), None)


class LocalModel:
    def __init__(self, options: ModelOptions) -> None:
        name, hub = str(options.model), {"trust_remote_code": options.trust_remote_code}
        self._model = load_model(name, **_loading(options)).eval().requires_grad_(False)
        transformer = transformer_of(self._model)
        self._tokenizer = tokenizer = load_tokenizer(name if has_tokenizer(name) else transformer.name_or_path, **hub)
        vocabulary.stop_at_end_of_turn(transformer, tokenizer)
        self.chats, self._max_tokens = bool(tokenizer.chat_template), options.max_new_tokens
        stop_ids = vocabulary.stop_ids(transformer, tokenizer)
        self._sampling = Sampling(options.temperature, top_p=options.top_p, stop_ids=stop_ids)
        self._generator = BuiltInGenerator(self._model, tokenizer)
        self._encoders = Encoders(tokenizer, **input_limits(transformer))
        self._prompts = PromptEncoder(processing_class=tokenizer, **input_limits(transformer))
        self._dialect = lru_cache(64)(self._make_dialect)
        self._score: Callable[[list[Sample]], Scores] | None = None

    def _make_dialect(self, settings: str) -> tuple[PromptEncoder, Replies | None]:
        tools, template_options = json.loads(settings)
        encoder = replace(self._prompts, tools=tools, chat_template_kwargs=template_options)
        return encoder, Replies(self._tokenizer, tools, template_options) if self.chats else None

    def answer(self, asks: Sequence[Ask], on_reply: Callable[[int, Reply], None]) -> None:
        waiting: dict[Request, tuple[int, Replies | None]] = {}
        for index, ask in enumerate(asks):
            try:
                encoder, replies = self._dialect(json.dumps([ask.tools or [], ask.template_options or {}]))
                ids = encoder.encode({"prompt": ask.prompt})[1]
            except DataError as error:
                on_reply(index, Reply.failed(str(error)))
                continue
            room = min(self._max_tokens, (self._generator.max_length or math.inf) - len(ids))
            waiting[Request(ids, int(room), self._sampling, ask.seed)] = (
                index,
                None if isinstance(ask.prompt, str) else replies,
            )
        if not waiting:
            return
        with self._generator.session():
            for request in waiting:
                self._generator.add(request)
            while waiting:
                for request, completion in self._generator.step():
                    (index, replies), prompt_ids, own = (
                        waiting.pop(request),
                        request.prompt.tolist(),
                        completion.ids.tolist(),
                    )
                    said = (
                        [replies.parse(prompt_ids, own)]
                        if replies
                        else self._tokenizer.decode(own, skip_special_tokens=True)
                    )
                    on_reply(index, Reply(said, completion.stop != "length", own))

    def losses(self, rows: Sequence[Row]) -> list[float | DataError]:
        """For each row, the mean over the tokens of its answers."""
        encoded: list[list[Sample] | DataError] = []
        for row in rows:
            try:
                own = [sample for sample in self._encoders.samples(row) if len(sample.predicting)]
                encoded.append(own or DataError("it has no token to score"))
            except DataError as error:
                encoded.append(error)
        self._score = self._score or _scoring(self._model)
        scores = self._score([sample for each in encoded if isinstance(each, list) for sample in each])
        losses, end = list[float | DataError](), 0
        for each in encoded:
            losses.append(
                -scores[end : (end := end + len(each))].tokens.logps.mean().item() if isinstance(each, list) else each
            )
        return losses

"""`burnish chat`."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import TextStreamer

from burnish.cli.arguments import ChatArguments
from burnish.cli.parsing import Parser
from burnish.data.formats import Message
from burnish.data.prompts import PromptEncoder
from burnish.data.rows import DataError
from burnish.data.sample import Ints
from burnish.declare import check
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Request, Sampling
from burnish.models import vocabulary
from burnish.models.loading import has_tokenizer, load_model, load_tokenizer, transformer_of
from burnish.terminal import printable
from burnish.trainers.setup import input_limits


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(printable(text), stream_end)


class Conversation:
    """A model without a chat template continues the turns as lines of text."""

    def __init__(self, model: Any, tokenizer: Any, options: Any) -> None:
        transformer = transformer_of(model)
        vocabulary.stop_at_end_of_turn(transformer, tokenizer)
        self.generator, self._tokenizer, self._options = BuiltInGenerator(model, tokenizer), tokenizer, options
        self._encoder = PromptEncoder(processing_class=tokenizer, has_sampled_history=True, **input_limits(transformer))
        self._sampling = Sampling(
            *(options.temperature, options.top_k, options.top_p, options.min_p, options.repetition_penalty),
            stop_ids=vocabulary.stop_ids(transformer, tokenizer),
            stop_strings=() if tokenizer.chat_template else ("\n",),
        )
        self._random = np.random.default_rng(secrets.randbits(63) if options.seed is None else options.seed)
        self.turns: list[Message] = []

    def answer(self, text: str) -> None:
        """Print the answer as it comes."""
        turns, prompt = self._fitted([*self.turns, {"role": "user", "content": text}])
        printer = _Printer(self._tokenizer, skip_special_tokens=True)
        room = min(self._options.max_new_tokens, (self.generator.max_length or sys.maxsize) - len(prompt))
        seed = int(self._random.integers(2**63))
        request = Request(prompt, room, self._sampling, seed, on_token=lambda token: printer.put(torch.tensor([token])))
        (completion,) = self.generator.generate([request])
        printer.end()
        said = self._tokenizer.decode(completion.ids, skip_special_tokens=True)
        self.turns = [*turns, {"role": "assistant", "content": said.strip()}]

    def _fitted(self, turns: list[Message]) -> tuple[list[Message], Ints]:
        """Leave out the oldest exchanges until there is room for a whole answer."""
        system = [{"role": "system", "content": self._options.system}] if self._options.system else []
        limit = (self.generator.max_length or sys.maxsize) - self._options.max_new_tokens
        while True:
            messages = system + turns
            prompt = messages if self._tokenizer.chat_template else "".join(each["content"] + "\n" for each in messages)
            try:
                ids = self._encoder.encode({"prompt": prompt})[1]
                if len(ids) <= limit or len(turns) == 1:
                    return turns, ids
            except DataError:
                if len(turns) == 1:
                    raise
            print("The oldest exchange no longer fits, and is left out.", file=sys.stderr)
            turns = turns[2:]


def run(command: str, arguments: Sequence[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--model_name_or_path", *arguments]
    parser = Parser(ChatArguments)
    namespace, flags, entries = parser.parse(arguments)
    for name in [*flags, *entries]:
        parser.refuse(name)
    (options,) = parser.build(namespace)
    check(bool(options.model_name_or_path), "Name the model, as in `burnish chat MODEL`.")
    hub = {"revision": options.model_revision, "trust_remote_code": options.trust_remote_code}
    on_gpu: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if torch.cuda.is_available() else {}
    model = load_model(options.model_name_or_path, **hub, **on_gpu)
    own = has_tokenizer(options.model_name_or_path, **hub)
    tokenizer = load_tokenizer(options.model_name_or_path if own else transformer_of(model).name_or_path, **hub)
    if sys.stdin.isatty():
        print("/reset starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    conversation = Conversation(model, tokenizer, options)
    while _converse(conversation):
        pass


def _converse(conversation: Conversation) -> bool:
    """Returns whether an answer was interrupted, which takes a new session to forget."""
    with conversation.generator.session():
        while True:
            try:
                text = input("> " if sys.stdin.isatty() else "").strip()
            except (EOFError, KeyboardInterrupt):
                return False
            try:
                if text == "/exit":
                    return False
                if text == "/reset":
                    conversation.turns = []
                elif text:
                    conversation.answer(text)
            except DataError as error:
                print(f"That cannot be answered: {error}.", file=sys.stderr)
            except KeyboardInterrupt:
                print()
                return True

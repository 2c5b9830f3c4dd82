"""Show what the model in training says to the same few prompts."""

import json
import sys
import textwrap
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import GenerationConfig, TrainerState

from burnish.data.chat import tokenizer_of
from burnish.data.collators import masked_labels
from burnish.data.formats import Row
from burnish.data.prompts import PromptEncoder
from burnish.data.rows import decoded_row
from burnish.data.sample import IGNORE, IMAGES, Images, Ints
from burnish.declare import check
from burnish.generation.protocol import Request
from burnish.models.loading import transformer_of
from burnish.models.vocabulary import stop_ids
from burnish.runs.trainer_directory import TrainerDirectory
from burnish.terminal import printable
from burnish.trainers.callbacks.saved import SavedCallback
from burnish.trainers.generating import built_in_generator
from burnish.trainers.sampling import GenerationOptions
from burnish.trainers.setup import input_limits

_STATE_NAME = "logged_completions.json"
_PRINTED = 4
_USUAL_TOKENS = 20  # as in `generate`


class LogCompletionsCallback(SavedCallback):
    """Every `freq` steps (by default, `eval_steps`), completes the first `num_prompts` prompts of the evaluation data.

    A few are printed. All so far are in `table` and `completions/samples.parquet`, and go to wandb, trackio and Comet.
    As in `generate`, what `generation_config` leaves unset comes from the model's.
    """

    def __init__(
        self,
        trainer: Any,
        generation_config: GenerationConfig | None = None,
        num_prompts: int | None = None,
        freq: int | None = None,
    ) -> None:
        check(trainer.eval_dataset is not None, "Logging completions needs a trainer with an `eval_dataset`.")
        for name, value in (("num_prompts", num_prompts), ("freq", freq)):
            check(value is None or value > 0, f"`{name}` must be positive.")
        model = getattr(trainer, "policy_model", trainer.model)
        transformer = transformer_of(model)
        check(transformer.can_generate(), f"{type(transformer).__name__} cannot generate completions to log.")
        self.trainer, self.freq = trainer, freq
        self.table: list[tuple[int, str, str]] = []  # step, prompt, completion
        self._tokenizer = tokenizer_of(trainer.processing_class)

        given = generation_config.to_diff_dict() if generation_config else {}
        merged = {"do_sample": False} | transformer.generation_config.to_diff_dict() | given
        options = GenerationOptions(merged)
        stops = {} if "eos_token_id" in given else {"eos_token_id": stop_ids(transformer, self._tokenizer)}
        sampling = GenerationOptions(merged | stops).sampling(temperature=1.0, top_k=50)
        unread = ("transformers_version", "_from_model_config", "max_length")
        others = {name: each for name, each in options.others.items() if name in given and name not in unread}
        settings = {"generate_options": others, "pictured": trainer.pictured}
        self._generator = built_in_generator(model, self._tokenizer, trainer.accelerator, **settings)

        # The seeds never change, so that completions differ only by the weights.
        random, self._requests = np.random.default_rng(trainer.args.seed), []
        for prompt, images in self._prompts(num_prompts, input_limits(transformer)):
            usual = merged["max_length"] - len(prompt) if merged.get("max_length") else _USUAL_TOKENS
            tokens = options.max_tokens(usual) or 0
            tokens = min(tokens, (self._generator.max_length or sys.maxsize) - len(prompt))
            check(tokens > 0, f"A prompt of {len(prompt):,} tokens leaves no room for a completion to log.")
            self._requests.append(Request(prompt, tokens, sampling, int(random.integers(2**63)), images=images))

    def _prompts(self, count: int | None, limits: Mapping[str, Any]) -> list[tuple[Ints, Images | None]]:
        datasets = self.trainer.eval_dataset
        encoder = PromptEncoder.from_options(self.trainer.args, self.trainer.processing_class, **limits)
        return [
            _prompt_of(decoded_row(row, getattr(dataset, "features", None)), encoder)
            for dataset in (datasets.values() if isinstance(datasets, dict) else [datasets])
            for row in islice(dataset, count)
        ]

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.table = [row for row in self.table if row[0] <= state.global_step]

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step % (self.freq or state.eval_steps) == 0:
            self.log_completions(args, state)

    def log_completions(self, args: Any, state: TrainerState) -> None:
        """Every rank must make the call."""
        with self.trainer.accelerator.split_between_processes(self._requests) as own, self._generator.session():
            said = gather_object([each.ids for each in self._generator.generate(own)])
        decode = self._tokenizer.decode
        rows = [
            (state.global_step, decode(request.prompt), decode(ids, skip_special_tokens=True))
            for request, ids in zip(self._requests, said, strict=False)  # idle ranks repeat the last
        ]
        self.table += rows
        if state.is_world_process_zero:
            for step, prompt, completion in rows[:_PRINTED]:
                texts = (textwrap.indent(printable(text), "    ") for text in (prompt, completion))
                tqdm.write("Step {}\n  Prompt:\n{}\n  Completion:\n{}".format(step, *texts))
            self._report(args)

    def _report(self, args: Any) -> None:
        columns = zip(("step", "prompt", "completion"), map(list, zip(*self.table, strict=True)), strict=True)
        frame = Dataset.from_dict(dict(columns)).to_pandas()
        TrainerDirectory(args.output_dir).reserve("completions/samples.parquet")
        folder = Path(args.output_dir) / "completions"
        folder.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(folder / "samples.parquet")
        for reporter in (sys.modules[each] for each in ("wandb", "trackio") if each in args.report_to):
            reporter.log({"completions": reporter.Table(dataframe=frame)})
        if "comet_ml" in args.report_to and (experiment := sys.modules["comet_ml"].get_running_experiment()):
            experiment.log_table("completions.csv", frame)

    def save(self, checkpoint: Path, writes: bool) -> None:
        if writes:
            (checkpoint / _STATE_NAME).write_text(json.dumps(self.table), encoding="utf-8")

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _STATE_NAME).exists():
            self.table = [tuple(row) for row in json.loads((checkpoint / _STATE_NAME).read_bytes())]


class CompletionsAtEvaluation(LogCompletionsCallback):
    """What `generate_during_eval` adds: samples for one batch of prompts, at each evaluation."""

    def __init__(self, trainer: Any) -> None:
        config = GenerationConfig(do_sample=True, max_new_tokens=trainer.args.max_completion_length or 128)
        super().__init__(trainer, config, trainer.args.eval_batch_size)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Evaluations set the pace."""

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if not self.table or self.table[-1][0] != state.global_step:  # there may be several datasets
            self.log_completions(args, state)


def _prompt_of(row: Row, encoder: PromptEncoder) -> tuple[Ints, Images | None]:
    """Most trainers have tokenised their rows by now. In SFT's, the prompt is what precedes the first trained token."""
    images = (row.get(IMAGES) or [None])[0]
    if "prompt_ids" in row:
        ids = np.array(row["prompt_ids"], dtype=np.int64)
    elif "input_ids" in row and {"labels", "completion_mask", "assistant_masks"} & row.keys():
        ids = np.array(row["input_ids"], dtype=np.int64)[: np.argmax(masked_labels(row, True) != IGNORE)]
    else:
        _, ids, images = encoder.encode(row)
    has_prompt = len(ids) >= (images.end if images else 1)
    check(has_prompt, "Logging completions needs an `eval_dataset` whose rows have a prompt, with all of their images.")
    return ids, images

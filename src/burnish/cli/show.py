"""`burnish data show`."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import AutoConfig

from burnish.cli.arguments import ROWS_OF_A_STREAM, DataArguments, ShowArguments
from burnish.cli.parsing import Parser
from burnish.cli.sources import load_splits
from burnish.data.chat import tokenizer_of
from burnish.data.collators import DataCollatorForLanguageModeling, DataCollatorForPreference, with_answer_labels
from burnish.data.deferred import deferred
from burnish.data.formats import Row, column_names
from burnish.data.images import has_images
from burnish.data.preference import PreferenceEncoder
from burnish.data.prepare import prepare
from burnish.data.prompts import PromptEncoder
from burnish.data.rows import has_pair_columns
from burnish.data.sample import IGNORE, IMAGES, Sample, distinguished, unpad
from burnish.data.supervised import SupervisedEncoder
from burnish.data.tree import PrefixTree
from burnish.models import vocabulary
from burnish.models.limits import context_length
from burnish.models.loading import load_tokenizer
from burnish.terminal import printable

_ROWS_WITH_IMAGES = 64  # processing them is slow

_Samples = Callable[[Sequence[Row]], list[Sample]]


def run(command: str, arguments: Sequence[str]) -> None:
    parser = Parser(DataArguments, ShowArguments)
    parser.add_argument("dataset", nargs="?")
    namespace, flags, _training_options = parser.parse(arguments)
    for name in flags:
        parser.refuse(name)
    namespace.dataset_name = namespace.dataset or namespace.dataset_name
    data, options = parser.build(namespace)
    if not options.model_name_or_path:
        raise ValueError("Name the model whose tokenizer to use with `--model_name_or_path`.")

    dataset, _ = load_splits(data, evaluates=False, own_columns=[options.dataset_text_field])
    if not isinstance(dataset, Dataset):
        dataset = dataset.take(ROWS_OF_A_STREAM)
    columns = column_names(dataset)
    pairs = "chosen" in columns or has_pair_columns(columns)
    tokenizer, encoder, samples_of = encoding(options, pairs, has_images(dataset))
    if is_prompt_only := not pairs and _has_only_prompts(columns, options.dataset_text_field):
        limits = {"context_length": encoder.context_length, "image_token_id": encoder.image_token_id}
        encoder, samples_of = PromptEncoder(processing_class=tokenizer, **limits), _get_prompt_samples
    name = data.dataset_name or "datasets"
    if encoder.image_reader:
        count = max(_ROWS_WITH_IMAGES, options.row + 1)
        rows: Any = [_without_pixels(row) for row in islice(deferred(dataset, encoder, name), count)]  # type: ignore[call-overload]
    else:
        rows = prepare(dataset, encoder, name, num_proc=options.dataset_num_proc)
        rows = rows if isinstance(rows, Dataset) else Dataset.from_list(list(rows))
        rows = rows.select_columns([each for each in rows.column_names if each in encoder.token_columns])
        rows = rows.with_format("numpy")
    if not 0 <= options.row < len(rows):
        raise ValueError(f"`--row` must be from 0 to {len(rows) - 1}.")

    in_terminal = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    coloured = options.color == "always" or (options.color == "auto" and in_terminal)
    marks = ("\x1b[1;32m", "\x1b[0m") if coloured else ("⟦", "⟧")
    print(f"Row {options.row}. Trained tokens look like {'this'.join(marks)}.")
    samples = samples_of([rows[options.row]])
    numbered = [f"sequence {number + 1}" for number in range(len(samples))]
    titles = ["chosen", "rejected"] if pairs else ["prompt"] if is_prompt_only else numbered
    for title, sample in zip(titles, samples, strict=True):
        print(f"\n── {title}: {len(sample):,} tokens, {len(sample.predicting):,} trained ──")
        print(_highlighted(sample, tokenizer, marks))
    step = options.per_device_train_batch_size * options.gradient_accumulation_steps
    print(f"\n{_statistics(rows, samples_of, step)}")


def encoding(options: Any, pairs: bool, images: bool) -> tuple[Any, Any, _Samples]:
    hub = {"revision": options.model_revision, "trust_remote_code": options.trust_remote_code}
    config = AutoConfig.from_pretrained(options.model_name_or_path, **hub)
    limits = {"context_length": context_length(config), "image_token_id": getattr(config, "image_token_id", None)}
    tokenizer = load_tokenizer(options.model_name_or_path, images and limits["image_token_id"] is not None, **hub)
    if options.chat_template_path:
        vocabulary.adopt_chat_template(tokenizer, options.chat_template_path)
    vocabulary.set_special_tokens(tokenizer_of(tokenizer), options.eos_token)
    if not pairs:
        collate = DataCollatorForLanguageModeling(0)
        encoder = SupervisedEncoder.from_options(options, tokenizer, **limits)
        return tokenizer, encoder, lambda rows: unpad(collate(rows))
    collate_pairs = DataCollatorForPreference(0, options.max_length, options.truncation_mode)
    pair_encoder = PreferenceEncoder.from_options(options, tokenizer, **limits)
    return tokenizer, pair_encoder, lambda rows: unpad(with_answer_labels(collate_pairs(rows)))


def _has_only_prompts(columns: Sequence[str], text_column: str) -> bool:
    answer_columns = {text_column, "completion", "output", "messages", "conversations", "input_ids"}
    return bool({"prompt", "instruction"} & set(columns)) and not answer_columns & set(columns)


def _get_prompt_samples(rows: Sequence[Row]) -> list[Sample]:
    """Nothing in a prompt is trained."""
    arrays = [np.asarray(row["input_ids"], dtype=np.int64) for row in rows]
    images = [next(iter(row.get(IMAGES, ())), None) for row in rows]
    return [Sample(ids, np.full_like(ids, IGNORE), image) for ids, image in zip(arrays, images, strict=True)]


def _without_pixels(row: Row) -> Row:
    return row | {IMAGES: [each and replace(each, pixels={}) for each in row.get(IMAGES, ())]}


def spans(sample: Sample, tokenizer: Any) -> list[tuple[str, bool]]:
    """Its text in runs, each with whether it is trained."""
    trained = np.isin(np.arange(len(sample)), sample.predicting + 1)
    parts, end, shown = [], 0, 0
    for is_trained, run in groupby(trained):
        end += len(list(run))
        # Decoding a part alone could lose the space before it.
        text = tokenizer.decode(sample.input_ids[:end].tolist(), clean_up_tokenization_spaces=False)
        parts.append((text[shown:], bool(is_trained)))
        shown = len(text)
    return parts


def _highlighted(sample: Sample, tokenizer: Any, marks: tuple[str, str]) -> str:
    return "".join(printable(text).join(marks if trained else ("", "")) for text, trained in spans(sample, tokenizer))


def _statistics(rows: Any, samples_of: _Samples, step: int) -> str:
    """Over steps of shuffled rows, as training would draw them."""
    if step < 1:
        raise ValueError("A step must have at least one row.")
    order = np.random.default_rng(0).permutation(len(rows))
    lengths: list[int] = []
    trained = padded = distinct = 0
    for start in range(0, len(rows), step):
        chosen = order[start : start + step].tolist()
        samples = samples_of(rows.__getitems__(chosen) if isinstance(rows, Dataset) else [rows[at] for at in chosen])
        lengths += map(len, samples)
        trained += sum(len(sample.predicting) for sample in samples)
        padded += len(samples) * max(map(len, samples))
        # A prompt has no trained token, but all of it is read.
        contexts = [sample.context if trained else sample.input_ids for sample in samples]
        distinct += len(PrefixTree.build(list(map(distinguished, contexts, (sample.images for sample in samples)))))
    total = sum(lengths)
    median, high = np.percentile(lengths, [50, 95])
    return (
        f"{len(rows):,} rows, {total:,} tokens, {trained:,} of them trained ({trained / total:.0%})\n"
        f"Sequence length: min {min(lengths):,}, median {median:,.0f}, mean {total / len(lengths):,.0f}, "
        f"95th percentile {high:,.0f}, max {max(lengths):,}\n"
        f"In steps of {step} rows, the prefix tree saves {1 - distinct / total:.0%} of the tokens "
        f"({1 - distinct / padded:.0%} with padding counted)"
    )

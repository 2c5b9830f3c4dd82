"""The options of `burnish data`. This module imports nothing heavy."""

import math
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from burnish.declare import check, option

LAYOUTS = ("messages", "completion", "prompt", "preference", "unpaired", "text", "sharegpt", "alpaca")
METRICS = ("loss", "pass_rate", "quality", "diversity")
# They name where something is sent, or may hold a secret. No row records them, and no drafted pipeline sets them.
PRIVATE = (
    *("base_url", "api_key_env", "request_options", "reward_options"),
    *("judge_base_url", "judge_api_key_env", "judge_request_options"),
)


def _check_range(options: Any, low: float, high: float, *names: str) -> None:
    for name in names:
        value, allowed = getattr(options, name), f"at least {low}" if high == math.inf else f"from {low} to {high}"
        check(value is None or low <= value <= high, f"`{name}` is {value}, but must be {allowed}.")


def _check_endpoint(options: Any, prefix: str = "") -> None:
    """No message repeats the values, in case a key was put there."""
    if (given := getattr(options, f"{prefix}base_url")) is not None:
        url = urlsplit(given)
        check(url.scheme in ("http", "https"), f"`{prefix}base_url` must start with http:// or https://.")
        advice = f"Put the key in the variable that `{prefix}api_key_env` names."
        check("@" not in url.netloc and not url.query, f"`{prefix}base_url` takes no password or query. {advice}")
        check(bool(getattr(options, f"{prefix}model")), f"With `{prefix}base_url`, set `{prefix}model` too.")
    variable = getattr(options, f"{prefix}api_key_env")
    check(variable.isidentifier(), f"`{prefix}api_key_env` is the name of a variable, and not the key itself.")


@dataclass
class SourceOptions:
    dataset_config: str | None = option(None, "The configuration of a Hub dataset.")
    split: str = option("train", "The split of a Hub dataset or a folder.")


@dataclass
class FileOptions(SourceOptions):
    output: str | None = option(None, "A new JSONL, JSON, CSV, TSV or Parquet file. Add .gz to compress a text format.")
    dropped: str | None = option(None, "A new JSONL file for the rows that are left out. By default, beside `output`.")
    dataset_columns: dict[str, str] | None = option(
        None, "Rename columns first, or copy nested values: `prompt=question solution=meta.answer`."
    )
    store: str | None = option(None, "Also put the scores in this SQLite file, or at this SQLite or PostgreSQL URL.")


@dataclass
class CleanOptions:
    duplicates: str | None = option(
        None,
        "Which copies of earlier rows to drop. `near` also ignores case, spacing and a few added words, which may "
        "change the meaning. By default `exact`, or `near` with `added_words`, `added_share` or `similarity`.",
        choices=("exact", "near", "none"),
    )
    columns: list[str] | None = option(None, "The columns to compare. By default, all but identifiers such as `id`.")
    added_words: int | None = option(
        None, "A near-duplicate may have this many more words in each text. By default, 10."
    )
    added_share: float | None = option(None, "The share of a text's length that it may add to those. By default, 0.1.")
    similarity: float | None = option(
        None, "Also allow changed words, if each text shares this much (Jaccard) of its three-word runs."
    )
    min_chars: int | None = option(None, "Drop rows with fewer characters of text.")
    max_chars: int | None = option(None, "Drop rows with more.")
    max_tokens: int | None = option(None, "Drop rows with a sequence of more tokens, as `model` would be trained.")
    model: str | None = option(None, "The Hub id or folder whose tokenizer counts them.")
    languages: list[str] | None = option(None, "Drop rows that are clearly in none of these, such as `en de`.")
    max_repetition: float | None = option(
        None, "Drop rows with a text in which more than this share of five-word runs repeat earlier ones. Try 0.5."
    )
    eval_sets: list[Any] | None = option(None, "Drop rows that hold a prompt from these files or datasets.")
    eval_split: str = option("test", "The split of those that are folders or on the Hub.")
    eval_overlap: float = option(0.6, "The share of such a prompt's own five-word runs that a row must have.")

    def __post_init__(self) -> None:
        _check_range(self, 0, math.inf, "added_words", "min_chars", "max_chars", "max_tokens")
        _check_range(self, 0, 1, "added_share", "max_repetition")
        _check_range(self, 0.5, 1, "similarity")
        _check_range(self, 0.1, 1, "eval_overlap")
        check((self.min_chars or 0) <= (self.max_chars or math.inf), "`min_chars` must not be above `max_chars`.")
        check((self.max_tokens is None) == (self.model is None), "`max_tokens` and `model` go together.")
        for name in self._get_near_options():
            check(self.duplicates in (None, "near"), f"`{name}` needs `duplicates=near`, got {self.duplicates}.")

    def _get_near_options(self) -> list[str]:
        return [name for name in ("added_words", "added_share", "similarity") if getattr(self, name) is not None]

    @property
    def duplicate_mode(self) -> str:
        return self.duplicates or ("near" if self._get_near_options() else "exact")

    @property
    def max_added_words(self) -> int:
        return 10 if self.added_words is None else self.added_words

    @property
    def max_added_share(self) -> float:
        return 0.1 if self.added_share is None else self.added_share


@dataclass
class ConvertOptions:
    to: str | None = option(None, "The layout to write. By default, it stays.", choices=LAYOUTS)
    columns: dict[str, str] | None = option(None, "Rename columns first, as in `prompt=question completion=answer`.")
    remove_columns: list[str] | None = option(None, "Columns to leave out.")
    chat: bool = option(False, "Make messages of prompts and answers that are plain text.")
    model: str | None = option(None, "For `text`: the Hub id or folder whose chat template writes conversations.")

    def __post_init__(self) -> None:
        check(self.model is None or self.to == "text", "`model` applies only with `to` set to text.")
        check(not self.chat or self.to is not None, "`chat` needs a layout in `to`.")
        taken = list((self.columns or {}).values())
        check(len(set(taken)) == len(taken), "`columns` renames a column twice.")


@dataclass
class CompareOptions(SourceOptions):
    key: str | None = option(None, "A column that identifies a row. By default, its source or else its prompt does.")
    examples: int = option(3, "How many rows of each kind of difference to show.")


@dataclass
class SelectOptions:
    count: int | None = option(None, "How many rows to take in a round.")
    weights: dict[str, float] | None = option(
        None,
        "The weights of scores and numeric columns, as in `quality=2 difficulty=-1 diversity=1`. By default, 1 for "
        "quality, diversity, and learnability or else difficulty.",
    )
    rounds: int = option(1, "How many rounds to take now.")
    after: list[Any] | None = option(None, "The outputs of earlier rounds. Their rows are not taken again.")

    def __post_init__(self) -> None:
        check(self.count is not None, "Say how many rows to take with `count`.")
        _check_range(self, 1, math.inf, "count", "rounds")
        check(self.weights is None or any(self.weights.values()), "`weights` needs one that is not 0.")
        check((self.weights or {}).get("diversity", 0) >= 0, "The weight of `diversity` must not be negative.")


@dataclass
class ModelOptions:
    model: str | None = option(None, "A Hub id or a folder, or with `base_url` the name that the server knows.")
    base_url: str | None = option(None, "An OpenAI-compatible URL, which often ends in /v1.")
    api_key_env: str = option("MODEL_API_KEY", "The environment variable that holds its key.")
    max_new_tokens: int = option(512, "Most tokens in a reply.")
    temperature: float = option(1.0, "The temperature at which tokens are drawn.")
    top_p: float = option(1.0, "Draw only from the likeliest tokens that together have this probability.")
    seed: int = option(0, "Another gives other samples.")
    dtype: str = option("float32", "The type of local weights.", choices=("auto", "bfloat16", "float16", "float32"))
    trust_remote_code: bool = option(False, "Run code that comes with a local model.")
    request_options: dict[str, Any] | None = option(None, "More for each request to `base_url`. Null takes one out.")
    max_concurrency: int = option(16, "Most requests that a URL gets at once.")
    timeout: float = option(300.0, "Seconds to wait for one.")
    max_retries: int = option(3, "Further attempts at one that fails.")

    def __post_init__(self) -> None:
        _check_endpoint(self)
        _check_range(self, 1, math.inf, "max_new_tokens", "max_concurrency")
        _check_range(self, 0, math.inf, "temperature", "seed", "timeout", "max_retries")
        _check_range(self, 1e-6, 1, "top_p")
        self._validate_request_options()

    def _validate_request_options(self) -> None:
        check(not self.request_options or bool(self.base_url), "`request_options` needs `base_url`.")


@dataclass
class RatingOptions(ModelOptions):
    num_generations: int | None = option(None, "Replies to sample for each row. By default 8, or 1 if none is rated.")
    batch_size: int = option(32, "Rows that a model works on together.")
    skip_failures: bool = option(False, "Go on without a row for which a URL keeps failing, where it would stop.")
    reward_funcs: list[Any] | None = option(None, "Built-in rewards by name, and your own as `module.function`.")
    reward_options: dict[str, Any] | None = option(None, "Arguments for rewards that are made by a call.")
    reward_model: str | None = option(None, "A sequence classifier, as the first reward.")
    reward_weights: list[float] | None = option(None, "The weight of each reward. By default, 1.")
    judge_model: str | None = option(None, "A model that grades answers: a Hub id, a folder, or a name at its URL.")
    judge_base_url: str | None = option(None, "The judge's OpenAI-compatible URL.")
    judge_api_key_env: str = option("JUDGE_API_KEY", "The environment variable that holds its key.")
    judge_max_new_tokens: int = option(1024, "Most tokens in a verdict.")
    judge_temperature: float = option(0.0, "The judge's sampling temperature.")
    judge_request_options: dict[str, Any] | None = option(
        None,
        "Extra fields for each request to `judge_base_url`. Null removes one. By default `request_options`, unless "
        "`base_url` is another URL.",
    )
    rubric: str = option("The response is correct, complete, clear, and does what the prompt asks.", "What it grades.")
    reference_column: str | None = option(None, "A column that the judge is shown as the right answer.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_endpoint(self, "judge_")
        _check_range(self, 1, math.inf, "num_generations", "batch_size", "judge_max_new_tokens")
        rewards = len(self.reward_funcs or ()) + bool(self.reward_model)
        check(len(self.reward_weights or [1] * rewards) == rewards, f"`reward_weights` must have {rewards} entries.")
        _check_range(self, 0, math.inf, "judge_temperature")
        check(
            bool(self.model) or not self.judge_model or self.temperature == ModelOptions.temperature,
            f"`temperature={self.temperature}` applies to `model`, which is not set. Use `judge_temperature`.",
        )

    def _validate_request_options(self) -> None:
        has_judge_url = bool(self.judge_base_url)
        check(not self.judge_request_options or has_judge_url, "`judge_request_options` needs `judge_base_url`.")
        if not has_judge_url or self.judge_request_options is not None:
            super()._validate_request_options()

    def get_judge_options(self) -> ModelOptions:
        """`request_options` may hold a secret, so it is never sent to a second server."""
        request_options = self.judge_request_options
        if request_options is None and self.judge_base_url and self.base_url in (None, self.judge_base_url):
            request_options = self.request_options
        values = {field.name: getattr(self, field.name) for field in fields(ModelOptions)}
        for name in ("model", "base_url", "api_key_env", "max_new_tokens", "temperature"):
            values[name] = getattr(self, f"judge_{name}")
        values.update(top_p=1.0, request_options=request_options)
        return ModelOptions(**values)

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_funcs or self.reward_model)


@dataclass
class ScoreOptions(RatingOptions):
    metrics: list[str] | None = option(
        None,
        "By default diversity, with pass_rate if there are rewards, or else loss if there is a `model`, and quality if "
        "there is a judge.",
        choices=METRICS,
    )
    pass_reward: float = option(1.0, "The total reward with which an answer passes.")

    def __post_init__(self) -> None:
        super().__post_init__()
        wanted = self.wanted
        check(bool(self.model) or not {"loss", "pass_rate"} & set(wanted), "Loss and pass rate need a `model`.")
        check("loss" not in wanted or not self.base_url, "A loss needs a local model. A URL can give a pass rate.")
        check("pass_rate" not in wanted or self.has_rewards, "A pass rate needs `reward_funcs` or a `reward_model`.")
        check("quality" not in wanted or bool(self.judge_model), "Quality needs a `judge_model`.")

    @property
    def wanted(self) -> list[str]:
        difficulty = ["pass_rate"] if self.has_rewards else ["loss"] * bool(self.model)
        return self.metrics or [*difficulty, *["quality"] * bool(self.judge_model), "diversity"]


@dataclass
class SynthesizeOptions(RatingOptions):
    make: str = option(
        "sft", "Rewritten prompts, the best answer, or the best with the worst.", choices=("prompts", "sft", "pairs")
    )
    instruction: str = option(
        "Rewrite the text below in other words. Keep its meaning, its language and every number. Do not answer it. "
        "Reply with the rewritten text alone.",
        "What the model is told to do with a prompt.",
    )
    keep_numbers: bool = option(True, "Drop a rewritten prompt whose numbers differ, as its answer would be wrong.")
    system: str | None = option(None, "A system message that the model gets, but the new rows do not.")
    min_reward: float | None = option(None, "The least that the best answer must earn. By default, not all may earn 0.")
    min_margin: float = option(0.0, "A pair's rewards must differ by more than this.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, 0, math.inf, "min_margin")
        check(bool(self.model), "Name the model that writes with `model`.")
        check(self.make != "prompts" or not self.is_rated, "Rewritten prompts are not rated. Leave out the rewards.")
        needs_rating = self.make == "pairs" or (
            self.make == "sft" and (self.samples > 1 or self.min_reward is not None)
        )
        check(self.is_rated or not needs_rating, "Ranking needs `reward_funcs`, a `reward_model` or a `judge_model`.")
        check(self.make != "pairs" or self.samples > 1, "Pairs need `num_generations` of at least 2.")

    @property
    def is_rated(self) -> bool:
        return self.has_rewards or bool(self.judge_model)

    @property
    def samples(self) -> int:
        return self.num_generations or (8 if self.is_rated else 1)


@dataclass
class PlanOptions(ModelOptions):
    input: str | None = option(None, "The data that the pipeline is for. The model is shown its columns' names.")
    output: str | None = option(None, "A new YAML file for the pipeline. It is printed in any case.")
    attempts: int = option(3, "Drafts to ask for. The model is told what was wrong with each.")
    temperature: float = option(0.0, "The temperature at which tokens are drawn.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, 1, math.inf, "attempts")
        check(bool(self.model), "Name the model that drafts with `model`.")


STEP_OPTIONS: dict[str, type] = {
    "clean": CleanOptions,
    "convert": ConvertOptions,
    "score": ScoreOptions,
    "select": SelectOptions,
    "synthesize": SynthesizeOptions,
}

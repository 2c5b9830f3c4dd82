"""Requests in vLLM's terms, and its answers in ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from burnish.declare import check
from burnish.generation.protocol import Completion, Request, Sampling, StopReason
from burnish.generation.sampler import ends_with_stop_string

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"

# What `generation_kwargs` may hold: names that both SamplingParams and the server take, and that are not set here.
_STOP_RULES = ("stop", "stop_token_ids", "min_tokens", "ignore_eos")
_LOGIT_RULES = (
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "thinking_token_budget",
    "structured_outputs",
)
_TEXT_RULES = ("include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens")
EXTRA_NAMES = (*_STOP_RULES, *_LOGIT_RULES, *_TEXT_RULES)

_BAN = -100.0  # the lowest bias that the server takes
_LOWEST_TEMPERATURE = 0.01  # vLLM raises lower ones to this
_REASONING_DELIMITERS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
)


def checked_extras(extra_sampling: Mapping[str, Any], regex: str | None) -> dict[str, Any]:
    unknown = sorted(set(extra_sampling) - set(EXTRA_NAMES))
    check(
        not unknown,
        f"`generation_kwargs` has {', '.join(unknown)}, which cannot go to vLLM. These can: {', '.join(EXTRA_NAMES)}.",
    )
    extras = {name: value for name, value in extra_sampling.items() if value is not None}
    check(isinstance(extras.get("structured_outputs", {}), dict), "`structured_outputs` must be a dict.")
    if regex is not None:
        check("structured_outputs" not in extras, "Set `vllm_structured_outputs_regex` or `structured_outputs`.")
        extras["structured_outputs"] = {"regex": regex}
    return extras


def find_reasoning_delimiters(tokenizer: Any) -> tuple[str, str]:
    """Return the strings between which vLLM counts tokens for `thinking_token_budget`."""
    added_tokens, template = tokenizer.get_added_vocab(), str(tokenizer.chat_template)
    for start, end in _REASONING_DELIMITERS:
        if end in added_tokens or end in template:
            return start, end
    raise ValueError(
        "`thinking_token_budget` needs a reasoning model, but the tokenizer and its chat template have none of: "
        f"{', '.join(end for _, end in _REASONING_DELIMITERS)}. For other delimiters, use `vllm_mode='server'` and "
        "start the server with `--reasoning-parser`."
    )


def build_sampling_params(fields: dict[str, Any]) -> Any:
    """Raise ValueError for what vLLM rejects. Callers take any other exception for a failure of the engine."""
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    try:
        if "structured_outputs" in fields:
            fields = fields | {"structured_outputs": StructuredOutputsParams(**fields["structured_outputs"])}
        return SamplingParams(**fields, detokenize=bool(fields["stop"]), output_kind=RequestOutputKind.FINAL_ONLY)
    except VLLMValidationError as error:
        raise ValueError(f"vLLM rejects the sampling parameters: {error}") from None


def is_exact(logprobs_mode: str, sampling: Sampling, extras: Mapping[str, Any]) -> bool:
    """Whether this mode gives log-probs over the whole vocabulary at the scoring temperature.

    Raw ones are taken before the temperature, and processed ones after the filters too. A grammar masks the logits
    before either.
    """
    if logprobs_mode == RAW:
        return sampling.scoring_temperature == 1 and "structured_outputs" not in extras
    untouched = Sampling(sampling.temperature, stop_ids=sampling.stop_ids, stop_strings=sampling.stop_strings)
    return (
        logprobs_mode == PROCESSED
        and sampling == untouched
        and sampling.scoring_temperature >= _LOWEST_TEMPERATURE
        and not any(extras.get(name) for name in (*_LOGIT_RULES, "min_tokens"))
        and "thinking_token_budget" not in extras
    )


def best_logprobs_mode(sampling: Sampling) -> str:
    return RAW if sampling.scoring_temperature == 1 else PROCESSED


@dataclass(frozen=True)
class Translator:
    extras: Mapping[str, Any]
    logprobs_mode: str
    max_length: int
    tokenizer: Any
    max_stop_strings: int  # that vLLM takes; `build_completion` applies any others

    def fields(self, request: Request) -> dict[str, Any]:
        """For SamplingParams or the server. Each rule is stated, as a server fills gaps from the model's defaults."""
        room = self.max_length - len(request.prompt)
        check(
            room > 0,
            f"A prompt has {len(request.prompt)} tokens, but vLLM takes {self.max_length} with the completion. "
            "Raise `vllm_max_model_length` and `vllm_gpu_memory_utilization`, or the server's `--max-model-len`.",
        )
        max_tokens, sampling = min(request.max_tokens, room), self._with_extra_stops(request.sampling)
        biases = {int(token): bias for token, bias in self.extras.get("logit_bias", {}).items()}
        fields = {
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "skip_special_tokens": False,  # a stop string may be one
            "spaces_between_special_tokens": False,
            **self.extras,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": biases | {int(token): _BAN for token in sampling.banned_ids} or None,
            "stop": list(sampling.stop_strings[: self.max_stop_strings]),
            "stop_token_ids": [int(token) for token in sampling.stop_ids],
            "ignore_eos": True,  # so that the stop ids alone decide
            "min_tokens": min(sampling.min_tokens, max_tokens),
            "max_tokens": max_tokens,
            "seed": int(request.seed),
            "logprobs": 0 if is_exact(self.logprobs_mode, sampling, self.extras) else None,
        }
        build_sampling_params(fields)  # an invalid request must fail alone, and not in the engine's step
        return fields

    def build_completion(
        self, request: Request, ids: Sequence[int], logps: Sequence[float] | None, reason: str, stopped_by: object
    ) -> Completion:
        """`reason` and `stopped_by` are vLLM's `finish_reason` and `stop_reason`."""
        if reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with the reason {reason!r}. Its log may say why.")
        stop: StopReason = "stop_string" if isinstance(stopped_by, str) else "stop_id"
        tokens, stop = np.array(ids, np.int64), "length" if reason == "length" else stop
        sampling = self._with_extra_stops(request.sampling)
        if unsent_strings := sampling.stop_strings[self.max_stop_strings :]:
            for length in range(1, len(tokens) + (stop != "stop_id")):
                if ends_with_stop_string(tokens[:length], unsent_strings, self.tokenizer):
                    tokens, stop = tokens[:length], "stop_string"
                    break
        if request.on_token:
            for token in tokens.tolist():
                request.on_token(token)
        return Completion(tokens, stop, None if logps is None else np.array(logps[: len(tokens)], np.float32))

    def _with_extra_stops(self, sampling: Sampling) -> Sampling:
        strings = self.extras.get("stop", ())
        own_ids = () if self.extras.get("ignore_eos") else sampling.stop_ids
        return replace(
            sampling,
            stop_strings=(*sampling.stop_strings, *([strings] if isinstance(strings, str) else strings)),
            stop_ids=(*own_ids, *self.extras.get("stop_token_ids", ())),
            min_tokens=self.extras.get("min_tokens", sampling.min_tokens),
        )

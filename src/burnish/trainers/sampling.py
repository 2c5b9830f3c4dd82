"""Read the options that `generate` and vLLM take."""

from collections.abc import Mapping
from typing import Any

from burnish.generation.protocol import Sampling

# Their names for what `Sampling` holds.
_SAMPLING_NAMES = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_tokens")},
    "min_new_tokens": "min_tokens",
    "eos_token_id": "stop_ids",
    "stop_token_ids": "stop_ids",
    "stop_strings": "stop_strings",
    "stop": "stop_strings",
    "suppress_tokens": "banned_ids",
}
_LENGTH_NAMES = ("max_new_tokens", "max_tokens")
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "cache_implementation", "disable_compile")


class GenerationOptions:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}

    def sampling(self, **defaults: Any) -> Sampling:
        settings = defaults | {
            _SAMPLING_NAMES[name]: value for name, value in self._given.items() if name in _SAMPLING_NAMES
        }
        for name in settings.keys() & {"stop_ids", "stop_strings", "banned_ids"}:
            settings[name] = (settings[name],) if isinstance(settings[name], int | str) else tuple(settings[name])
        settings["top_k"] = max(settings["top_k"], 0)  # vLLM has -1 for all
        settings["temperature"] *= bool(self._given.get("do_sample", True))
        return Sampling(**settings)

    def max_tokens(self, usual: int | None) -> int | None:
        return next((self._given[name] for name in _LENGTH_NAMES if name in self._given), usual)

    @property
    def others(self) -> dict[str, Any]:
        """Those that are left to the generator."""
        known = {*_SAMPLING_NAMES, *_LENGTH_NAMES, *_WITHOUT_EFFECT, "do_sample"}
        return {name: value for name, value in self._given.items() if name not in known}

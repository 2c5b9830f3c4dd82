"""The checkpoint from which vLLM builds its model, and how the model in training differs from it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, cached_file

from burnish.declare import check

_SAVE_ADVICE = "Save the model and its tokenizer, and train from that directory."
# These determine which tensors exist, and vLLM first loads the checkpoint's.
_STRUCTURAL_KEYS = ("vocab_size", "tie_word_embeddings", "hidden_size", "num_hidden_layers", "per_layer_config")
# Loading and training change these. They do not affect the logits that vLLM computes from dense weights.
_IGNORED_KEYS = {
    *("architectures", "transformers_version", "model_type", "dtype", "quantization_config", "use_cache"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "output_router_logits"),
}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a directory or a Hub id
    hub_options: Mapping[str, Any]  # for `from_pretrained`

    @classmethod
    def from_model(cls, transformer: Any, trust_remote_code: bool) -> "Checkpoint":
        """`load_model` records `hub_options`. For any other model, the default revision is assumed."""
        name = transformer.name_or_path
        check(bool(name), f"vLLM needs a model that was loaded from a directory or the Hub. {_SAVE_ADVICE}")
        options = {"trust_remote_code": trust_remote_code, **getattr(transformer, "hub_options", {})}
        return cls(name, options)

    def get_engine_arguments(self) -> dict[str, Any]:
        """Return the arguments that make `vllm.LLM` read the files that transformers read."""
        options = dict(self.hub_options)
        # By default, vLLM prefers a repository's files in Mistral's format, which have another config.
        arguments = {"config_format": "hf", "load_format": "hf", "trust_remote_code": options.pop("trust_remote_code")}
        if any(options.get(name) for name in ("subfolder", "cache_dir", "local_files_only")):  # vLLM lacks these
            return arguments | {"model": str(Path(str(cached_file(self.name, CONFIG_NAME, **options))).parent)}
        return arguments | {"model": self.name, "revision": options.get("revision"), "hf_token": options.get("token")}

    def compute_config_overrides(
        self, config: PreTrainedConfig, applied: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Return the `hf_overrides` that turn the checkpoint's config, with those in `applied`, into `config`."""
        saved = AutoConfig.from_pretrained(self.name, **self.hub_options)
        _apply_overrides(saved, applied or {})
        check(
            getattr(saved, "quantization_config", None) is None,
            f"{self.name} is stored quantized, but vLLM gets dense weights. Use the dense checkpoint, with "
            "`load_in_4bit`.",
        )
        for name in saved.sub_configs:  # `AutoModelForCausalLM` loads only the text model of a multimodal checkpoint
            if type(getattr(saved, name)) is type(config):
                overrides = self._compare_configs(getattr(saved, name), config)
                return {name: overrides} if overrides else {}
        return self._compare_configs(saved, config)

    def _compare_configs(self, saved: PreTrainedConfig, config: PreTrainedConfig) -> dict[str, Any]:
        # JSON makes tuples and lists comparable, and is what a server reports.
        saved_values, values = (json.loads(each.to_json_string(use_diff=False)) for each in (saved, config))
        overrides = {}
        for key, value in values.items():
            if key.startswith("_") or key in _IGNORED_KEYS or value == saved_values.get(key):
                continue
            if key in config.sub_configs and value is not None and saved_values.get(key) is not None:
                if nested := self._compare_configs(getattr(saved, key), getattr(config, key)):
                    overrides[key] = nested
                continue
            check(
                key not in _STRUCTURAL_KEYS,
                f"`{key}` is {value}, but vLLM would take {saved_values.get(key)} from {self.name}. {_SAVE_ADVICE}",
            )
            overrides[key] = value
        return overrides


def _apply_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if key in config.sub_configs and isinstance(value, dict):
            _apply_overrides(getattr(config, key), value)
        else:
            setattr(config, key, value)

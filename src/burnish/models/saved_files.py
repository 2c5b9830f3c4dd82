"""What a saved model needs, besides what `save_pretrained` writes, to load in transformers and PEFT."""

import copy
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer
from transformers.utils import cached_file

from burnish import disk
from burnish.data.chat import tokenizer_of
from burnish.models.loading import is_peft_model, transformer_of
from burnish.models.sharding import read_whole

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_LEGACY_TEMPLATE = "chat_template.json"


def read_processor_files(model: Any, processing_class: Any) -> None:
    """Attach a multimodal model's processor files to it, if it trains with only a tokenizer.

    They are copied, because loading the processor needs packages, such as torchvision, that training on text does not.
    """
    config = model.config
    if tokenizer_of(processing_class) is not processing_class or config.get_text_config() is config:
        return
    options = {key: value for key, value in getattr(model, "hub_options", {}).items() if key != "trust_remote_code"}
    model.processor_files = {}
    for name in (*_PROCESSOR_FILES, *([] if processing_class.chat_template else [_LEGACY_TEMPLATE])):
        with suppress(OSError):  # a processor has only some of them
            if model.name_or_path and (path := cached_file(model.name_or_path, name, **options)):
                model.processor_files[name] = Path(path).read_bytes()


def get_resized_vocabulary(model: Any) -> int | None:
    """Return the embedding size of an adapter's model if it differs from the stored base model's, or else None."""
    if not is_peft_model(model):
        return None
    size = transformer_of(model).config.get_text_config().vocab_size
    return None if _read_base_vocabulary(transformer_of(model)) in (None, size) else size


def _read_base_vocabulary(model: Any) -> int | None:
    if not hasattr(model, "stored_vocab_size"):
        model.stored_vocab_size = None
        with suppress(OSError):  # the model was built in memory
            if model.name_or_path:
                config = type(model.config).from_pretrained(model.name_or_path, **getattr(model, "hub_options", {}))
                model.stored_vocab_size = config.get_text_config().vocab_size
    return model.stored_vocab_size


def _gather_frozen_embeddings(model: Any) -> dict[str, Tensor]:
    layers = (transformer_of(model).get_input_embeddings(), transformer_of(model).get_output_embeddings())
    return {
        f"{prefix}.{name}": read_whole(weight).cpu()
        for prefix, module in model.named_modules()
        if module in layers
        for name, weight in module.named_parameters(remove_duplicate=False)
        if not weight.requires_grad and name.rpartition(".")[0] in ("", "base_layer", "token_adapter.base_layer")
    }


def save_companion_files(model: Any, processing_class: Any, directory: Path, should_save: bool) -> None:
    """Complete a directory in which a model and its processing class were saved. Ranks that shard it all take part."""
    size = get_resized_vocabulary(model)
    embeddings = _gather_frozen_embeddings(model) if size else {}
    if not should_save:
        return
    # PEFT omits a resized layer if the config has sub-configs, or if the adapter targets only the other of the two.
    if embeddings and (path := directory / "adapter_model.safetensors").exists():
        with safe_open(path, "pt") as file:
            is_complete = embeddings.keys() <= set(file.keys())
        if not is_complete:
            with disk.replacing(path) as temporary_path:
                save_file(embeddings | load_file(path), temporary_path, {"format": "pt"})
    for name, content in getattr(transformer_of(model), "processor_files", {}).items():
        (directory / name).write_bytes(content)
    if size and (missing_count := size - len(tokenizer_of(processing_class))) > 0:
        # `AutoPeftModel` resizes the embeddings to the tokenizer's length. TRL pads a tokenizer with the same names.
        padded = copy.deepcopy(processing_class)
        vocabulary = tokenizer_of(padded).get_vocab()
        names = (name for index in count() if (name := f"<extra_id_{index}>") not in vocabulary)
        tokenizer_of(padded).add_tokens(list(islice(names, missing_count)))
        padded.save_pretrained(directory)


def is_same_tokenizer(directory: Path, tokenizer: Any) -> bool:
    """Whether `directory` holds `tokenizer`, perhaps from before tokens were added to it."""
    try:
        stored = AutoTokenizer.from_pretrained(directory, trust_remote_code=False).get_vocab()
    except Exception:  # `tokenizers` raises the base class for a file that it cannot parse
        return False
    return stored.items() <= tokenizer.get_vocab().items()

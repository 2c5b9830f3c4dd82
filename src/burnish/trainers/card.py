"""The model card."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from burnish.models.head import classifies_tokens, is_classifier
from burnish.models.saved_files import get_resized_vocabulary

_SIGNATURE = "<!-- Written by Burnish. Remove this line to keep your edits. -->"

_BODY = """\
# {name}

{origin} trained with {method} by Burnish{data}.

```python
{loading}
print(model({example}))
```

## Versions

{versions}
"""

_LOADING = """\
from transformers import pipeline

model = pipeline("{task}", model={location!r})"""
# transformers does not resize a base model for its adapter.
_RESIZED_LOADING = """\
from peft import PeftConfig, PeftModel
from transformers import {architecture}, pipeline

base_name = PeftConfig.from_pretrained({location!r}).base_model_name_or_path
base = {architecture}.from_pretrained(base_name{labels})
base.resize_token_embeddings({size})
model = pipeline("{task}", model=PeftModel.from_pretrained(base, {location!r}), tokenizer={location!r})"""


def is_replaceable(directory: Path) -> bool:
    """Whether `directory` has no model card, or one from which the user has not removed Burnish's signature."""
    path = directory / "README.md"
    return not path.exists() or _SIGNATURE.encode() in path.read_bytes()


@cache
def _format_versions() -> str:
    return "\n".join(f"- {name} {version(name)}" for name in ("burnish", "transformers", "torch", "datasets"))


def _task(model: Any) -> str:
    if not is_classifier(model):
        return "text-generation"
    return "token-classification" if classifies_tokens(model) else "text-classification"


def write_model_card(
    trainer: Any,
    model: Any,
    directory: Path,
    name: str | None = None,
    dataset: str | None = None,
    tags: str | Sequence[str] | None = None,
) -> None:
    output_dir, task = Path(trainer.args.output_dir), _task(model)
    name = name or (trainer.args.hub_model_id or output_dir.resolve().name).rpartition("/")[2]
    # Local paths mean nothing on the Hub, and may be private.
    sources = model.config.name_or_path, dataset
    base_model, dataset = (None if not each or Path(each).exists() else each for each in sources)
    metadata = ModelCardData(
        base_model=base_model,
        datasets=dataset,
        library_name="transformers",
        model_name=name,
        tags=sorted({"generated_from_trainer", *model.model_tags, *([tags] if isinstance(tags, str) else tags or [])}),
    )
    size = get_resized_vocabulary(trainer.policy_model)
    loading = (_RESIZED_LOADING if size else _LOADING).format(
        task=task,
        location=trainer.hub_model_id or name,
        architecture=type(model).__name__.removeprefix("FSDP"),
        labels=f", num_labels={model.config.num_labels}" if is_classifier(model) else "",
        size=size,
    )
    body = _BODY.format(
        name=name,
        origin=f"[{base_model}](https://huggingface.co/{base_model})," if base_model else "A language model",
        method=trainer.method,
        data=f" on [{dataset}](https://huggingface.co/datasets/{dataset})" if dataset else "",
        loading=loading,
        example='[{"role": "user", "content": "Hello!"}]'
        if trainer.processing_class.chat_template and task == "text-generation"
        else '"Once upon a time"',
        versions=_format_versions(),
    )
    (directory / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n\n{body}\n{_SIGNATURE}\n", encoding="utf-8")

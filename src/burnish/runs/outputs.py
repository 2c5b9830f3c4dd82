"""The names that each kind of run may write, as glob patterns.

They predict conflicts before a run starts. Only the manifest decides what is deleted, overwritten or archived.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

TRAINER_LOG, TRAINER_STATE, MODEL_CARD = "log_history.jsonl", "trainer_state.json", "README.md"
RUN_RECORD, METRICS, SKILLS_RECORD = "run.json", "metrics.jsonl", "skills.json"

FULL_WEIGHTS = (
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model-?????-of-?????.bin", "pytorch_model.bin.index.json"),
)
FULL_MODEL_OUTPUTS = (*FULL_WEIGHTS, "config.json", "generation_config.json")
ADAPTER_OUTPUTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json")
# An adapter and a full model in one directory conflict too: transformers would load only the adapter.
MODEL_OUTPUTS = (*FULL_MODEL_OUTPUTS, *ADAPTER_OUTPUTS, "training_args.json", TRAINER_STATE)
TOKENIZER_OUTPUTS = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json", "*processor_config.json"),
)
COMPLETIONS_OUTPUTS = ("completions/*_?????.parquet", "completions/samples.parquet")
TRAINING_OUTPUTS = (TRAINER_LOG, *COMPLETIONS_OUTPUTS)
AGENT_CHECKPOINT, CURVE, BEST_AGENT = "agent.safetensors", "curve.png", "best"
AGENT_OUTPUTS = (AGENT_CHECKPOINT, RUN_RECORD)
CONTROL_OUTPUTS = (*AGENT_OUTPUTS, METRICS, CURVE)
REPORT_OUTPUTS = ("report.json", "report.html")
STAGE_DATA = "data.jsonl"
DATA_STAGE_OUTPUTS = (STAGE_DATA, "data.dropped.jsonl")
CLUSTER_OUTPUTS = (RUN_RECORD, METRICS, "buffer.sqlite", "buffer.sqlite-wal", "buffer.sqlite-shm")


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def get_checkpoint_step(name: str) -> int | None:
    """None unless `name` is exactly that of a trainer's checkpoint."""
    match = re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None

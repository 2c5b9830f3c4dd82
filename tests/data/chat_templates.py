"""The chat templates that TRL ships, each with a tiny tokenizer that has its control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import tiny

_SPECIAL_TOKEN = re.compile(r"</?[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>")
# Real tokenizers add these without making them special.
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_TAGS += ["<user>", "</user>", "<assistant>", "</assistant>"]
EOS = "<|eos|>"


def get_template_directory():
    trl = find_spec("trl") or pytest.skip("needs TRL", allow_module_level=True)
    return Path(trl.origin).parent / "chat_templates"


def list_template_names():
    return sorted(path.stem for path in get_template_directory().glob("*.jinja"))


def read_template(name):
    path = get_template_directory() / f"{name}.jinja"
    return path.read_text(encoding="utf-8") if path.exists() else pytest.skip("not in this release of TRL")


def create_tokenizer(name):
    template = read_template(name)
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": EOS})
    roles = ["<|user|>", "<|assistant|>", "<|system|>"] * ("'<|' +" in template)  # joined from their parts
    tokenizer.add_tokens(sorted({*_SPECIAL_TOKEN.findall(template), *roles}), special_tokens=True)
    tokenizer.add_tokens([tag for tag in _TAGS if tag in template or ("think>" in tag and "think>" in template)])
    return tokenizer

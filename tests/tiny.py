"""Tiny models, a tokenizer and rows, all made on the spot."""

import random
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from burnish.data.sample import IGNORE, Sample

VOCABULARY = 384
WORDS = "the a cat car dog sat on mat Rome Madrid is capital of Italy what two plus four hello world yes no".split()  # noqa: SIM905

_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
_BODY = "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATE = _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n" + _BODY + "{% endfor %}" + _PROMPT
MARKED_TEMPLATE = TEMPLATE.replace(
    _BODY,
    "{% if m.role == 'assistant' %}{% generation %}" + _BODY + "{% endgeneration %}{% else %}" + _BODY + "{% endif %}",
)
# Keeps reasoning only in the last message.
FORGETFUL_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)


@cache
def _trained(metaspace):
    backend = Tokenizer(models.BPE())
    if metaspace:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    alphabet = [chr(code) for code in range(10, 127)] if metaspace else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "<|start|>", "<|end|>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), *WORDS, "user assistant system"] * 3, trainer)
    return backend.to_str()


def tokenizer(template=TEMPLATE, adds=None, metaspace=False, pad_token="<pad>"):
    """`adds` frames plain text, as in `<s> $A`."""
    backend = Tokenizer.from_str(_trained(metaspace))
    if adds:
        backend.post_processor = processors.TemplateProcessing(adds, special_tokens=[("<s>", 1), ("<|end|>", 3)])
    special = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": pad_token}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # large enough for context and position to matter
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 3,
}


def model(family="llama", seed=0, attention=None, **overrides):
    defaults = AutoConfig.for_model(family)
    settable = {
        name: value
        for name, value in _SIZES.items()
        if hasattr(defaults, name) and not isinstance(getattr(type(defaults), name, None), property)
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **settable | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).float()


def save(folder, family="llama", template=MARKED_TEMPLATE, **overrides):
    model(family, **overrides).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def classifier(family="llama", seed=1, **overrides):
    config = model(family, num_labels=1, **overrides).config
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config).eval()


def turn(role, content):
    return [{"role": role, "content": content}]


def rows(kind, count=12, seed=0):
    rng = random.Random(seed)

    def text(low=2, high=14):
        return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))

    system = turn("system", text(10, 12))

    def prompt():
        return system + turn("user", text())

    def answer():
        return turn("assistant", text())

    def implicit(opening, chosen, rejected):
        return {"chosen": opening + chosen, "rejected": opening + rejected}

    makers = {
        "text": lambda: {"text": text(4, 30)},
        "completion": lambda: {"prompt": text(), "completion": " " + text()},
        "messages": lambda: {"messages": prompt() + answer() + turn("user", text()) + answer()},
        "chat_completion": lambda: {"prompt": prompt(), "completion": answer()},
        "prompts": lambda: {"prompt": text()},
        "chat_prompts": lambda: {"prompt": prompt()},
        "tokenised": lambda: {"input_ids": rng.choices(range(4, VOCABULARY), k=rng.randint(3, 9))},
        "labelled": lambda: {"prompt": text(), "completion": " " + text(), "label": rng.random() < 0.5},
        "chat_labelled": lambda: {"prompt": prompt(), "completion": answer(), "label": rng.random() < 0.5},
        "steps": lambda: {"prompt": text(), "completions": [text(), text()], "labels": [True, rng.random() < 0.5]},
        "pairs": lambda: {"prompt": text(), "chosen": " " + text(), "rejected": " " + text()},
        "chat_pairs": lambda: {"prompt": prompt(), "chosen": answer(), "rejected": answer()},
        "implicit_pairs": lambda: implicit(text(), " yes " + text(), " no " + text()),
        "implicit_chat_pairs": lambda: implicit(prompt(), answer(), answer()),
    }
    return [makers[kind]() for _ in range(count)]


def branching_samples(scale=1, seed=0):
    """Rows that share all, some or none of a prefix. One is a prefix of another, and two are equal."""
    rng = np.random.default_rng(seed)
    prefix = rng.integers(4, VOCABULARY, 20 * scale)
    shapes = [(20, 15), (20, 9), (7, 22), (0, 13), (20, 1), (12, 0)]
    sequences = [np.concatenate([prefix[: a * scale], rng.integers(4, VOCABULARY, b * scale)]) for a, b in shapes]
    return [Sample(ids, np.where(rng.random(len(ids)) < 0.6, ids, IGNORE)) for ids in [*sequences, sequences[0]]]


def plain_logps(model, sample):
    """The reference for every fast path: one row through the model as it is."""
    input_ids = torch.from_numpy(sample.input_ids).to(model.device)[None]
    logits = model(input_ids=input_ids, use_cache=False).logits[0, -len(sample) : -1].float()
    labels = torch.from_numpy(sample.labels[1:]).to(model.device)
    return -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != IGNORE]


def take_gradient(model):
    parts = [each.grad if each.grad is not None else 0 * each for each in model.parameters() if each.requires_grad]
    gradient = torch.cat([part.detach().flatten() for part in parts])
    model.zero_grad()
    return gradient


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm()).item()

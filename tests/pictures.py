"""Tiny vision-language models, their processors, and rows with images."""

import random

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endif %}"
)
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}


def _tokenizer(marker, **special):
    backend = tiny.tokenizer().backend_tokenizer
    template = tiny.TEMPLATE.replace("{{ m.content }}", _PARTS.replace("MARKER", marker))
    named = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<pad>", "extra_special_tokens": special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _llava():
    """Each image is a fixed run of tokens."""
    tokenizer = _tokenizer("<image>", image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=tokenizer.chat_template, **options)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        text_config=tiny.model(vocab_size=len(tokenizer)).config,
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return processor, config


def _gemma3():
    """An image's tokens see each other, and the line breaks around it merge with the template's."""
    tokenizer = _tokenizer("<boi>", image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)
    config = transformers.Gemma3Config(
        text_config=tiny.model("gemma3_text", vocab_size=len(tokenizer)).config,
        vision_config=transformers.SiglipVisionConfig(**_VISION, vision_use_head=False),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    return processor, config


def save(folder, family, seed=0):
    processor, config = {"llava": _llava, "gemma3": _gemma3}[family]()
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    with torch.no_grad():  # Gemma's projection starts at zero, which would hide the images
        for name, weight in model.named_parameters():
            if "projector" in name:
                weight.normal_(0, 0.3)
    model.generation_config.eos_token_id = [3, *range(100, 130)]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(20, 24, 3), dtype=np.uint8))


def rows(kind, count=8):
    """Every two rows have the same text, and differ only in their images. The last two have two images each."""
    texts = tiny.rows(kind, count // 2)
    made = [texts[at // 2] | {"images": [image(at), image(at + count)][: 1 + (at >= count - 2)]} for at in range(count)]
    random.Random(0).shuffle(made)
    return made

"""Write tiny_model/ and homeward.jsonl: a Llama with 19,000 random weights and 16 words, and its tasks."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERE = Path(__file__).parent
WORDS = ["<end>", "<unknown>", "system", "user", "assistant", "north", "south", "east", "west"]
WORDS += ["wind", "from", "the", "blows", "you", "walk", "home"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)

backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unknown>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
tokenizer.save_pretrained(HERE / "tiny_model")

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=0, initializer_range=0.1, **sizes)
LlamaForCausalLM(config).save_pretrained(HERE / "tiny_model")

tasks = [{"prompt": "you walk home", "turns": 2 + number % 2} for number in range(16)]
(HERE / "homeward.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))

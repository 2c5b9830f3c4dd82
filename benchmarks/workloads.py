"""The rows and models that the benchmarks run on. A workload is a method and any traits, as in `dpo-long-lora`."""

import json
import random
import textwrap
from dataclasses import dataclass
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OTHER_FAMILY = "distilbert/distilgpt2"
# Width, inner width, layers, heads, key heads and vocabulary: of SmolLM2-135M, Llama-3.2-1B and Llama-3.1-8B.
SHAPES = {
    "tiny": (64, 96, 2, 8, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49_152),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "8b": (4096, 14336, 32, 32, 8, 128_256),
}

TRAINERS = {name: name.upper() for name in ("sft", "dpo", "kto", "bco", "orpo", "cpo", "prm", "grpo", "rloo", "ppo")}
TRAINERS |= {"reward": "Reward", "online-dpo": "OnlineDPO", "distillation": "Distillation", "gkd": "GKD"}
TRAITS = {
    "long": "every row opens with a system message that holds four worked examples",
    "short": "rows of about 20 tokens of plain text, and four times as many",
    "4k": "one row, or pair, of 4,000 tokens of plain text",
    "text": "plain text, so that rows share nothing and every token is scored",
    "turns": "chats of four exchanges, and a quarter as many",
    "images": f"the question is a picture, for {VISION_MODEL}",
    "gpt2": f"plain text on {OTHER_FAMILY}",
    "vocabulary": "a random Qwen3 of 151,936 tokens, with 8 layers of width 512",
    "lora": "an adapter of rank 16 on all linear layers",
    "compiled": "Burnish runs with `torch_compile=True`, as it does by default in a long run",
    "packed": "`packing=True`",
    "evaluate": "time `evaluate` on two steps' rows",
    "prepare": "time building a trainer on `--chats` rows, with the model loaded already",
    "save": "time writing a checkpoint",
    "start": "time a script from its launch until its first step begins",
    "command": "time the whole command, from a file of rows to a saved model",
}
USUAL = """
    sft dpo kto reward grpo rloo sft-long dpo-long kto-long reward-long grpo-long rloo-long
    orpo cpo bco prm ppo online-dpo distillation gkd sft-images dpo-images generate generate-long
    sft-lora dpo-lora sft-gpt2 dpo-gpt2 grpo-gpt2 sft-vocabulary dpo-vocabulary grpo-vocabulary
    sft-short dpo-short sft-4k sft-text sft-turns dpo-turns sft-evaluate dpo-evaluate
    sft-prepare dpo-prepare sft-turns-prepare sft-text-packed-prepare sft-start sft-save sft-command
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Workload:
    method: str
    traits: frozenset

    @classmethod
    def parse(cls, name):
        method = next((each for each in (*TRAINERS, "generate") if f"{name}-".startswith(f"{each}-")), None)
        traits = frozenset(name.removeprefix(method or "").split("-")[1:])
        if method is None or not traits <= TRAITS.keys():
            raise ValueError(f"There is no workload {name}.")
        return cls(method, traits)

    def has(self, *traits):
        return not self.traits.isdisjoint(traits)

    @property
    def is_paired(self):
        return self.method in ("dpo", "reward", "orpo", "cpo")

    @property
    def is_unpaired(self):
        return self.method in ("kto", "bco")

    @property
    def is_sampled(self):
        """Each library draws its own completions."""
        return self.method in ("grpo", "rloo", "generate", "ppo", "online-dpo", "distillation", "gkd")

    def step_rows(self, sequences):
        """Online DPO counts prompts, each of which has two completions."""
        scale = 4 if self.has("short") else 1 / 4 if self.has("turns") else 0 if self.has("4k") else 1
        scale *= 1 / 2 if self.is_paired else 2 if self.is_sampled and self.method != "online-dpo" else 1
        return max(1, int(sequences * scale))


_GOODS = ("apples", "bolts", "tickets", "crates", "seedlings", "notebooks", "tiles", "lamps")
_PLACES = ("shop", "warehouse", "school", "farm", "library", "factory", "market stall", "museum")


def _solution(rng, goods, start, changes, slips):
    lines, count = [], start
    for day, change in enumerate(changes, 1):
        result = count + change + (rng.randint(1, 9) if slips else 0)
        lines.append(f"After day {day} there are {count} {'+-'[change < 0]} {abs(change)} = {result} {goods}.")
        count = result
    return "\n".join([*lines, f"A: {count}"])


def generated_problems(count, seed=0):
    """Word problems of about GSM8K's lengths, each with a right and a wrong solution."""
    rng = random.Random(seed)
    for _ in range(count):
        goods, start = rng.choice(_GOODS), rng.randint(100, 400)
        changes = [rng.choice([-1, 1]) * rng.randint(2, 19) for _ in range(rng.randint(2, 7))]
        events = ", then ".join(f"{'gets' if change > 0 else 'sells'} {abs(change)}" for change in changes)
        yield {
            "question": f"A {rng.choice(_PLACES)} has {start} {goods}. Day by day it {events}. How many are left?",
            "right": _solution(rng, goods, start, changes, slips=False),
            "wrong": [_solution(rng, goods, start, changes[: rng.randint(2, 7)], slips=True)],
        }


def read_problems(path, count=100):
    """From a JSONL file with `question`, `right` and a list `wrong`, or else generated."""
    if path is None:
        return list(generated_problems(count))
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()[:count]]


def _picture_of(text):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(image).text((12, 12), textwrap.fill(text, 44), "black", font_size=22)
    return image


def _shaped(workload, problems):
    """Each problem's prompt, and its right and wrong answers."""

    def said(role, content):
        return [{"role": role, "content": content}]

    def worked(some):
        return [f"{problem['question']}\n{problem['right']}" for problem in some]

    system = said("system", "\n\n".join(["Solve the problem step by step.", *worked(problems[:4])]))
    for at, problem in enumerate(problems[4:], 4):
        question, answers = problem["question"], (problem["right"], problem["wrong"][0])
        if workload.has("short"):
            yield " ".join(question.split()[:10]), *(" " + " ".join(each.split()[:5]) for each in answers)
        elif workload.has("4k"):  # more than enough, for `max_length` to cut
            others = [problems[(at + step) % len(problems)] for step in range(1, 50)]
            yield question, *("\n\n".join(["", each, *worked(others)]) for each in answers)
        elif workload.has("text", "gpt2"):
            yield question, *("\n" + each for each in answers)
        else:
            earlier = problems[at - 3 : at] * workload.has("turns")
            turns = [said("user", each["question"]) + said("assistant", each["right"]) for each in earlier]
            asked = said("user", "Solve this problem." if workload.has("images") else question)
            prompt = system * workload.has("long") + [message for turn in turns for message in turn] + asked
            yield prompt, *(said("assistant", each) for each in answers)


def rows(workload, problems):
    for problem, (prompt, right, wrong) in zip(problems[4:], _shaped(workload, problems), strict=True):
        row = {"prompt": prompt} | ({"image": _picture_of(problem["question"])} if workload.has("images") else {})
        if workload.method == "prm":
            for solution, label in ((problem["right"], True), (problem["wrong"][0], False)):
                steps = solution.splitlines()
                yield {"prompt": problem["question"], "completions": steps, "labels": [label] * len(steps)}
        elif workload.method == "gkd" or (workload.method == "sft" and workload.has("turns")):
            yield {"messages": prompt + right}
        elif workload.method == "sft" and workload.has("text", "4k"):
            yield {"text": prompt + right}
        elif workload.method == "distillation":
            yield row | {"messages": prompt}  # which is what TRL 1.5.1 reads
        elif workload.is_unpaired:
            yield from (row | {"completion": answer, "label": answer is right} for answer in (right, wrong))
        elif workload.is_paired:
            yield row | {"chosen": right, "rejected": wrong}
        else:
            yield row | ({} if workload.is_sampled else {"completion": right})


def distinct_tokens(completion_ids, **_):
    """A dense reward, so that no group has zero advantage and no work can be skipped."""
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def save_large_vocabulary(folder, tokenizer_source):
    """Its head is three quarters of its weights. Rows use only the tokens that the tokenizer has."""
    import torch
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    layers = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
    config = Qwen3Config(
        vocab_size=151_936, **layers, **heads, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _made_up_tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    backend = ByteLevelBPETokenizer()
    texts = [f"{problem['question']}\n{problem['right']}" for problem in generated_problems(200)]
    backend.train_from_iterator(texts, vocab_size=400, special_tokens=["<|end|>", "<|start|>"], show_progress=False)
    template = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def load_tokenizer(directory=None):
    """By default, one is trained on the spot, for machines without a network."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(directory) if directory else _made_up_tokenizer()


def build_random_model(size, tokenizer, layer_count=None):
    """A Llama with random bf16 weights, on the GPU if there is one."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    hidden, inner, layers, heads, key_heads, vocabulary = SHAPES[size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layer_count or layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=size != "8b",
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def save_random_model(directory, size, tokenizer_directory=None):
    tokenizer = load_tokenizer(tokenizer_directory)
    build_random_model(size, tokenizer).save_pretrained(directory)
    tokenizer.save_pretrained(directory)

"""Check an installed Burnish, offline: SFT from Python, then DPO and the other commands from the command line."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

from datasets import Dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback

import burnish

TEXT = "the cat sat on the mat"


def save_tiny_model(folder):
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([TEXT], vocab_size=260, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=260, eos_token_id=0, **sizes)).save_pretrained(folder)


def command(*arguments):
    script = Path(sys.executable).with_name("burnish")
    return subprocess.run([script, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def losses(log_history):
    return [entry["loss"] for entry in log_history if "loss" in entry]


def main():
    package = Path(burnish.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not the installed copy"
    assert (package / "py.typed").exists()

    save_tiny_model("base")
    config = burnish.SFTConfig("sft", max_steps=20, learning_rate=1e-2, logging_steps=1, disable_tqdm=True)
    trainer = burnish.SFTTrainer("base", config, train_dataset=Dataset.from_dict({"text": [TEXT] * 8}))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    trainer.save_model()
    first, *_, last = losses(trainer.state.log_history)
    assert last < first / 2, (first, last)
    assert trainer.scorer(trainer.model).uses_tree

    Path("pairs.csv").write_text("prompt,chosen,rejected\nthe cat, ran, sat\n")
    options = ["--output_dir=dpo", "--max_steps=5", "--learning_rate=1e-3", "--logging_steps=1"]
    command("dpo", "--model=sft", "--dataset_name=pairs.csv", *options)
    first, *_, last = losses(json.loads(Path("dpo/trainer_state.json").read_text())["log_history"])
    assert math.isclose(first, math.log(2), abs_tol=1e-4), first
    assert last < first, last
    Path("prompts.csv").write_text("prompt\nthe cat\nthe\n")
    Path("scoring.py").write_text("def length(completions, **_):\n    return [len(each) for each in completions]\n")
    options = ["--output_dir=grpo", "--max_steps=1", "--max_completion_length=4", "--reward_funcs=scoring.length"]
    command("grpo", "--model=sft", "--dataset_name=prompts.csv", *options)
    assert json.loads(Path("grpo/trainer_state.json").read_text())["global_step"] == 1
    assert "--learning_rate" in command("sft", "--help")
    assert command("--version").strip() == burnish.__version__
    print(f"Burnish {burnish.__version__} trains on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
        os.chdir("..")

"""Teach a 135M model to add and subtract, from no more than whether its answers are right.

Needs `pip install reasoning-gym`. Writes the model and a picture of its learning curve to runs/arithmetic.
"""

import argparse
import re

import numpy as np
import reasoning_gym
from datasets import Dataset
from matplotlib.figure import Figure

from burnish import GRPOConfig, GRPOTrainer
from burnish.generation.builtin import BuiltInGenerator
from burnish.generation.protocol import Request, Sampling

MAX_TOKENS = 20


def problems(held_out):
    """No question is in both parts."""
    task = reasoning_gym.create_dataset("chain_sum", size=4000, seed=0, max_terms=2, min_digits=1, max_digits=2)
    answers = {entry["question"]: entry["answer"] for entry in task}
    rows = [{"prompt": [{"role": "user", "content": question}], "answer": each} for question, each in answers.items()]
    return Dataset.from_list(rows).train_test_split(held_out, seed=0)


def is_right(text, answer):
    """The last number counts."""
    return re.findall(r"-?\d+", text)[-1:] == [answer]


def correct(completions, answer, **_):
    return [float(is_right(turns[-1]["content"], each)) for turns, each in zip(completions, answer, strict=True)]


def greedy_accuracy(model, tokenizer, rows):
    prompts = tokenizer.apply_chat_template(list(rows["prompt"]), add_generation_prompt=True)["input_ids"]
    greedy = Sampling(temperature=0, stop_ids=(tokenizer.eos_token_id,))
    generator = BuiltInGenerator(model)
    with generator.session():
        completions = generator.generate([Request(np.array(prompt), MAX_TOKENS, greedy) for prompt in prompts])
    texts = [tokenizer.decode(completion.ids) for completion in completions]
    return np.mean(list(map(is_right, texts, rows["answer"])))


def draw(history, path):
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("reward", "Training", "-"), ("eval_reward", "Held out", "o-")):
        axes.plot(*np.array([(each["step"], each[name]) for each in history if name in each]).T, style, label=label)
    axes.set(xlabel="Step", ylabel="Share of sampled answers that are right", ylim=(0, 1))
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--held-out", type=int, default=256)
    options = parser.parse_args()

    rows = problems(options.held_out)
    config = GRPOConfig(
        "runs/arithmetic",
        max_steps=options.steps,
        learning_rate=1e-5,
        per_device_train_batch_size=64,
        max_completion_length=MAX_TOKENS,
        num_generations_eval=1,
        per_device_eval_batch_size=options.held_out,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=15,
        logging_steps=min(5, options.steps),
        save_strategy="no",
    )
    trainer = GRPOTrainer("HuggingFaceTB/SmolLM2-135M-Instruct", correct, config, rows["train"], rows["test"])
    before = greedy_accuracy(trainer.model, trainer.processing_class, rows["test"])
    trainer.train()
    after = greedy_accuracy(trainer.model, trainer.processing_class, rows["test"])
    trainer.save_model()
    draw(trainer.state.log_history, "runs/arithmetic/curve.png")
    print(f"Held-out accuracy, decoding greedily: {before:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    main()

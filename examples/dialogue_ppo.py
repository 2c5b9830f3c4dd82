"""Teach a chat model to reply as people do in everyday dialogues, with PPO.

A reply earns its METEOR against the real reply, plus a bonus if it has the same intent, less an adaptive KL penalty.
Needs `pip install nltk`. The data is a folder in DailyDialog's layout. The one in examples/data is a tiny sample,
written and labelled by a model.
"""

import argparse
from pathlib import Path

import transformers
from datasets import Dataset

from burnish import PPOConfig, PPOTrainer
from burnish.rewards import get_label_match_reward, get_meteor_reward

INTENTS = {"1": "inform", "2": "question", "3": "directive", "4": "commissive"}
CONTEXT_TURNS = 5


def read_dialogues(folder):
    """A line has a dialogue's turns, each ended by `__eou__`. The same line of the other file has their intents."""
    paths = [Path(folder, f"dialogues_{kind}.txt") for kind in ("text", "act")]
    texts, acts = (path.read_text(encoding="utf-8-sig").strip().split("\n") for path in paths)
    if len(texts) != len(acts):
        raise SystemExit(f"{paths[0]} has {len(texts)} lines, but {paths[1]} has {len(acts)}.")
    for number, (text, line) in enumerate(zip(texts, acts, strict=True), 1):
        turns, codes = [turn.strip() for turn in text.split("__eou__") if turn.strip()], line.split()
        if len(turns) == len(codes) and set(codes) <= set(INTENTS):
            yield list(zip(turns, map(INTENTS.get, codes), strict=True))
        else:
            print(f"Leaving out line {number} of {paths[1]}: it needs {len(turns)} intents, each from 1 to 4.")


def replies(dialogues):
    """A row for each turn but the first. The model takes the part of whoever speaks it."""
    for turns in dialogues:
        for index, (reply, intent) in enumerate(turns[1:], 1):
            context = [text for text, _ in turns[max(0, index - CONTEXT_TURNS) : index]]
            context = context[1 - len(context) % 2 :]  # so that the user speaks first and last
            prompt = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(context)]
            yield {"prompt": prompt, "reference": reply, "label": intent}


def train_intent_classifier(dialogues, base, folder, steps):
    names = list(INTENTS.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(names)), pad_token_id=tokenizer.pad_token_id
    )
    rows = [
        {**tokenizer(text, truncation=True), "label": names.index(intent)}
        for turns in dialogues
        for text, intent in turns
    ]
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, learning_rate=2e-4, per_device_train_batch_size=16, save_strategy="no"
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=Path(__file__).parent / "data" / "dialogues")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--intent_model", help=f"a classifier with the labels {', '.join(INTENTS.values())}")
    parser.add_argument("--intent_base", default="sentence-transformers/all-MiniLM-L6-v2", help="or else, train this")
    parser.add_argument("--intent_steps", type=int, default=100)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output_dir", default="runs/dialogue")
    options = parser.parse_args()
    if Path(options.output_dir).exists():
        raise SystemExit(f"{options.output_dir} exists. Choose another `--output_dir`.")

    transformers.set_seed(0)
    dialogues = list(read_dialogues(options.data))
    classifier = options.intent_model or train_intent_classifier(
        dialogues, options.intent_base, f"{options.output_dir}/intent", options.intent_steps
    )
    config = PPOConfig(
        f"{options.output_dir}/policy",
        max_steps=options.steps,
        per_device_train_batch_size=16,
        learning_rate=2e-5,
        num_ppo_epochs=2,
        response_length=20,
        reward_weights=[1.0, 0.75],
        kl_coef=0.05,
        kl_target=3.0,
        kl_horizon=160,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = PPOTrainer(
        config,
        model=options.model,
        reward_funcs=[get_meteor_reward(), get_label_match_reward(classifier)],
        train_dataset=Dataset.from_list(list(replies(dialogues))),
    )
    trainer.train()
    trainer.save_model()
    print(f"Talk to it with: burnish chat {config.output_dir}")


if __name__ == "__main__":
    main()

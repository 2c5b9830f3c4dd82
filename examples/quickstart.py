"""Teach a small chat model to turn booking requests into JSON, and show its answer before and after."""

from pathlib import Path

from datasets import Dataset

from burnish import SFTConfig, SFTTrainer

REQUEST = "Hello! Six of us want dinner on Thursday at 8 pm."


def answer(trainer):
    tokenizer = trainer.processing_class
    chat = [{"role": "user", "content": REQUEST}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = trainer.model.generate(**inputs.to(trainer.model.device), max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    trainer = SFTTrainer(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        args=SFTConfig("runs/quickstart", num_train_epochs=1, learning_rate=2e-4, logging_steps=4, save_strategy="no"),
        train_dataset=Dataset.from_json(str(Path(__file__).parent / "data" / "bookings.jsonl")),
    )
    before = answer(trainer)
    trainer.train()
    trainer.save_model()
    print(f"\nRequest: {REQUEST}\nBefore:  {before}\nAfter:   {answer(trainer)}")
    print(f"\nThe model is in {trainer.args.output_dir}.")


if __name__ == "__main__":
    main()

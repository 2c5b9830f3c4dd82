# burnish dpo --config examples/dpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/data/booking_pairs.jsonl
output_dir: runs/dpo

use_peft: true
lora_target_modules: all-linear
loss_type: [sigmoid, sft]
learning_rate: 1e-4
num_train_epochs: 1
logging_steps: 1

test_split_size: 0.25
eval_strategy: epoch

# From the top of the checkout: burnish run examples/agents/async_tiny.yaml --output_dir runs/homeward
model_name_or_path: examples/agents/tiny_model
dataset_name: examples/agents/homeward.jsonl
workflow: homeward.play

num_explorers: 1
sync_interval: 1
max_staleness: 2

num_generations: 8
per_device_train_batch_size: 64
max_completion_length: 1
learning_rate: 3e-3
max_steps: 120
logging_steps: 5
save_steps: 40

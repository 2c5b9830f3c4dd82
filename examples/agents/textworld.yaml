# From the repository's root, with `pip install "burnish[cluster,textworld]"`:
#   burnish run examples/agents/textworld.yaml --output_dir runs/textworld
# The model is small enough for a CPU, and seldom scores. Choose a larger one to see it learn.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/agents/textworld.jsonl
workflow: textworld
workflow_options:
  max_turns: 6
max_concurrent_episodes: 4  # each has a process of its own
max_steps: 20
num_generations: 4
per_device_train_batch_size: 4
max_completion_length: 32
learning_rate: 1.0e-5

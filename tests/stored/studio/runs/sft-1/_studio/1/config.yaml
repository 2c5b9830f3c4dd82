# Left out, in case they are secret: hub_token
model_name_or_path: model
dataset_name: rows.jsonl
output_dir: runs/sft-1
learning_rate: 1.0e-05

"""Trainers that learn from the model's own completions."""

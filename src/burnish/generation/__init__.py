"""Sampling tokens from the model in training."""

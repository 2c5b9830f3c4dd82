"""Run directories: file ownership, locks, metrics and recorded settings. This package does not import torch."""

"""Callbacks under TRL's names, for any of the trainers."""

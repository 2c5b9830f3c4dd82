"""Making environments, and stepping many as one. Nothing here imports torch."""

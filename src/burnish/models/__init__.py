"""Loading models, and the one forward pass."""

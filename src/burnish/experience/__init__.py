"""Where episodes wait between exploring and training."""

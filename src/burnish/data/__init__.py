"""From rows of text to samples, and from samples to prefix trees."""

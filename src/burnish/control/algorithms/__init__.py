"""How each algorithm turns rollouts into a better policy."""

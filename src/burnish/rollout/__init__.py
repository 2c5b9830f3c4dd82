"""Episodes: a prompt, and the turns that follow it."""

"""What a `GameProcess` runs. Nothing here imports Burnish, so that a process starts quickly and stays small."""

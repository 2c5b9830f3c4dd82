"""Start, pool, check and replace simulators, wherever they run."""

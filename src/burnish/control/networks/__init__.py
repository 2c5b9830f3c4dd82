"""The layers that policies are built from. Tensors are `[time, envs, members, ...]`."""

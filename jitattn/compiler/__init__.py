"""Compiling, in worker processes that see no GPU. `pool` is the caller's side and `worker` the other."""

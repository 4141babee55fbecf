"""Reads logs back, for `read_scalars` and the commands. Nothing here imports torch."""

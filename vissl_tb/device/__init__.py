"""Reads the values that a program logs, and brings tensors from a GPU to the host without waiting."""

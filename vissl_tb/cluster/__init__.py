"""Finds out where this process runs: its job id and its rank. It also handles a scheduler's signals."""

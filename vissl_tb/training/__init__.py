"""Helpers for a training loop that resumes exactly: checkpoints, a sampler and per-sample outputs."""

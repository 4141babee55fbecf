"""The sampler and the sample table."""

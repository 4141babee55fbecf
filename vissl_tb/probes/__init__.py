"""The probes, which measure the built-in tags. Each has a file, and `runner.py` lists them."""

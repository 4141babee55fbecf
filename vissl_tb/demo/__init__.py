"""A small job that is preempted and resumed: `train.py` is the loop to copy."""

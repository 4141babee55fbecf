"""A log is a folder of TensorBoard event files that only grow. This package reads and writes one.

`format/` is the bytes, `layout.py` finds the files, `read/` says what they mean, and `write/` adds to them.
"""

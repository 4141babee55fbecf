"""The checks that run on rank 0 and raise alerts, one in each file. `monitor.py` lists them."""

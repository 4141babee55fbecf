"""The built-in measurements, one in each file. `panel.py` lists them."""

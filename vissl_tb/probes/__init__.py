"""The built-in measurements, one in each file."""

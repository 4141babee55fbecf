"""Observers of the event log. They run on its writer thread, and add warnings and `Job/` tags."""

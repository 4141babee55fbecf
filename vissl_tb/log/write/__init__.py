"""Writes a log on a background thread. Start with `event_log.py`, which uses all the other modules."""

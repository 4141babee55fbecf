"""Watches a job while it runs, and writes warnings, alerts and the `Job/` and `System/` tags."""

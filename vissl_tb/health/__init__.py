"""What rank 0 makes of a job while it runs: warnings, the `Job/` tags and alerts."""

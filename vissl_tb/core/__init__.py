"""What every layer shares: records, sinks, reading users' values, the worker and warnings."""

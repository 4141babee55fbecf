"""Reads a log: its records, what they mean after rewinds, its index, and whether its writer is alive."""

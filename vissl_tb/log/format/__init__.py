"""Bytes: records, events and summaries. Nothing here touches a file."""

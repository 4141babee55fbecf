"""Encodes and decodes the records of an event file. Nothing here touches a file."""

"""The only code that touches a log's files."""

"""Bytes on disk: records, the log, the `SummaryWriter`, reading and CSV. Private."""

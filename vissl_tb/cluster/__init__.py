"""Who and where am I: job ids, ranks, launching and signals."""

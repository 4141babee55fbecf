"""From every rank's share to the whole job's number."""

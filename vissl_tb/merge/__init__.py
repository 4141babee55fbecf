"""Merges every rank's values into the whole job's, on background threads and with no collective.

`docs/architecture.md` goes through the protocol in time order.
"""

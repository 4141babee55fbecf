"""Makes the store that a framework starts listen on loopback, and not on every interface."""

import importlib

from vissl_tb.cluster.task import meet_at

rendezvous = importlib.import_module("torch.distributed.rendezvous")
rendezvous._create_c10d_store = lambda host, port, rank, size, timeout, *_: meet_at(
    "127.0.0.1", port, rank, size, timeout
)

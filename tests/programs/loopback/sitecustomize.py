"""Makes the store that a framework starts listen on loopback, and not on every interface."""

import importlib
import socket

rendezvous = importlib.import_module("torch.distributed.rendezvous")


def create_store(hostname, port, rank, world_size, timeout, *_):
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    return rendezvous.TCPStore("127.0.0.1", port, world_size, rank == 0, timeout, master_listen_fd=listener)


rendezvous._create_c10d_store = create_store

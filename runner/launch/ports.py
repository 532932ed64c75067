"""A rendezvous port that no other job on the machine can get."""

from __future__ import annotations

import socket


def reserve(address: str) -> socket.socket:
    """Bound and not listening: while it is open the system gives its port to nobody, and node 0 can still bind it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((address, 0))
    return held

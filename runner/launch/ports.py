"""A rendezvous port that no other job on the machine can get."""

from __future__ import annotations

import socket


def reserve(address: str) -> socket.socket:
    """Reserve a free port for as long as the returned socket is open.

    The socket is bound but not listening, so the system gives the port to nobody else, yet node 0 can still bind it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((address, 0))
    return reservation

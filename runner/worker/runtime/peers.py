"""The connections between a job step's parent processes. Node 0 leads, and every other node connects to it."""

from __future__ import annotations

import json
import socket
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

JOIN_LIMIT_S = 600.0


@dataclass(frozen=True)
class Rendezvous:
    """Which node this is, and where the nodes meet."""

    node: int
    host: str  # at which node 0 is reached
    port: int
    listen: str  # the address that node 0 binds; empty for all of its own
    limit_s: float = JOIN_LIMIT_S  # to wait for the other nodes


def connect(rendezvous: Rendezvous, nodes: int) -> list[Connection]:
    """The leader's connections to every other node, or a follower's one connection to the leader.

    Raises OSError if a node does not come within the limit.
    """
    if rendezvous.node != 0:
        return [_connect_to_leader(rendezvous)]
    with socket.create_server((rendezvous.listen, rendezvous.port)) as listener:
        listener.settimeout(rendezvous.limit_s)
        return [_as_connection(listener.accept()[0]) for _ in range(nodes - 1)]


def send(connections: list[Connection], **message: Any) -> None:
    """Sends the same message on each, as JSON."""
    for connection in connections:
        connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> dict[str, Any]:
    """Waits for the next message. Raises EOFError if the other node has gone."""
    message: dict[str, Any] = json.loads(connection.recv_bytes())
    return message


def _connect_to_leader(rendezvous: Rendezvous) -> Connection:
    deadline = time.monotonic() + rendezvous.limit_s
    while True:
        try:
            return _as_connection(socket.create_connection((rendezvous.host, rendezvous.port)))
        except OSError:  # the leader may not be up yet, or its name may not resolve yet
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _as_connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())

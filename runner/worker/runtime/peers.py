"""The link between a turn's parents, one on each node. Node 0 leads; the others each hold one line to it."""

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
    node: int
    host: str
    port: int
    listen: str
    limit_s: float = JOIN_LIMIT_S  # to wait for the other nodes


def connect(at: Rendezvous, nodes: int) -> list[Connection]:
    """The leader's lines to every other node, or a follower's single line to the leader."""
    if at.node != 0:
        return [_join(at)]
    with socket.create_server((at.listen, at.port)) as listener:
        listener.settimeout(at.limit_s)
        return [_line(listener.accept()[0]) for _ in range(nodes - 1)]


def send(lines: list[Connection], **message: Any) -> None:
    for line in lines:
        line.send_bytes(json.dumps(message).encode())


def receive(line: Connection) -> dict[str, Any]:
    message: dict[str, Any] = json.loads(line.recv_bytes())
    return message


def _join(at: Rendezvous) -> Connection:
    deadline = time.monotonic() + at.limit_s
    while True:
        try:
            return _line(socket.create_connection((at.host, at.port)))
        except OSError:  # the leader may not be up yet, or its name may not resolve yet
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _line(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())

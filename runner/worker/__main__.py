"""`turn` is what a launcher starts on each node; `rank` is what a turn starts when it does not fork."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from .processes import rank, turn
from .processes.peers import Rendezvous
from .protocol import Turn


def main() -> None:
    parser = argparse.ArgumentParser(prog="runner_worker")
    roles = parser.add_subparsers(dest="role", required=True)
    node = roles.add_parser("turn")
    node.add_argument("file", type=Path)
    node.add_argument("--node", type=int, required=True)
    node.add_argument("--host", required=True, help="the address at which node 0 listens")
    node.add_argument("--port", type=int, required=True)
    node.add_argument("--listener-fd", type=int, help="for node 0, a socket that already listens there")
    node.add_argument("--parent", type=int, help="the id of the launching process, to end when it does")
    child = roles.add_parser("rank")
    child.add_argument("file", type=Path)
    child.add_argument("seat", type=json.loads)
    arguments = parser.parse_args()

    if arguments.role == "rank":
        rank.run(Turn.read(arguments.file), rank.Seat(**arguments.seat))
    if arguments.parent is not None:
        rank.die_with(arguments.parent)
    turn.run(arguments.file, Rendezvous(arguments.node, arguments.host, arguments.port, arguments.listener_fd))


main()

"""`turn` is what a launcher starts on each node; `rank` is what a turn starts when it does not fork."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from .processes import exits, lifeline, rank, turn
from .processes.peers import JOIN_LIMIT_S, Rendezvous
from .protocol import Turn


def main() -> None:
    parser = argparse.ArgumentParser(prog="runner_worker")
    roles = parser.add_subparsers(dest="role", required=True)
    node = roles.add_parser("turn")
    node.add_argument("file", type=Path)
    number = node.add_mutually_exclusive_group(required=True)
    number.add_argument("--node", type=int)
    number.add_argument("--node-from", dest="node", type=lambda name: int(os.environ[name]), metavar="VARIABLE")
    node.add_argument("--host", required=True, help="the address at which node 0 is reached")
    node.add_argument("--port", type=int, required=True)
    node.add_argument("--listen", required=True, help="the address that node 0 binds; empty for all of its own")
    node.add_argument("--wait", type=float, default=JOIN_LIMIT_S, help="seconds to wait for the other nodes")
    node.add_argument("--lifeline", action="store_true", help="end when standard input is closed")
    child = roles.add_parser("rank")
    child.add_argument("file", type=Path)
    child.add_argument("seat", type=json.loads)
    arguments = parser.parse_args()

    if arguments.role == "rank":
        try:
            own = Turn.read(arguments.file)
        except (OSError, ValueError):
            raise SystemExit(exits.NO_FOLDER) from None
        rank.run(own, rank.Seat(**arguments.seat))
    if arguments.lifeline:
        lifeline.hold()
    turn.run(
        arguments.file, Rendezvous(arguments.node, arguments.host, arguments.port, arguments.listen, arguments.wait)
    )


main()

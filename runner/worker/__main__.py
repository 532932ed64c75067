"""The worker's command line.

A launcher starts `turn`, which runs one job step, on each node. That process starts `rank` where it does not fork.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from ..protocol import exit_codes, parent_death
from ..protocol.messages import JobStep
from .runtime import node, rank
from .runtime.peers import JOIN_LIMIT_S, Rendezvous


def main() -> None:
    """Runs this process as a node's parent, or as one rank."""
    arguments = _parser().parse_args()
    if arguments.role == "rank":
        try:
            job_step = JobStep.read(arguments.file)
        except (OSError, ValueError):
            raise SystemExit(exit_codes.NO_FOLDER) from None
        rank.run(job_step, rank.RankInfo(**arguments.rank_info))
    if arguments.lifeline:
        parent_death.die_when_stdin_closes()
    rendezvous = Rendezvous(arguments.node, arguments.host, arguments.port, arguments.listen, arguments.wait)
    node.run(arguments.file, rendezvous)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="runner_worker")
    roles = parser.add_subparsers(dest="role", required=True)

    parent = roles.add_parser("turn", help="run a job step on this node")
    parent.add_argument("file", type=Path)
    number = parent.add_mutually_exclusive_group(required=True)
    number.add_argument("--node", type=int)
    number.add_argument("--node-from", dest="node", type=lambda name: int(os.environ[name]), metavar="VARIABLE")
    parent.add_argument("--host", required=True, help="the address at which node 0 is reached")
    parent.add_argument("--port", type=int, required=True)
    parent.add_argument("--listen", required=True, help="the address that node 0 binds; empty for all of its own")
    parent.add_argument("--wait", type=float, default=JOIN_LIMIT_S, help="seconds to wait for the other nodes")
    parent.add_argument("--lifeline", action="store_true", help="end when standard input is closed")

    child = roles.add_parser("rank", help="run one rank of one task")
    child.add_argument("file", type=Path)
    child.add_argument("rank_info", type=json.loads)
    return parser


main()

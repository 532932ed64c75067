"""One node's parent: warm up once, then take the turn's tasks in order, in step with the other nodes."""

from __future__ import annotations

import gc
import socket
import time
import traceback
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .. import devices
from ..protocol import Turn
from . import peers
from .blame import RankEnd, blame
from .gang import Gang

_POLL_S = 0.05


def run(turn_file: Path, at: peers.Rendezvous) -> None:
    turn = Turn.read(turn_file)
    devices.set_environment(turn.device)
    lines = peers.connect(at, turn.nodes)
    if turn.isolation == "fork" and not _warm_up(turn):
        turn = replace(turn, isolation="spawn")
    for index in range(len(turn.tasks)):
        (_lead if at.node == 0 else _follow)(turn_file, turn, index, at, lines)


def _warm_up(turn: Turn) -> bool:
    try:
        from .. import versions

        versions.warm_up(turn)
    except Exception:
        # Each spawned rank will meet the same error, where it is recorded as that task's crash.
        traceback.print_exc()
        return False
    gc.collect()
    gc.freeze()  # DeepSpeed collects garbage often, and would walk all that was imported each time
    return True


def _lead(turn_file: Path, turn: Turn, index: int, at: peers.Rendezvous, followers: list[Connection]) -> None:
    began = time.monotonic()
    # The system picks the port, and rank 0 inherits the bound socket, so no other job can take it in between.
    with socket.create_server((at.host, 0)) as store:
        port = store.getsockname()[1]
        peers.send(followers, port=port)
        gang = Gang(turn_file, turn, index, node=0, host=at.host, port=port, store_fd=store.fileno())

    ends: list[RankEnd] = []
    awaited, running, stop = list(followers), True, None
    while awaited or running:
        reported: list[RankEnd] = []
        ready = wait([*awaited, *gang.pulses()], _POLL_S)
        if running and (own := gang.advance(stop)) is not None:
            running, reported = False, own
        for line in [line for line in awaited if line in ready]:
            awaited.remove(line)
            reported += [RankEnd(**end) for end in peers.receive(line)["ends"]]
        ends += reported
        if stop is None and not all(end.succeeded for end in reported):
            stop = "hang" if any(end.stopped_for == "hang" for end in reported) else "peer"
            peers.send(awaited, stop=stop)

    task = turn.tasks[index]
    replace(blame(task.token, ends), seconds=round(time.monotonic() - began, 3)).write(Path(task.folder))


def _follow(turn_file: Path, turn: Turn, index: int, at: peers.Rendezvous, leader: list[Connection]) -> None:
    while "port" not in (message := peers.receive(leader[0])):
        pass  # an order to stop that crossed with our report on the previous task
    gang = Gang(turn_file, turn, index, node=at.node, host=at.host, port=message["port"], store_fd=None)
    stop = None
    while (ends := gang.advance(stop)) is None:
        if leader[0] in wait([*leader, *gang.pulses()], _POLL_S):
            stop = peers.receive(leader[0])["stop"]
    peers.send(leader, ends=[asdict(end) for end in ends])

"""Has the timed runs of several stacks take their steps in turn, so that each meets the same load on the machine.

Each rank talks to the same rank of the other runs, which is on the same node. It uses an abstract Unix socket, which
needs no file, works between containers that share a network, and closes when a process dies.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
from pathlib import Path

import torch

from ...protocol import process_table
from ...protocol.files import has_entry
from ...protocol.interleaving import LOADED_FILE, Interleaving
from ...protocol.layout import RESULT_FILE
from .. import devices
from ..context import Context
from .background_work import BackgroundWork

_HEARTBEAT_S = 0.5
_MESSAGE_BYTES = 16


class Interleaver:
    """Every rank makes the same calls. With no `Interleaving` in the context, none of them does anything."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._plan = context.interleaving
        self._partners: list[socket.socket] = []  # the first run has all the others, and each of those has the first
        self._missed_a_turn = False
        self._background = BackgroundWork()

    def join(self) -> None:
        """Call it once the model is loaded. It returns when all the runs have loaded, and it is this one's turn."""
        if self._plan is None:
            return
        if self._plan.place == 0:
            self._accept_the_others(self._plan)
        else:
            self._connect_to_the_first(self._plan)
            self._wait_for_the_first()
        self._barrier()

    def step_ends(self, step: int, ends_the_turn: bool = False) -> None:
        """Passes the turn on, if that step is the last of one."""
        if self._plan is not None and (ends_the_turn or step % self._plan.steps_a_turn == 0):
            self.pass_turn()

    def pass_turn(self) -> None:
        """It returns when each of the other runs has had its turn."""
        if self._plan is None:
            return
        self._barrier()
        with self._background.watched():
            if self._plan.place == 0:
                self._partners = [partner for partner in self._partners if self._give(partner) and self._take(partner)]
            else:
                self._partners = [partner for partner in self._partners if self._give(partner)]
                self._wait_for_the_first()
        self._barrier()

    def facts(self) -> dict[str, float]:
        """What the judge needs to know of the turns so far, to tell whether they were fair."""
        return {"missed_a_turn": self._missed_a_turn, **self._background.facts()} if self._plan else {}

    def leave(self) -> None:
        """The other runs go on without this one."""
        while self._partners:
            with self._partners.pop() as partner, contextlib.suppress(OSError):
                partner.shutdown(socket.SHUT_RDWR)  # a process that this one has forked may hold it open

    def _address(self, plan: Interleaving, place: int) -> str:
        return f"\0qualify.{plan.token}.{place}.{self._context.rank}.{self._context.world_size}"

    def _accept_the_others(self, plan: Interleaving) -> None:
        with contextlib.ExitStack() as open_sockets:
            listeners = {}
            for place in range(1, len(plan.folders)):
                listeners[place] = open_sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                listeners[place].bind(self._address(plan, place))
                listeners[place].listen()
            self._barrier()
            self._let_the_next_start(plan)
            for place, listener in listeners.items():
                if self._becomes_readable(listener, unless_ended=Path(plan.folders[place])):
                    self._partners.append(listener.accept()[0])

    def _connect_to_the_first(self, plan: Interleaving) -> None:
        """Unless every rank can, none does. Some would wait for a turn, and the rest for them."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        failures = torch.tensor([connection.connect_ex(self._address(plan, plan.place))], device=self._context.device)
        if self._context.world_size > 1:
            torch.distributed.all_reduce(failures)
        if failures.item():
            connection.close()
        else:
            self._partners = [connection]
        self._let_the_next_start(plan)

    def _let_the_next_start(self, plan: Interleaving) -> None:
        if self._context.rank == 0:
            Path(plan.folders[plan.place], LOADED_FILE).touch()

    def _wait_for_the_first(self) -> None:
        self._partners = [partner for partner in self._partners if self._take(partner)]
        self._missed_a_turn |= not self._partners

    def _give(self, partner: socket.socket) -> bool:
        """Whether the partner is still there."""
        try:
            partner.send(str(process_table.current_core()).encode(), socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False
        return True

    def _take(self, partner: socket.socket) -> bool:
        """Whether the partner gave the turn. If it hangs, its own parent ends it, and that closes the socket."""
        self._becomes_readable(partner)
        try:
            core = partner.recv(_MESSAGE_BYTES)
        except ConnectionError:
            return False
        if core and not self._context.placement.on_gpus:
            _move_to(int(core))
        return bool(core)

    def _becomes_readable(self, connection: socket.socket, unless_ended: Path | None = None) -> bool:
        poll = select.poll()
        poll.register(connection, select.POLLIN)
        while not poll.poll(1000 * _HEARTBEAT_S):
            self._context.recorder.alive()
            if unless_ended and has_entry(unless_ended, RESULT_FILE):
                return False
        return True

    def _barrier(self) -> None:
        if self._context.world_size > 1:
            torch.distributed.barrier()
        devices.synchronize(self._context.device)


def _move_to(core: int) -> None:
    """Goes on where the partner left off, without being held there. The cores of a shared host differ in speed."""
    allowed = os.sched_getaffinity(0)
    if core in allowed:
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)

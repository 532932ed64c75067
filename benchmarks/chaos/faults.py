"""Each way to disturb a command. One returns False while there is nothing for it to hit."""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from runner.protocol import process_table

MARK = "CHAOS_TRIAL"  # a variable that every process of a trial inherits, and no other
_RECORDS = ("attempts/**/*.json*", "attempts/**/rank-*.jsonl", "inputs/*/*", "jobs/*/*.json", "verdict.json")


@dataclass
class Scene:
    draw: random.Random
    mark: str
    out: Path
    controller: subprocess.Popen[bytes]
    cut: Path | None = None
    full_for_s: float | None = None

    @property
    def filler(self) -> Path:
        return self.out.with_name("filler")

    def processes(self) -> list[int]:
        return process_table.with_variable(MARK, self.mark)

    def children(self, parents: list[int], words: bytes) -> list[int]:
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
                if parent in parents and words in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
        return found

    def parents(self) -> list[int]:
        return self.children([self.controller.pid], b"runner_worker")

    def ranks(self) -> list[int]:
        return self.children(self.parents(), b"runner_worker")

    def hit(self, pids: list[int], number: signal.Signals) -> bool:
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(self.draw.choice(pids), number)
            return True
        return False


def kill_the_controller(scene: Scene) -> bool:
    return scene.hit([scene.controller.pid], signal.SIGKILL)


def press_ctrl_c(scene: Scene) -> bool:
    os.killpg(scene.controller.pid, signal.SIGINT)
    return True


def fill_the_disk(scene: Scene) -> bool:
    """For a moment, or until the command has given up."""
    with contextlib.suppress(OSError), scene.filler.open("wb", buffering=0) as filler:
        os.posix_fallocate(filler.fileno(), 0, max(1, shutil.disk_usage(scene.out.parent).free - 2**20))
        filler.seek(0, os.SEEK_END)
        while True:
            filler.write(bytes(4096))
    scene.full_for_s = scene.draw.choice([scene.draw.uniform(0.1, 3), 3600])
    return True


def cut_a_record(scene: Scene) -> bool:
    with contextlib.suppress(OSError, IndexError, ValueError):
        found = sorted(scene.out.glob(scene.draw.choices(_RECORDS, (4, 4, 2, 1, 0.3))[0]))
        path = scene.draw.choice([one for one in found if "scratch" not in one.parts and one.name[0] != "."])
        os.truncate(path, scene.draw.randrange(path.stat().st_size))
        scene.cut = path
    return scene.cut is not None


def break_off_a_build(scene: Scene) -> bool:
    installers = scene.children([scene.controller.pid], b"bin/uv")
    if installers and scene.draw.random() < 0.4:
        return scene.hit(installers, signal.SIGKILL)
    return scene.draw.choice([kill_the_controller, press_ctrl_c])(scene)


FAULTS: dict[str, Callable[[Scene], bool]] = {
    "SIGKILL to the controller": kill_the_controller,
    "SIGKILL to a node's parent process": lambda scene: scene.hit(scene.parents(), signal.SIGKILL),
    "SIGKILL to a rank": lambda scene: scene.hit(scene.ranks(), signal.SIGKILL),
    "SIGSTOP to a rank": lambda scene: scene.hit(scene.ranks(), signal.SIGSTOP),
    "Ctrl-C": press_ctrl_c,
    "A full disk": fill_the_disk,
    "A record cut short": cut_a_record,
    "An interrupted build": break_off_a_build,
}

"""One trial. It needs a mount namespace of its own, where it makes a small disk and a /dev/shm."""

from __future__ import annotations

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from benchmarks.chaos import sweeps
from benchmarks.chaos.faults import FAULTS, MARK, Scene, break_off_a_build
from benchmarks.chaos.sweeps import Undisturbed
from runner.stacks import cache

_LIMIT_S = 900
_DYING_S = 10
_BUILD_S = 3.0
_STARTING_S = 1.0  # before this, a Ctrl-C meets Python's own start-up


class Trial:
    def __init__(self, home: Path, sweep: str) -> None:
        self._home, self._arguments, self._mark = home, list(sweeps.SWEEPS[sweep]), uuid.uuid4().hex
        self._out = home / "disk" / "run"
        self._out.parent.mkdir(parents=True)
        for place in (self._out.parent, "/dev/shm"):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", place], check=True)

    def undisturbed(self) -> Undisturbed:
        began = time.monotonic()
        status = self._start("undisturbed").wait()
        finished, begun = sweeps.by_task(sweeps.finished_attempts(self._out)), self._begun()
        return Undisturbed(status, sweeps.verdict_of(self._out), finished, begun, time.monotonic() - began)

    def disturbed(self, fault: str, draw: random.Random, usual: Undisturbed) -> dict[str, object] | None:
        """None where the command, or its build, ended before the fault could hit."""
        builds = FAULTS[fault] is break_off_a_build
        if builds:
            self._arguments.append(f"baseline.chaos={self._new_wheel()}")
        scene = Scene(draw, self._mark, self._out, self._start("first"))
        try:
            self._await_a_moment(scene, usual, builds)
            if builds and self._is_built():
                return None
            while not (scene.controller.poll() is None and FAULTS[fault](scene)):
                if scene.controller.poll() is not None:
                    return None
                time.sleep(0.01)
            _until(lambda: scene.controller.poll() is not None, scene.full_for_s or 0)
            scene.filler.unlink(missing_ok=True)
            first = scene.controller.wait(_LIMIT_S)
            problems = list(self._problems(scene, first, usual))
            if problems:
                shutil.copytree(self._out, self._home / "run", symlinks=True)
            return {"first": first, "problems": problems, "cut": str(scene.cut or "")}
        finally:
            scene.controller.kill()
            for pid in scene.processes():
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            for environment in self._own_environments():
                shutil.rmtree(environment, ignore_errors=True)

    def _problems(self, scene: Scene, first: int, usual: Undisturbed) -> Iterator[str]:
        if first in (0, 1) and (first, self._verdict(scene)) not in (
            (usual.status, usual.verdict),
            (usual.status, None),
        ):
            yield f"the disturbed command gave another verdict, with status {first}"
        if "The runner itself failed" in (self._home / "first.log").read_text(errors="replace"):
            yield "the disturbed command ended with a traceback"
        if not _until(lambda: not scene.processes(), _DYING_S):
            yield "a process outlived the disturbed command"

        def intact() -> list[Path]:
            return [one for one in sweeps.finished_attempts(self._out) if not scene.cut or one not in scene.cut.parents]

        kept = {path: path.read_bytes() for folder in intact() for path in folder.rglob("*.json*")}
        whole = sweeps.by_task(intact()).keys() >= usual.finished.keys()
        if (self._out / "run.json").exists() and not (whole and usual.status == 0) and self._is_qualified():
            yield "it was qualified without its evidence"

        second = self._start("second").wait(_LIMIT_S)
        if second != usual.status or sweeps.verdict_of(self._out) != usual.verdict:
            yield f"the repeated command gave another verdict, with status {second}"
        if any(not path.exists() or path.read_bytes() != content for path, content in kept.items()):
            yield "a finished attempt was lost"
        if sweeps.by_task(intact()) != usual.finished:
            yield "a finished task was repeated, or one is missing"
        if not _until(lambda: not scene.processes(), _DYING_S):
            yield "a process outlived the repeated command"
        left = [path for form in (".*", "scratch") for path in self._out.rglob(form)]
        left += [lock for lock in cache.root().glob("*/*.lock") if _holder(lock) == str(scene.controller.pid)]
        if left := [*left, *Path("/dev/shm").iterdir()]:
            yield f"{left[0]} was left behind"

    def _verdict(self, scene: Scene) -> object:
        return None if scene.cut == self._out / "verdict.json" else sweeps.verdict_of(self._out)

    def _is_qualified(self) -> bool:
        import runner

        return bool(runner.load(self._out).qualified)

    def _await_a_moment(self, scene: Scene, usual: Undisturbed, builds: bool) -> None:
        """By the clock alone, most moments would fall into imports. So two in three follow the start of a task."""

        def or_over(condition: Callable[[], object]) -> Callable[[], object]:
            return lambda: condition() or scene.controller.poll() is not None

        if builds:
            _until(or_over(lambda: b"Building" in (self._home / "first.log").read_bytes()), _LIMIT_S)
            delay = scene.draw.uniform(0, _BUILD_S)
            _until(or_over(self._is_built), delay)
        elif scene.draw.random() < 1 / 3:
            _until(or_over(bool), scene.draw.uniform(_STARTING_S, usual.seconds))
        else:
            tasks = scene.draw.randint(1, usual.begun)
            _until(or_over(lambda: self._begun() >= tasks), _LIMIT_S)
            _until(or_over(bool), scene.draw.uniform(0, 1.5))

    def _begun(self) -> int:
        return len(list(self._out.glob("attempts/*/*/*/started")))

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "runner", *self._arguments, f"out={self._out}"]
        variables = os.environ | {MARK: self._mark, "TMPDIR": str(self._home)}
        with (self._home / f"{name}.log").open("wb") as log:
            return subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)

    def _new_wheel(self) -> Path:
        """A package that no environment has yet, so that one must be built. A pin must be used, hence the .pth."""
        path, about = self._home / "chaos-1-py3-none-any.whl", "chaos-1.dist-info"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"chaos_{self._mark}.py", "")
            wheel.writestr("chaos.pth", f"import chaos_{self._mark}\n")
            wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: chaos\nVersion: 1\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
        return path

    def _is_built(self) -> bool:
        return any((one / cache.READY).exists() for one in self._own_environments())

    def _own_environments(self) -> list[Path]:
        return [path.parents[4] for path in cache.root().glob(f"environments/*/venv/lib/*/*/chaos_{self._mark}.py")]


def _holder(lock: Path) -> str:
    with contextlib.suppress(OSError):
        return lock.read_text().rpartition(" ")[2]
    return ""


def _until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


if __name__ == "__main__":
    asked = json.loads(sys.argv[1])
    trial = Trial(Path(asked["home"]), asked["sweep"])
    if "fault" in asked:
        print(json.dumps(trial.disturbed(asked["fault"], random.Random(asked["seed"]), Undisturbed(**asked["usual"]))))
    else:
        print(json.dumps(asdict(trial.undisturbed())))

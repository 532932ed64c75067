"""bisect, minimize and upgrade on real releases and on a planted commit, with what each costs."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.harness import INJECTOR, OFF_THE_NETWORK, print_table

_CLUTTERED = Path(__file__).parents[1] / "tests/own_job/cluttered.json"
_F = ("bisect", "matrix.zero_stage=2", "matrix.grad_accum=4")
_UPGRADE = (
    *("upgrade", "matrix.zero_stage=2", "matrix.grad_accum=4", "baseline.deepspeed=0.17.5"),
    *("candidate.transformers=<=5.27.1", "candidate.accelerate=<=1.16.0"),
)
_HUNTS: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "F": (
        "Lost gradients, from deepspeed 0.17.2 to 0.18.2",
        (*_F, "baseline.deepspeed=0.17.2", "candidate.deepspeed=0.18.2"),
        {"package": "deepspeed", "last_good": "0.17.5", "first_bad": "0.17.6"},
    ),
    "A": (
        "The fix of hpZ, from 0.17.5 to 0.20.3",
        ("bisect", "matrix.hpz=2", "baseline.deepspeed=0.17.5", "candidate.deepspeed=0.20.3"),
        {"package": "deepspeed", "last_bad": "0.18.2", "first_good": "0.18.3"},
    ),
    "both": (
        "Lost gradients, with transformers changed too",
        (
            *_F,
            "baseline.deepspeed=0.17.5",
            "baseline.transformers=5.10.1",
            "candidate.transformers=5.27.1",
            "candidate.deepspeed=0.18.0",
        ),
        {"package": "deepspeed", "first_bad": "0.17.6", "together_with": []},
    ),
    "stay": (
        "An upgrade from deepspeed 0.17.5, up to 0.18.4",
        (*_UPGRADE, "candidate.deepspeed=<=0.18.4"),
        {"pins": {"deepspeed": "0.17.5", "transformers": "5.27.1", "accelerate": "1.16.0"}},
    ),
    "newest": (
        "An upgrade from deepspeed 0.17.5, up to 0.20.3",
        (*_UPGRADE, "candidate.deepspeed=<=0.20.3"),
        {"pins": {"deepspeed": "0.20.3", "transformers": "5.27.1", "accelerate": "1.16.0"}},
    ),
    "minimize": (
        "hpZ, from 4 ranks with offload, accumulation and 15 needless keys",
        (
            "minimize",
            f"ds_config={_CLUTTERED}",
            "matrix.nodes=2",
            "baseline.deepspeed=0.18.3",
            "candidate.deepspeed=0.18.2",
        ),
        {"needed": {"zero_stage": 3, "hpz": 2, "procs_per_node": 2}, "ranks": 2, "reproduces": True},
    ),
}


def main() -> int:
    names = [*_HUNTS, "commits"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hunts", nargs="*", default=names, help=f"some of {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("results/benchmark-hunts"))
    options = parser.parse_args()
    rows = []
    for name in options.hunts:
        shutil.rmtree(out := (options.out / name).absolute(), ignore_errors=True)
        title, arguments, expected = _HUNTS.get(name) or _planted(out / "repository")
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "runner", *arguments, "device=cpu", f"out={out / 'run'}"], check=True)
        seconds, found = time.monotonic() - began, json.loads((out / f"run/{arguments[0]}.json").read_text())
        right = all(found.get(key) == value for key, value in expected.items())
        if name == "minimize":
            right &= [_alone(out / "run/reproducer", role) for role in ("bad", "good")] == [1, 0]
        rows.append(
            [title, len(list(out.glob("run/trials/*/run.json"))), f"{seconds:.0f} s", "yes" if right else "**no**"]
        )
    print_table(["Hunt", "Trials", "Time", "Right"], rows)
    return int(any(row[-1] != "yes" for row in rows))


def history(folder: Path, length: int, faults: Mapping[int, str]) -> list[str]:
    """A repository of the injector, each commit of which has the fault given for it, or is `unbuildable`."""

    def git(*arguments: str) -> str:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        return subprocess.run(
            ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
        ).stdout

    shutil.copytree(INJECTOR, folder, ignore=shutil.ignore_patterns("__pycache__"))
    git("init", "--initial-branch=main")
    for number in range(length):
        fault = faults.get(number, "")
        setting = f"import os; os.environ['INJECTED_FAULT'] = {fault!r}; "
        (folder / "injected_faults.pth").write_text(setting + (INJECTOR / "injected_faults.pth").read_text())
        (folder / "pyproject.toml").write_text(
            (INJECTOR / "pyproject.toml").read_text() + "[" * (fault == "unbuildable")
        )
        git("add", ".")
        git("commit", "--allow-empty", "--message", f"Change {number}")
    return git("rev-list", "--reverse", "HEAD").split()


def _planted(folder: Path) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    faults = dict.fromkeys(range(19, 30), "gradients_doubled") | dict.fromkeys((13, 14, 15), "unbuildable")
    commits = history(folder, 30, faults | {22: "checkpoint_loaded_onto_the_meta_device"})
    pins = (f"baseline.injected-faults={folder}@{commits[0]}", f"candidate.injected-faults={folder}@main")
    return (
        "One of 30 commits, 4 of them broken",
        ("bisect", "matrix.zero_stage=3", "steps=4", *pins),
        {"first_bad": commits[19], "untested": []},
    )


def _alone(folder: Path, role: str) -> int:
    """As a maintainer would run it: in a new environment that holds its requirements and nothing else."""
    venv = folder.parent / f"venv-{role}"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install = [venv / "bin/pip", "install", "--quiet", "--no-compile", "-r", folder / f"requirements-{role}.txt"]
    subprocess.run(install, check=True)
    launch = [venv / "bin/torchrun", "--master-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    status = subprocess.run([*OFF_THE_NETWORK, "env", "GLOO_SOCKET_IFNAME=lo", *launch], cwd=folder).returncode
    shutil.rmtree(venv)
    return status


if __name__ == "__main__":
    sys.exit(main())

"""Fixtures for the real Slurm of slurm/lab.sh and the real containers of docker/lab.sh. Without them, tests fail."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.real_runs import ROOT, eventually, qualify, verb

BUG_A = ("baseline.deepspeed=0.18.3", "candidate.deepspeed=0.18.2")
ONE_HPZ_CELL = ("matrix.hpz=2", "matrix.nodes=2", "procs_per_node=2", "steps=4", "confirm=false", "diagnose=false")
ACROSS_NODES = ("+sweep=hpz", "procs_per_node=2", "steps=4", *BUG_A)


class Lab:
    def __init__(self, kind, *options):
        self._script = ROOT / kind / "lab.sh"
        self.folder = Path(tempfile.mkdtemp(prefix="lab-"))  # a short path, since it holds sockets
        try:
            self.do("up", *options)
        except subprocess.CalledProcessError:
            self.do("down")
            raise
        self.env = dict(line.split("=", 1) for line in (self.folder / "env").read_text().splitlines())

    def do(self, action, *options):
        subprocess.run([self._script, action, self.folder, *options], check=True)

    def enter(self, monkeypatch):
        for name, value in (self.env | {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}).items():
            monkeypatch.setenv(name, value)
        return self

    def remove(self):
        self.do("down")
        shutil.rmtree(self.folder, ignore_errors=True)


def sh(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


def queue(*options):
    return sh("squeue", "--noheader", "--format=%i", *options).split()


def results(out):
    return {path.parent: json.loads(path.read_text()) for path in out.glob("attempts/*/*/*/result.json")}


def finished_cells(out):
    return [
        folder
        for folder, result in results(out).items()
        if result["status"] == "ok" and folder.parent.name.startswith("tiny")
    ]


def causes(out):
    return [json.loads(path.read_text())["cause"] for path in sorted(out.glob("jobs/*/ending.json"))]


@pytest.fixture(scope="session")
def bug_a_locally(tmp_path_factory):
    return qualify(tmp_path_factory.mktemp("local") / "run", *ACROSS_NODES, "confirm=false")


@pytest.fixture(scope="session")
def slurm_labs():
    labs = {}
    yield labs
    for lab in labs.values():
        lab.remove()


@pytest.fixture
def slurm(request, slurm_labs, monkeypatch):
    """With accounting, unless a test is parametrised otherwise."""
    mode = getattr(request, "param", "accounting")
    if mode not in slurm_labs:
        slurm_labs[mode] = Lab("slurm", mode)
    yield slurm_labs[mode].enter(monkeypatch)
    sh("scancel", "--me")
    eventually(lambda: not queue())


@pytest.fixture(scope="session")
def container_lab():
    lab = Lab("docker")
    lab.env["QUALIFY_CACHE"] = str(lab.folder / "cache")
    lab.base = f"{lab.env['LAB_REGISTRY']}/base:bookworm"
    containers = {"runtime": "apptainer", "convert_options": ["--mksquashfs-args=-comp lz4"]}
    building = {"builder": "podman", "base": lab.base, "repository": f"{lab.env['LAB_REGISTRY']}/stacks"}
    (lab.folder / "site").mkdir()
    for name, settings in {"runs": containers, "builds": containers | building}.items():
        (lab.folder / f"site/{name}.yaml").write_text(json.dumps({"device": "cpu", "containers": settings}))
    lab.site = {name: ("--config-dir", lab.folder, f"site={name}") for name in ("runs", "builds")}
    yield lab
    lab.remove()


@pytest.fixture
def containers(container_lab, monkeypatch):
    return container_lab.enter(monkeypatch)


@pytest.fixture(scope="session")
def images(container_lab):
    """Those of DeepSpeed 0.18.3 and 0.18.2, as `build` prints them."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        status, output = verb("build", *container_lab.enter(monkeypatch).site["builds"], *BUG_A)
    assert status == 0, output
    return [line.strip() for line in output.splitlines() if line.startswith("  ") and "@sha256:" in line]


@pytest.fixture(scope="session")
def pyxis_folder():
    """The state of the stand-in for pyxis and enroot, which every user and host can reach."""
    folder = Path(tempfile.mkdtemp(prefix="pyxis-"))
    program = shutil.copy(Path(__file__).with_name("enroot_stand_in.py"), folder)
    for name in ("bin", "mount-point"):
        (folder / name).mkdir()
    for name in ("enroot", "srun"):
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec /usr/bin/python3 -I {program} {name} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    folder.chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def pyxis(pyxis_folder, monkeypatch):
    """Puts the stand-in on the PATH. Its folder has each host's containers in data/, and a log of unpackings."""
    shutil.rmtree(pyxis_folder / "data", ignore_errors=True)
    (pyxis_folder / "unpacked").write_text("")
    (pyxis_folder / "unpacked").chmod(0o666)
    monkeypatch.setenv("PATH", str(pyxis_folder / "bin"), prepend=":")
    return pyxis_folder

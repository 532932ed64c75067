"""A real bundle, run in a network namespace that has only loopback, with empty caches."""

import json
import shlex
import subprocess

import pytest

from runner.plan import request
from runner.stacks import interpreter, prepare, specs
from tests.support.real_runs import RUNNER, Finished, on_the_cpu

pytestmark = [pytest.mark.training, pytest.mark.slow]

NO_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def test_a_bundle_finds_the_hpz_fault_between_two_releases_with_the_network_cut_off(tmp_path):
    asked = request.read([], needs_cells=False)
    (default,) = prepare.from_pins(specs.read(asked.sides), asked.default_pins, False, print)
    python = str(default.environment.python)
    installed = interpreter.inspect(python).versions
    (tmp_path / "there.txt").write_text("".join(f"{name}=={version}\n" for name, version in installed.items()))

    pins = ("+sweep=hpz", "matrix.nodes=1", "steps=4", "baseline.deepspeed=0.18.2", "candidate.deepspeed=0.18.3")
    command = [*RUNNER, "bundle", "made here", "--installed", "there.txt", *pins]
    made = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert made.returncode == 0, made.stderr
    assert not list(tmp_path.glob("made here/*/torch-*"))

    there = tmp_path / "another machine"
    there.mkdir()
    (tmp_path / "made here").rename(there / "made here")
    printed = shlex.split(made.stdout.splitlines()[-1])
    variables = on_the_cpu() | {"XDG_CACHE_HOME": str(there / "cache"), "QUALIFY_CACHE": ""}
    command = [*NO_NETWORK, python, *printed[1:], "out=run"]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=there, env=variables)

    done = Finished(ran.returncode, ran.stdout, ran.stderr, there / "run")
    assert done.outcomes == {"tiny-llama-z3-n1-fp32": "pass", "tiny-llama-z3-hpz2-n1-fp32": "fixed"}
    assert done.status == 0
    stacks = json.loads((there / "run/run.json").read_text())["stacks"]
    assert [stack["versions"]["deepspeed"] for stack in stacks] == ["0.18.2", "0.18.3"]

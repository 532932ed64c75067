"""Runs the product on this machine's GPUs, from a checkout or from the bundle of `make gpu-bundle`."""

import os
import shlex
import subprocess
from pathlib import Path

from runner.launch.local import gpus
from tests.support.real_runs import INJECTOR, RUNNER, Finished


def on_gpus(out, *arguments, verb="run", cwd=None):
    assert gpus.visible(), "This machine shows no GPU."
    further = shlex.split(os.environ.get("GPU_TEST_ARGS", ""))
    command = [*RUNNER, verb, "device=cuda", *further, *arguments, f"out={out}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    return Finished(done.returncode, done.stdout, done.stderr, out)


def with_fault(name):
    """A bundle has the injector as a wheel, since building it needs a network."""
    bundle = os.environ.get("GPU_TEST_BUNDLE")
    injector = next(Path(bundle).glob("stack-wheels/*/injected_faults-*.whl")) if bundle else INJECTOR
    return f"candidate.injected-faults={injector}", f"candidate.env.INJECTED_FAULT={name}"

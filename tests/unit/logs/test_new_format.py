"""A log format is one file, in a copy of the source as a run folder holds it."""

import subprocess
import sys

from runner.scheduler import worker_source
from runner.store.folder import RunFolder

NEW_FORMAT = """
from .base import LogFormat


class KeyValueLines(LogFormat):
    file_names = ("*.kv",)

    def recognises(self, file):
        return file.suffix == ".kv"

    def entries(self, file):
        for number, line in file.lines():
            yield number, dict(pair.split("=") for pair in line.split())
"""


def test_a_format_is_added_in_one_file_and_found_in_a_folder(tmp_path):
    run = RunFolder(tmp_path / "run")
    worker_source.stage(run)
    run.write("worker/runner_worker/logs/formats/key_value_lines.py", NEW_FORMAT)
    run.write("output/train.kv", "iter=1 lm_loss=2.5\niter=2 lm_loss=2.25\n")
    program = "from runner_worker.logs import discovery; print(discovery.read('../output').curves['loss'].points())"
    printed = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=run.path / "worker", text=True)
    assert printed == "{1: 2.5, 2: 2.25}\n"

"""What a fresh run stores, and how it is read back."""

import re
import shutil

import pyarrow.parquet

import runner
from tests.support.real_runs import qualify


def test_every_stored_file_names_its_format_and_a_newer_one_is_refused(light, tmp_path, cli):
    out = qualify(tmp_path / "run", *light()).out
    assert pyarrow.parquet.read_schema(out / "metrics.parquet").metadata[b"format"] == b"1"
    not_ours = (".log", ".py", ".pyc", ".parquet")
    files = [one for one in out.rglob("*") if one.is_file() and one.stat().st_size and one.suffix not in not_ours]
    unnamed = {one.name for one in files if not re.search(r'format"?:? 1\b', one.read_text())}
    assert unnamed == {"ds_config.json"}  # which is DeepSpeed's

    attempt = "attempts/candidate/command-n1/1"
    of_the_attempt = (f"{attempt}/{name}" for name in ("task.json", "result.json", "rank-0.jsonl"))
    for name in ("run.json", "criteria.json", "jobs/1/job.json", "jobs/1/ending.json", *of_the_attempt):
        stored = (out / name).read_text()
        (out / name).write_text(stored.replace('"format": 1', '"format": 2, "new": 1', 1))
        status, _, said = cli("status", out)
        assert status == 2
        assert f"{name} has format 2, and this release reads up to 1. Upgrade" in said
        (out / name).write_text(stored)


def test_an_unfinished_run_does_not_load_as_qualified(light, tmp_path):
    out = qualify(tmp_path / "run", *light()).out
    assert runner.load(out).qualified is True
    shutil.rmtree(out / "attempts/candidate/survey")
    assert runner.load(out).qualified is None

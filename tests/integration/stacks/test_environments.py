"""Building an environment, and checking what it holds."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.worker.errors import UnusableError
from runner.worker.runtime import version_check
from tests.support.package_index import wheel
from tests.support.stack_builds import build, value


def test_pins_layer_over_an_interpreter_keep_its_torch_and_leave_it_unchanged(tmp_path, index):
    theirs = tmp_path / "their venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", theirs], check=True)
    owned = [
        wheel(tmp_path, "torch", "1.9a0+vendor"),
        wheel(tmp_path, "helper", "2.5"),
        wheel(tmp_path, "engine", "0.9"),
    ]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "-p", theirs / "bin/python", *owned], check=True
    )
    before = sorted(theirs.rglob("*"))

    baseline, candidate = build(f"baseline.python={theirs}/bin/python", "candidate.engine=1.2")
    assert baseline.stack.lock.install == {}
    assert candidate.stack.lock.install == {"engine": "==1.2"}
    assert value(baseline, "VERSION") == "0.9"
    assert value(candidate, "VERSION") == "1.2"
    assert value(candidate, "VERSION", "torch") == "1.9a0+vendor"
    assert sorted(theirs.rglob("*")) == before


def test_processes_that_fill_one_cache_entry_at_once_fill_it_once(tmp_path):
    script = (
        "import sys, time; from runner.stacks import cache\n"
        "def fill(folder): print('filled'); time.sleep(1); (folder / 'last').touch()\n"
        "assert (cache.ensure('things', 'key', fill) / 'last').exists()"
    )

    def fill(_):
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(fill, range(3))) == ["", "", "filled\n"]


def test_a_build_that_was_broken_off_is_begun_again():
    (first,) = build()
    folder = first.environment.python.parents[2]
    (folder / ".ready").unlink()
    next(folder.rglob("engine/__init__.py")).unlink()
    assert value(build()[0], "VERSION") == "1.0"


def test_the_worker_notices_another_version_or_a_copy_that_shadows_the_pinned_one(tmp_path, monkeypatch):
    (ready,) = build()
    monkeypatch.syspath_prepend(next(ready.environment.python.parents[1].glob("lib/*/site-packages")))
    version_check.check({"engine": "1.0"})
    with pytest.raises(UnusableError, match=r"engine 1\.2 is pinned, but the worker finds 1\.0"):
        version_check.check({"engine": "1.2"})
    (tmp_path / "work" / "engine").mkdir(parents=True)
    (tmp_path / "work" / "engine" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "work")
    with pytest.raises(UnusableError, match="finds another copy first"):
        version_check.check({"engine": "1.0"})

"""Slow imports are progress, and an endless loop of one import is not."""

import contextlib
import importlib
import itertools
import sys
from types import SimpleNamespace

from runner.worker.runtime import import_progress


def test_only_a_module_that_is_new_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(import_progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "from_cold_storage.py").write_text("VALUE = 1")
    reports = []
    finders = list(sys.meta_path)
    with import_progress.reported_to(lambda: reports.append(None)):
        assert importlib.import_module("from_cold_storage").VALUE == 1
        for _ in range(5):
            with contextlib.suppress(ImportError):
                importlib.import_module("not_installed")
    assert len(reports) == 2
    assert sys.meta_path == finders

"""Listing and pruning the cache."""

import os
import time

from tests.support.real_runs import eventually, qualify, started, verb


def test_pruning_takes_what_is_old_or_unfinished_and_nothing_in_use_or_not_ours(light, tmp_path):
    cache, go = tmp_path / "cache", tmp_path / "go"
    assert "is empty" in verb("cache")[1]
    controller = started(tmp_path / "run", *light(f"touch {go}; while test -e {go}; do sleep .1; done"))
    eventually(go.exists)
    for name in ("environments/broken", "results/old", "results/new", "mine/old"):
        (cache / name).mkdir(parents=True)
    for name, days in {"results/old": 40, "results/new": 3, "mine/old": 40}.items():
        (cache / name / ".ready").touch()
        os.utime(cache / name / ".ready", (time.time() - days * 86_400,) * 2)
    listed = verb("cache")[1]
    assert "torch 2.0" in listed
    assert "a build that is not finished" in listed
    assert "3 to 40" in listed

    assert "Would remove 2 of 6" in verb("cache", "prune", "--dry-run")[1]
    assert "Removed 2 of 6" in verb("cache", "prune")[1]  # with the run's environment and two locks
    assert "Left 1 in use" in verb("cache", "prune", "--older-than", "0")[1]
    eventually(lambda: go.unlink(missing_ok=True) or controller.poll() is not None)
    assert controller.wait() == 0
    assert "Removed 1 of 1" in verb("cache", "prune", "--older-than=0")[1]
    assert list(cache.glob("*/*")) == [cache / "mine/old"]
    assert qualify(tmp_path / "again", *light()).status == 0

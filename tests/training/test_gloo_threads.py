"""Two of gloo's worker threads can free one string twice. That is too rare to wait for, so the threads are counted."""

import json

import pytest

from runner.worker.compat import patches
from tests.support.real_runs import qualify

pytestmark = pytest.mark.training

# Python imports this as it starts. Each rank leaves by os._exit, with its groups still open.
SITE_CUSTOMIZE = """
import json, os, sys
from pathlib import Path

leave = os._exit

def describe_groups_and_leave(status):
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_initialized():
        timed = not torch.are_deterministic_algorithms_enabled()
        for number, group in enumerate(torch.distributed.distributed_c10d._world.pg_map):
            options = group._get_backend(torch.device("cpu")).options
            facts = [timed, options._threads, len(options._devices), options._timeout.total_seconds()]
            Path(__file__).with_name(f"{os.getpid()}-{number}.json").write_text(json.dumps(facts))
    leave(status)

os._exit = describe_groups_and_leave
"""


def test_each_gloo_group_has_one_thread_outside_timed_runs_and_is_otherwise_as_torch_makes_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
    finished = qualify(
        tmp_path / "run",
        "matrix.parallel=tp,zero",
        "steps=2",
        "timing={enabled:true,warm_up:1,steps:3}",
        f"site.env.PYTHONPATH='{tmp_path}'",
        "site.env.GLOO_SOCKET_IFNAME='lo,lo'",
    )
    assert list(finished.outcomes.values()) == ["pass", "pass"]
    groups = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert {(timed, threads) for timed, threads, *_ in groups} == {(False, 1), (True, 4)}
    ours = {(devices, timeout) for timed, _, devices, timeout in groups if not timed}
    assert ours == {(devices, timeout) for timed, _, devices, timeout in groups if timed}
    assert patches.ONE_GLOO_THREAD in (finished.out / "report.md").read_text()

"""What may be taken from an earlier run, and what may not."""

import json
from dataclasses import replace

import pytest

from runner.plan import request
from runner.protocol.messages import Result
from runner.scheduler import forecast, task_requests, worker_source, workloads
from runner.scheduler.result_cache import ResultCache
from runner.store.collect import Collector
from runner.store.folder import AttemptSpec, RunFolder

STACK_CHECK = {"hardware": "A100", "libraries": {"NCCL": "2.27"}, "switches": "none", "memory_bytes": 2**36}
SEAT = {"kind": "seat", "machine": "m", "hardware": "A100", "transport": "IB", "libraries": {}}


class Stored:
    def __init__(self, path, *arguments, stack_facts=STACK_CHECK, digest="same"):
        asked = request.read(["matrix.zero_stage=2", "procs_per_node=1", "candidate.deepspeed=1", *arguments])
        self.run = RunFolder(path)
        self.draft = forecast.draft(asked, self.run, {})
        for stack in ("baseline", "candidate"):
            self.ran(task_requests.stack_check(stack), {"kind": "facts", **stack_facts})
        for key in ("weights", "batches"):
            self.run.write(f"{self.order().spec[key]}/facts.json", json.dumps({"digest": digest}))

    def order(self, stack="baseline"):
        plan = self.draft.manifest.plan
        return workloads.of(plan).cell(stack, plan.cells[0], None)

    def ran(self, order, record=SEAT, status="ok"):
        folder = self.run.new_attempt(order.stack, order.task, AttemptSpec("t", [1], False, "", order.spec))
        lines = [{"kind": "start", "token": "t", "rank": 0}, record, {"kind": "end", "records": 2}]
        self.run.write(folder / "rank-0.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
        Result("t", status).write(self.run.path / folder)
        return self

    def keep(self):
        ResultCache(self.draft).keep(Collector(self.run).evidence())

    def restores(self, order=None):
        return ResultCache(self.draft).restore([order or self.order()], Collector(self.run).evidence())


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.setenv("QUALIFY_CACHE", str(tmp_path / "cache"))
    return Stored(tmp_path / "first")


def test_a_baselines_cell_is_copied_in_and_a_candidates_or_a_timed_one_never_is(first, tmp_path):
    timed = replace(first.order(), task="timed.x.1", spec=first.order().spec | {"timed_steps": 20})
    first.ran(first.order()).ran(first.order("candidate")).ran(timed).keep()
    second = Stored(tmp_path / "second", "candidate.deepspeed=2")
    assert [second.restores(one) for one in (second.order(), second.order("candidate"), timed)] == [True, False, False]
    (copy,) = Collector(second.run).evidence().of("baseline", second.order().task)
    assert copy.status == "ok"
    assert copy.reused_from == first.draft.manifest.started


@pytest.mark.parametrize(
    ("arguments", "changes"),
    [
        (["cache=false"], {}),
        (["recipe.beta2=0.9"], {}),
        (["site.env.NCCL_ALGO=Ring"], {}),
        (["isolation=spawn"], {}),
        ([], {"digest": "other weights"}),
        ([], {"stack_facts": STACK_CHECK | {"hardware": "H100"}}),
        ([], {"stack_facts": STACK_CHECK | {"libraries": {"NCCL": "2.28"}}}),
        ([], {"stack_facts": STACK_CHECK | {"switches": "other"}}),
    ],
)
def test_nothing_is_reused_across_a_change(first, tmp_path, arguments, changes):
    first.ran(first.order()).keep()
    assert not Stored(tmp_path / "second", *arguments, **changes).restores()


def test_nor_across_a_change_of_the_worker(first, tmp_path, monkeypatch):
    first.ran(first.order()).keep()
    monkeypatch.setattr(worker_source, "version", lambda: "newer")
    assert not Stored(tmp_path / "second").restores()


def test_a_baseline_that_was_wrong_is_not_kept(first, tmp_path):
    ResultCache(first.draft).keep(Collector(first.ran(first.order()).run).evidence(), wrong={first.order().task})
    assert not Stored(tmp_path / "second").restores()


def test_a_task_that_crashed_once_or_ran_on_an_odd_node_is_not_kept(first, tmp_path):
    first.ran(first.order()).ran(first.order(), status="crash").keep()
    odd = Stored(tmp_path / "odd")
    odd.ran(odd.order(), SEAT | {"hardware": "V100"}).keep()
    assert not Stored(tmp_path / "second").restores()

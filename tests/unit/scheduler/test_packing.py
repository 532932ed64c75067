"""Jobs, node-hours and memory, as `plan` foresees them."""

import itertools
import json
from collections import Counter

import pytest

from runner.launch.slurm.node_limiter import NodeLimiter
from runner.plan import request, sizes
from runner.plan.models import Model
from runner.scheduler import forecast, pending
from runner.store.attempt import Evidence
from runner.store.folder import RunFolder

ON_GPUS = ("launcher=slurm", "device=cuda", "procs_per_node=8", "candidate.deepspeed=1.0")
TWO_HUNDRED = (
    *("matrix.zero_stage=0,1,2,3", "matrix.nodes=1,2,4", "matrix.precision=fp32,bf16"),
    *("matrix.driver=engine,trainer,accelerate", "matrix.checkpointing=none,reentrant,non_reentrant"),
)


def draft(tmp_path, *arguments):
    return forecast.draft(request.read([*ON_GPUS, *arguments]), RunFolder(tmp_path), {})


@pytest.mark.parametrize(("minutes", "most_jobs"), [(240, 5), (30, 20)])
def test_two_hundred_cells_are_a_handful_of_jobs_within_the_limit_with_both_stacks_together(
    tmp_path, minutes, most_jobs
):
    dispatcher = draft(tmp_path, *TWO_HUNDRED)
    evidence = forecast.evidence(dispatcher.manifest, Evidence({}), dispatcher.settings.site)
    jobs = dispatcher.pack(pending.measurements(dispatcher.manifest, evidence), evidence, 60 * minutes)
    cells = {cell.id: cell for cell in dispatcher.manifest.plan.cells}
    assert len(cells) == 216 + 54  # stage 3 also runs as production does
    assert len(jobs) <= most_jobs
    assert max(job.seconds for job in jobs) < 60 * minutes
    placed = []
    for job in jobs:
        runs = Counter(order.task for job_step in job.job_steps for order in job_step if order.task in cells)
        assert set(runs.values()) <= {2}
        assert {(cells[name].nodes, 8) for name in runs} == ({(job.nodes, job.procs_per_node)} if runs else set())
        assert runs or (job.nodes, job.procs_per_node) == (1, 1)
        placed += runs
    assert sorted(placed) == sorted(cells)


def test_gpus_on_a_node_vary_by_cell(tmp_path):
    dispatcher = draft(tmp_path, "matrix.procs_per_node=2,default", "matrix.nodes=2", "matrix.hpz=node")
    assert {cell.id: cell.ranks for cell in dispatcher.manifest.plan.cells if not cell.as_production} == {
        "tiny-llama-z3-hpz2-n2-p2-fp32": 4,
        "tiny-llama-z3-hpz8-n2-fp32": 16,
    }
    shapes = [(job.nodes, job.procs_per_node) for job, _ in forecast.jobs(dispatcher, 7200)]
    assert shapes == [(1, 1), (1, 1), (2, 2), (2, 8)]


def test_no_jobs_that_could_run_together_exceed_the_cap_on_nodes(tmp_path):
    jobs = [job for job, _ in forecast.jobs(draft(tmp_path, *TWO_HUNDRED, "isolation=spawn"), 3600)]
    lanes, before = NodeLimiter(5), {}
    for job in jobs:
        direct = lanes.place(job)
        before[job.name] = {*direct, *(name for one in direct for name in before[one])}
    together = [
        sum(job.nodes for job in group)
        for size in range(1, len(jobs) + 1)
        for group in itertools.combinations(jobs, size)
        if not any(one.name in before[other.name] for one, other in itertools.combinations(group, 2))
    ]
    assert len(jobs) > 6
    assert max(together) == 5


def test_parameters_are_counted_from_a_config_or_read_from_a_name(tmp_path):
    llama_3_8b = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(llama_3_8b | {"intermediate_size": 14336, "vocab_size": 128256}))

    def counted(source):
        return sizes.parameter_count(Model(source=source, lr=1, bucket_size=1))

    assert counted(str(tmp_path)) == pytest.approx(8.03e9, rel=0.001)
    assert [counted(name) for name in ("a/Qwen2.5-0.5B", "a/Small-24B-Base-2501", "a/gpt2")] == [5e8, 24e9, None]


def test_plan_shows_node_hours_and_warns_of_the_cell_that_cannot_fit(cli):
    arguments = ("+sweep=hpz-24b", "matrix.zero_stage=1,3", "matrix.hpz=1", "site.gpu_memory_gb=80")
    status, out, err = cli("plan", *ON_GPUS, *arguments)
    # The ZeRO paper's 4 + 12/32 bytes a parameter at stage 1, and 16/32 at stage 3.
    assert status == 0
    assert "97.8" in out
    assert "11.2" in out
    assert "node-hours" in out
    assert [line.split()[1] for line in err.splitlines()] == ["mistral-24b-z1-n4-bf16-eval_first-non_reentrant"]

"""A healthy stack raises no alarm on a GPU."""

import json

import pytest

from tests.support.gpu_runs import on_gpus

pytestmark = pytest.mark.gpu


def test_doctor_passes_and_names_nccls_transport(tmp_path):
    done = on_gpus(tmp_path / "run", verb="doctor")
    assert done.status == 0, done.stdout + done.stderr
    assert "NCCL chose" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_stage_matches_its_reference_from_forked_ranks(tmp_path, precision):
    done = on_gpus(tmp_path / "run", "matrix.zero_stage=1,2,3", f"matrix.precision={precision}", "procs_per_node=2")
    assert list(done.outcomes.values()) == ["pass"] * 4, done.stdout  # stage 3 also runs as production does
    records = list(done.out.glob("**/tiny-llama-z*/**/rank-0.jsonl"))
    assert {json.loads(path.read_text().splitlines()[0])["isolation"] for path in records} == {"fork"}

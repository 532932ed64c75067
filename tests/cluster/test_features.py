"""What is built on top of a launcher, on each real cluster: bisecting the user's own command, and timing."""

import json

import pytest

from tests.support.real_runs import qualify

pytestmark = pytest.mark.cluster


@pytest.fixture(params=["slurm", pytest.param("k8s", marks=pytest.mark.k8s)])
def on_two_nodes(request):
    get = request.getfixturevalue
    if request.param == "k8s":
        image = get("pod_images")[0]
        site = get("k8s").site["runs"]
    else:
        image = get("images")[0]
        get("slurm")
        site = ("launcher=slurm", *get("containers").site["runs"])
    return (*site, f"baseline.image={image}", "matrix.nodes=2", "procs_per_node=1")


@pytest.mark.parametrize(
    "on_two_nodes", ["slurm", pytest.param("k8s", marks=[pytest.mark.k8s, pytest.mark.long])], indirect=True
)
def test_bisect_finds_the_variable_that_changes_a_command(on_two_nodes, tmp_path):
    (tmp_path / "job.sh").write_text('for step in 1 2; do echo "step $step of $WORLD_SIZE: 2.${WRONG:-0}01"; done')
    command = ("command=sh job.sh", "command.files=job.sh", r"command.pattern=step (?P<step>\d) of 2: (?P<loss>\S+)")
    changes = ("candidate.env.WRONG=5", "candidate.env.IDLE=1", "command.repeats=0", "confirm=false")
    finished = qualify("run", "bisect", *command, *changes, *on_two_nodes, cwd=tmp_path)
    assert finished.status == 0, finished.stdout + finished.stderr
    result = json.loads((finished.out / "bisect.json").read_text())
    assert result["package"] == "env.WRONG"
    assert result["together_with"] == []
    assert len(result["trials"]) == 1


@pytest.mark.long
def test_the_stacks_are_timed_in_pairs(on_two_nodes, tmp_path):
    timing = "timing={enabled:true,steps:3,warm_up:1,repeats:3}"
    finished = qualify(
        tmp_path / "run", *on_two_nodes, "matrix.zero_stage=1", "steps=2", timing, "candidate.env.IDLE=1"
    )
    assert finished.cell()["ratios"][0]["pairs"] == 3, finished.stdout + finished.stderr

"""What is built on top of a launcher, on each real cluster: probing and bisecting a command, and timing."""

import json

import pytest

from benchmarks.recipes import SCRIPTS
from tests.support.real_runs import blocking, qualify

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


@pytest.mark.parametrize("on_two_nodes", ["slurm"], indirect=True)
def test_upgrade_moves_on_from_an_image(on_two_nodes, tmp_path):
    ranges = ("candidate.deepspeed=<=0.18.4", "candidate.transformers=<=5.27.1", "candidate.accelerate=<=1.16.0")
    finished = qualify(tmp_path / "run", "upgrade", "matrix.zero_stage=3", "steps=4", *ranges, *on_two_nodes)
    assert finished.status == 0, finished.stdout + finished.stderr
    answer = json.loads((finished.out / "upgrade.json").read_text())
    assert answer["install"] == "pip install deepspeed==0.18.4"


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
    assert finished.cell()["ratios"][0]["interleaved"] == ("launcher=slurm" in on_two_nodes)


def test_the_probes_attach_to_a_command_in_an_image_on_two_nodes(on_two_nodes, tmp_path):
    frozen = "\nif os.environ.get('FAULT'):\n    model.module.head.bias.register_hook(torch.zeros_like)\noptimizer = "
    (tmp_path / "loop.py").write_text((SCRIPTS / "loop.py").read_text().replace("\noptimizer = ", frozen))
    launcher = "torchrun --nnodes {{nodes}} --node-rank {{node_rank}}"
    launcher += " --master-addr {{master_addr}} --master-port {{master_port}}"
    command = (f"command={launcher} loop.py ddp --steps 4 --out {{{{output_dir}}}}", "command.files=loop.py")
    finished = qualify(
        "run", *command, "candidate.env.FAULT=1", "command.repeats=1", "confirm=false", *on_two_nodes, cwd=tmp_path
    )
    cell = finished.cell()
    assert cell["ran"] == "DDP, in fp32, on 2 ranks", finished.stdout + finished.stderr
    assert blocking(cell)[0]["tensors"] == ["head.bias"]
    assert not any("saving was not checked" in note for note in cell["notes"])

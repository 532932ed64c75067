"""Real images, built with Podman and Docker, and run by the local launcher."""

import json
import shutil
from pathlib import Path

import pytest

from runner.config.site import Containers
from runner.stacks.images.provider import Images
from tests.support.labs import BUG_A, sh
from tests.support.light_runs import served
from tests.support.package_index import wheel
from tests.support.real_runs import qualify, verb

pytestmark = pytest.mark.cluster


def stacks(out):
    return json.loads((out / "run.json").read_text())["stacks"]


def layers(engine, image):
    sh(engine, "pull", *(["--tls-verify=false"] if engine == "podman" else []), image)
    return json.loads(sh(engine, "image", "inspect", "--format={{json .RootFS.Layers}}", image))


def test_two_stacks_share_all_but_their_last_layers_and_are_built_once(images, containers):
    old, new = (layers("podman", image) for image in images)
    assert old[:-3] == new[:-3]
    assert old[-3] != new[-3]
    status, output = verb("build", *containers.site["builds"], *BUG_A)
    assert status == 0
    assert "Building" not in output
    assert "Converting" not in output
    assert images[1] in output


def test_pins_go_over_a_local_sif_which_keeps_its_torch_and_is_not_altered(images, containers, tmp_path):
    sif = Path(Images(Containers(runtime="apptainer")).container(images[0]).image)
    mine = shutil.copy(sif, tmp_path / "vendor.sif")
    before = mine.stat().st_mtime_ns
    arguments = (
        "matrix.hpz=2",
        "steps=4",
        f"baseline.image={mine}",
        "candidate.deepspeed=0.18.2",
        "confirm=false",
        "diagnose=false",
    )
    finished = qualify(tmp_path / "run", *arguments)
    assert finished.status == 1, finished.stderr
    assert list(finished.outcomes.values()) == ["regression"], finished.stderr
    baseline, candidate = stacks(finished.out)
    assert baseline["lock"]["install"] == {}
    assert list(candidate["lock"]["install"]) == ["deepspeed"]
    assert candidate["versions"]["torch"] == baseline["versions"]["torch"]
    assert baseline["image"] == f"{mine}@sha256:{sh('sha256sum', mine)[:64]}"
    assert mine.stat().st_mtime_ns == before

    with mine.open("ab") as file:
        file.write(b"x")
    again = qualify(tmp_path / "run", *arguments)
    assert again.status == 2
    assert "has changed since this run pinned it" in again.stderr


def test_a_tag_is_resolved_once_and_a_rank_killed_for_memory_is_no_regression(images, containers, tmp_path):
    tag = f"{containers.env['LAB_REGISTRY']}/stacks:today"

    def point_at(image):
        sh("podman", "pull", "--tls-verify=false", image)
        sh("podman", "push", "--tls-verify=false", image, f"docker://{tag}")

    point_at(images[0])
    arguments = ["matrix.zero_stage=3", "steps=2", "seq_len=64", f"baseline.image={tag}", "tries=1"]
    arguments += ["site.containers.runtime=podman", "global_batch=4096"]
    starved = qualify(tmp_path / "run", *arguments, "site.containers.options=['--memory=900m','--memory-swap=900m']")
    assert starved.status == 3, starved.stderr
    assert "killed for lack of host memory" in starved.cells[0]["reason"], starved.stderr
    (pinned,) = stacks(starved.out)
    assert pinned["image"].partition("@")[1] == "@"
    assert pinned["image_as_named"] == tag

    point_at(images[1])
    again = qualify(tmp_path / "run", *arguments, "site.containers.options=['--memory=900m','--memory-swap=900m']")
    assert again.status == 3, again.stderr
    assert stacks(again.out) == [pinned], again.stderr
    used = {
        job_step["container"]["image"]
        for path in again.out.glob("jobs/*/job.json")
        for job_step in json.loads(path.read_text())["turns"]
    }
    assert used == {pinned["image"]}


@pytest.mark.parametrize("pushed", [True, False])
def test_docker_builds_shared_layers_with_no_trace_of_the_index(containers, tmp_path, monkeypatch, pushed):
    """Of made-up packages, since torch would add minutes and show nothing more."""
    index = tmp_path / "index-s3cr3t"
    index.mkdir()
    wheel(index, "torch", "2.0")
    for version in ("1.0", "1.1"):
        wheel(index, "engine", version, "torch")
    (tmp_path / "stack").mkdir()
    (tmp_path / "stack/made-up.yaml").write_text('{torch: "2.0", engine: "1.0"}')
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    site = ["site.containers.builder=docker", "site.containers.runtime=docker", f"baseline.image={containers.base}"]
    if pushed:
        site.append(f"site.containers.repository={containers.env['LAB_REGISTRY']}/by-docker")
    status, output = verb("build", "--config-dir", tmp_path, "stack=made-up", "candidate.engine=1.1", *site)
    assert status == 0, output
    old, new = (line.strip() for line in output.splitlines() if line.startswith("  ") and "sha256:" in line)
    assert old.startswith(f"{containers.env['LAB_REGISTRY']}/by-docker@sha256:" if pushed else "sha256:")
    inspected = [json.loads(sh("docker", "image", "inspect", image))[0] for image in (old, new)]
    first, second = (details["RootFS"]["Layers"] for details in inspected)
    assert first[:4] == second[:4]
    assert first != second
    inside = "python -c 'import engine; print(engine.VERSION)'; grep -rl s3cr3t /opt; true"
    assert sh("docker", "run", "--rm", "--network=none", new, "sh", "-c", inside) == "1.1"
    assert "s3cr3t" not in sh("docker", "history", "--no-trunc", new)


def test_a_token_of_the_index_is_in_no_layer_and_no_history(containers, light, tmp_path, monkeypatch):
    (folder := tmp_path / "served/torch").mkdir(parents=True)
    wheel(folder, "torch", "2.0", code="FROM_THE_INDEX = True")
    for name in ("PIP_NO_INDEX", "PIP_FIND_LINKS"):
        monkeypatch.delenv(name)
    with served(tmp_path / "served", "planted-0123456789") as url:
        monkeypatch.setenv("PIP_INDEX_URL", url)
        arguments = (
            "--config-dir",
            tmp_path / "conf",
            *containers.site["builds"],
            "baseline.env.HF_TOKEN=planted-0123",
        )
        status, output = verb("build", *arguments)
    assert status == 0, output
    image = next(line.strip() for line in output.splitlines() if line.startswith("  ") and "@sha256:" in line)
    sh("podman", "pull", "--tls-verify=false", image)
    sh("podman", "save", "--format=docker-archive", f"--output={tmp_path / 'image.tar'}", image)
    saved = (tmp_path / "image.tar").read_bytes()
    assert b"FROM_THE_INDEX" in saved
    assert b"planted-0123" not in saved


def test_a_built_image_has_what_nccl_needs_for_rdma(images, containers):
    script = "python -c \"import ctypes; ctypes.CDLL('libibverbs.so.1')\" && ls /etc/libibverbs.d"
    assert "mlx5.driver" in sh(
        "podman", "run", "--rm", "--tls-verify=false", "--network=none", images[0], "sh", "-c", script
    )

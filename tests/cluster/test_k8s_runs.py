"""Real training on a real Kubernetes, in images that the product built."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest

from tests.support.labs import ACROSS_NODES, causes, finished_cells, results
from tests.support.real_runs import blocking, eventually, on_the_cpu, qualify, started, verb

pytestmark = [pytest.mark.cluster, pytest.mark.k8s]


@pytest.mark.smoke
def test_bug_a_is_caught_across_two_nodes_with_the_local_verdict_after_detaching(
    bug_a_locally, pod_images, k8s, tmp_path
):
    arguments, out = (*ACROSS_NODES, *k8s.site["builds"], "baseline.env.HF_TOKEN=hf_plantedplanted"), tmp_path / "run"
    detached = qualify(out, *arguments, "--detach")
    assert detached.status == 3, detached.stderr
    assert "it waits for job 1" in detached.stderr, detached.stderr
    jobs = lambda: k8s.items("jobs", "--selector=qualify/role=training")  # noqa: E731
    assert "hf_planted" not in json.dumps(jobs())
    eventually(lambda: time.sleep(2) or all("completionTime" in job["status"] for job in jobs()), seconds=900)
    k8s.kubectl("delete", "pods", "--all")  # as days later, when they have been collected
    assert results(out) == {}
    status, output = verb("status", out)
    assert status == 1, output
    assert "NOT QUALIFIED" in output, output
    assert set(causes(out)) == {"finished"}, output
    assert eventually(lambda: not k8s.left(), seconds=30)
    assert "attempts/candidate/tiny-llama-z3-hpz2-n2-fp32/1: ok" in verb("logs", out)[1]

    finished = qualify(out, *arguments)
    assert finished.status == bug_a_locally.status, finished.stderr
    assert finished.outcomes == bug_a_locally.outcomes, finished.stderr
    assert list(finished.outcomes.values()) == ["pass", "pass", "regression", "regression"]
    assert finished.cell(hpz=2, nodes=1)["confirmed"]
    first = blocking(finished.cell(hpz=2, nodes=2))[0]
    assert first["signal"] == "loss"
    assert first["step"] == 1
    hosts = {
        tuple(json.loads(path.read_text().partition("\n")[0])["host"] for path in sorted(attempt.glob("rank-*.jsonl")))
        for attempt in out.glob("attempts/*/tiny-llama-z3-hpz2-n2-fp32/1")
    }
    assert [[host[-2:] for host in pods] for pods in hosts] == [["-0", "-0", "-1", "-1"]]  # the same for both stacks
    assert all(image in (out / "report.md").read_text() for image in pod_images)
    assert not [path for path in out.rglob("*") if path.is_file() and b"hf_planted" in path.read_bytes()]


def test_a_deleted_pod_a_restarted_api_server_and_a_killed_controller_lose_no_cell_and_repeat_none(
    pod_images, k8s, tmp_path
):
    matrix = ("matrix.zero_stage=1,2,3", "matrix.attention=sdpa,eager", "matrix.checkpointing=none,non_reentrant")
    arguments = (*matrix, "matrix.nodes=2", "procs_per_node=1", "steps=24", *k8s.site["runs"])
    arguments += (f"baseline.image={pod_images[0]}",)
    out, kept = tmp_path / "run", {}

    def in_the_middle_of_a_cell():
        """By the claim's copy, which is ahead of the run's folder."""
        finished_on_claim = lambda: [attempt for copy in k8s.claim.glob("*/run") for attempt in finished_cells(copy)]  # noqa: E731
        before = len(finished_on_claim())
        eventually(lambda: len(finished_on_claim()) > before)
        time.sleep(0.3)
        kept.update({attempt.parts[-4:]: (attempt / "rank-1.jsonl").read_bytes() for attempt in finished_on_claim()})

    controller = started(out, *arguments)
    in_the_middle_of_a_cell()
    assert [len(k8s.training_pods(node)) >= 1 for node in ("n1", "n2")] == [True, True]
    victim = max(k8s.training_pods())
    k8s.kubectl("delete", "pod", victim, "--grace-period=1")
    eventually(lambda: "cancelled" in causes(out))
    in_the_middle_of_a_cell()
    k8s.do("kill-api")
    time.sleep(3)
    k8s.do("start-api")
    assert controller.poll() is None
    controller.kill()
    controller.wait()

    finished = qualify(out, *arguments)
    assert finished.status == 0, finished.stderr
    assert list(finished.outcomes.values()) == ["pass"] * 12, finished.stderr
    assert sorted(attempt.parent.name for attempt in finished_cells(out)) == sorted(finished.outcomes)
    assert {attempt: out.joinpath(*attempt, "rank-1.jsonl").read_bytes() for attempt in kept} == kept
    assert len(kept) >= 2
    assert "one of its pods was deleted" in out.with_name("printed.txt").read_text()
    losses = pd.read_parquet(out / "metrics.parquet").query("measure == 'loss' and status == 'ok'")
    assert set(losses.groupby("task", observed=True).size()) == {24}


def test_pins_and_a_model_of_this_machine_get_in_with_no_container_engine(bug_a_locally, pod_images, k8s, tmp_path):
    model = shutil.copytree(bug_a_locally.out / "inputs/weights.tiny-llama", tmp_path / "my model é")
    arguments = [f"matrix.model={model}", "matrix.hpz=2", "steps=2", f"baseline.image={pod_images[0]}"]
    arguments += ["candidate.deepspeed=0.18.2", "site.containers.runtime=none", *k8s.site["runs"]]
    controller = started(out := tmp_path / "run", *arguments)
    cells = lambda: json.loads((out / "verdict.json").read_text())["cells"]  # noqa: E731
    eventually(lambda: controller.poll() is not None or "Rerunning" in out.with_name("printed.txt").read_text())
    assert verb("cancel", out)[0] == 0, out.with_name("printed.txt").read_text()
    assert controller.wait() == 3, out.with_name("printed.txt").read_text()
    assert [cell["outcome"] for cell in cells()] == ["regression"]
    candidate = json.loads((out / "run.json").read_text())["stacks"][1]
    assert candidate["image"] == pod_images[0]
    assert candidate["lock"]["install"] == {"deepspeed": "==0.18.2"}


def test_doctor_passes_with_in_cluster_credentials_and_the_rdma_example_lifts_the_limit(pod_images, k8s, tmp_path):
    """The controller runs out here, with what a pod would be given, in a namespace that may not list nodes."""
    login = json.loads(Path(k8s.namespace("rdma", "privileged")).read_text())
    account = tmp_path / "account"
    account.mkdir()
    (account / "token").write_text(login["users"][0]["user"]["token"])
    (account / "namespace").write_text("rdma")
    shutil.copy(k8s.folder / "api.crt", account / "ca.crt")
    env = on_the_cpu() | {"KUBECONFIG": str(tmp_path / "none"), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    env["KUBERNETES_SERVICE_PORT"] = login["clusters"][0]["cluster"]["server"].rpartition(":")[2]
    place = "/run/secrets/kubernetes.io"
    script = f'mount -t tmpfs tmpfs /run && mkdir -p {place} && cp -r "$0" {place}/serviceaccount && exec "$@"'
    arguments = ["doctor", "launcher=k8s", "--config-dir=k8s", "site=rdma", "device=cpu", "procs_per_node=1"]
    arguments += ["site.k8s.namespace=null", "~site.k8s.resources", "site.k8s.cpus_per_proc=0.25"]
    arguments += [f"baseline.image={pod_images[0]}", f"out={tmp_path / 'run'}"]
    command = ["unshare", "--mount", "sh", "-c", script, account, sys.executable, "-m", "runner", *arguments]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok     locked memory: unlimited" in result.stdout, result.stdout + result.stderr
    assert "gloo gives the right sum across qualify-" in result.stdout
    assert eventually(lambda: not k8s.left("rdma"), seconds=30)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["baseline.image={absent}@sha256:" + "0" * 64], "the image {absent}@sha256:" + "0" * 64 + " cannot be pulled"),
        (["baseline.image={absent}:1"], "There is no image {absent}:1"),
        (["baseline.image=none"], "A pod needs an image, and the baseline has none"),
        (["baseline.image=mine.sif"], "A pod cannot run"),
        (
            ["device=cuda", "procs_per_node=8"],
            "needs 8 nvidia.com/gpu on each node, and the cluster's nodes have at most",
        ),
        (["matrix.nodes=3"], "needs 3 nodes, and the cluster has 2"),
        (["site.k8s.node_selector.pool=gold"], "No node has the labels"),
        (["site.k8s.namespace=default"], "Permission is denied to create jobs, get jobs"),
        (
            ["site.k8s.context=elsewhere"],
            "cannot be used (Invalid kube-config file. Expected object with name elsewhere",
        ),
        (["site.k8s.claim=mine"], "has no volume claim 'mine'"),
        (["site.k8s.pod_patch.spec.hostNetwrok=true"], 'unknown field "spec.template.spec.hostNetwrok"'),
    ],
)
def test_bad_input_gets_its_cause_before_any_training_and_leaves_nothing(k8s, containers, tmp_path, arguments, cause):
    places = {"absent": f"{containers.env['LAB_REGISTRY']}/absent"}
    filled_in = [argument.format(**places) for argument in arguments]
    usual = ("+sweep=hpz", *k8s.site["runs"], f"baseline.image={containers.base}", f"out={tmp_path / 'run'}")
    status, output = verb(*usual, *filled_in)
    assert status == 2, output
    assert cause.format(**places) in output, output
    assert "Traceback" not in output, output

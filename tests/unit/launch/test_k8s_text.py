"""Kubernetes without a cluster: manifests, the gate, what statuses mean, and files on the wire."""

import http.server
import io
import json
import threading

import pytest
import yaml

from runner.config.k8s_site import Kubernetes
from runner.launch.k8s import api, failure_causes, nodes, pending_reasons, pods, preflight
from runner.launch.k8s.errors import RefusedError
from runner.launch.k8s.in_pod import gate, transfer_protocol
from runner.report import doctor_checks
from runner.worker import network
from tests.support.real_runs import ROOT

EXAMPLE = ("+sweep=hpz", "launcher=k8s", "--config-dir", ROOT / "k8s", "candidate.deepspeed=0.20.2")


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))


def jobs(cli, *arguments):
    status, printed, err = cli("plan", "--scripts", *arguments)
    assert status == 0, err
    return [manifest for manifest in yaml.safe_load_all(printed) if manifest and manifest["kind"] == "Job"], printed


def test_the_restricted_example_asks_for_all_that_its_site_names(cli):
    all_jobs, printed = jobs(cli, *EXAMPLE, "site=restricted", "baseline.env.MY_TOKEN=s3cr3t-value")
    first, widest = all_jobs[0], all_jobs[-1]
    pod = widest["spec"]["template"]["spec"]
    job_steps = [container for job in all_jobs[-2:] for container in job["spec"]["template"]["spec"]["containers"]]
    assert [widest["spec"][key] for key in ("completionMode", "completions", "backoffLimit")] == ["Indexed", 2, 0]
    assert [job_step["image"] for job_step in job_steps] == ["IMAGE_OF_BASELINE", "IMAGE_OF_CANDIDATE"]
    limits = {"nvidia.com/gpu": "8", "memory": "819200Mi"}
    assert [job_step["resources"] for job_step in job_steps] == [
        {"requests": {"cpu": "96000m"} | limits, "limits": limits}
    ] * 2
    assert pod["imagePullSecrets"] == [{"name": "my-registry"}]
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert job_steps[0]["env"][0]["valueFrom"] == {"secretKeyRef": {"name": "hugging-face", "key": "token"}}
    assert job_steps[0]["env"][1]["name"] == "MY_TOKEN"
    assert "s3cr3t" not in printed
    queue = "kueue.x-k8s.io/queue-name"
    assert first["metadata"]["labels"][queue] == "my-team"
    assert "suspend" not in first["spec"]
    assert queue not in widest["metadata"]["labels"]
    assert widest["spec"]["suspend"] is True


def test_no_pod_under_a_queue_has_an_init_container_which_would_keep_it_from_being_ready(cli):
    def init_containers(*arguments):
        all_jobs, _ = jobs(cli, *EXAMPLE, "site=restricted", *arguments)
        return [job["spec"]["template"]["spec"].get("initContainers") for job in all_jobs]

    assert not any(init_containers())
    assert any(init_containers("site.k8s.queue=null"))


def test_the_rdma_example_adds_its_device_and_capability_and_keeps_the_rest(cli):
    (job_step,) = jobs(cli, *EXAMPLE, "site=rdma")[0][-1]["spec"]["template"]["spec"]["containers"]
    assert job_step["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert job_step["resources"]["limits"]["rdma/rdma_shared_device_a"] == "1"


def test_the_nightly_jobs_arguments_plan(cli, config_dir):
    site, cron = yaml.safe_load_all((ROOT / "k8s/nightly.yaml").read_text())
    (container,) = cron["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    folder = config_dir(site__nightly=site["data"]["nightly.yaml"])
    status, printed, _ = cli("plan", *(word.replace("/etc/qualify", str(folder)) for word in container["args"]))
    assert status == 0
    assert "deepspeed=latest transformers=latest" in printed


def test_the_shipped_role_grants_what_is_needed_and_no_more():
    role = next(
        manifest for manifest in yaml.safe_load_all((ROOT / "k8s/rbac.yaml").read_text()) if manifest["kind"] == "Role"
    )
    assert {kind: tuple(rule["verbs"]) for rule in role["rules"] for kind in rule["resources"]} == preflight.NEEDS


@pytest.mark.parametrize(
    ("site", "cause"),
    [
        ("k8s: {namespace: My Team}", "no Kubernetes name"),
        ("k8s: {time_limit: 4:00:00}", "YAML reads 4:00:00 as seconds"),
        ("k8s: {secrets: {HF_TOKEN: hf_abcdefgh}}", "Write SECRET/KEY"),
        ("k8s: {pod_patch: {volumes: []}}", "Put volumes under spec"),
        ("k8s: {container_patch: {env: [{name: HF_TOKEN, value: hf_abcdefgh}]}}", "Use site.k8s.secrets"),
        ("k8s: {nodeSelector: {}}", "Did you mean site.k8s.node_selector?"),
    ],
)
def test_a_mistake_in_a_site_is_named(cli, config_dir, site, cause):
    status, _, err = cli("plan", "+sweep=hpz", "--config-dir", config_dir(site__mine=site), "site=mine")
    assert status == 2, err
    assert cause in err, err
    assert "hf_abc" not in err, err


def test_with_no_cluster_a_run_says_so(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    status, _, err = cli("+sweep=hpz", "launcher=k8s", "baseline.image=example.org/mine:1")
    assert status == 2
    assert "There is no kubeconfig at" in err


def test_a_patch_merges_takes_away_and_replaces_by_name():
    base = {"a": {"b": 1, "c": 2}, "volumes": [{"name": "shm", "x": 1}, {"name": "tmp"}]}
    patch = {"a": {"b": None, "d": 3}, "volumes": [{"name": "shm", "y": 2}]}
    assert pods.merge(base, patch) == {"a": {"c": 2, "d": 3}, "volumes": [{"name": "tmp"}, {"name": "shm", "y": 2}]}


def a_job(number, nodes, after=None, queue=None, ended=False):
    waits = {} if after is None else {gate.GATE: json.dumps({"after": after, "queue": queue or {}})}
    conditions = [{"type": "FailureTarget", "status": "True"}] if ended else []
    metadata = {"name": f"run-{number}", "labels": {gate.JOB: f"run-{number}"}, "annotations": waits, "uid": "job"}
    return {"metadata": metadata, "spec": {"parallelism": nodes}, "status": {"conditions": conditions}}


def test_a_gate_opens_when_the_jobs_before_have_ended_and_no_other_gang_is_half_placed():
    waiting = [a_job(10, 2, ["run-1"]), a_job(2, 2, ["run-1"]), a_job(3, 1, ["run-1"])]
    assert gate.releases([a_job(1, 1), *waiting], []) == {}
    assert list(gate.releases([a_job(1, 1, ended=True), *waiting], [])) == ["run-2", "run-3"]
    placed = {"metadata": {"labels": {"job-name": "run-2"}}, "spec": {"nodeName": "n1"}}
    assert [list(gate.releases([a_job(2, 2), waiting[0]], [placed] * count)) for count in (1, 2)] == [[], ["run-10"]]


def test_a_queue_is_left_to_admit_its_own_jobs():
    patches = gate.releases([a_job(number, 2, [], {"queue": "mine"}) for number in (1, 2)], [])
    assert list(patches.values()) == [{"metadata": {"annotations": {gate.GATE: None}, "labels": {"queue": "mine"}}}] * 2


def test_a_tainted_node_counts_only_where_the_taint_is_tolerated_or_may_pass():
    def admits(key, *tolerations):
        return nodes.admits({"spec": {"taints": [{"key": key, "value": "a", "effect": "NoSchedule"}]}}, tolerations)

    assert admits("pool") is False
    assert admits("pool", {"key": "pool", "value": "b"}) is False
    assert admits("pool", {"operator": "Exists"}) is True
    assert admits("node.kubernetes.io/unschedulable") is True


NOT_HELPFUL = "preemption: 0/2 nodes are available: 2 Preemption is not helpful for scheduling."


@pytest.mark.parametrize(
    ("message", "autoscales", "hopeless"),
    [
        (f"2 Insufficient nvidia.com/gpu. {NOT_HELPFUL}", False, True),
        (f"2 Insufficient nvidia.com/gpu. {NOT_HELPFUL}", True, False),
        ("2 Insufficient cpu. preemption: 0/2 nodes are available: 2 No preemption victims found", False, False),
        (f"2 node(s) had untolerated taint {{node.kubernetes.io/unreachable: }}. {NOT_HELPFUL}", False, False),
        (f"2 node(s) had untolerated taint {{nvidia.com/gpu: present}}. {NOT_HELPFUL}", False, True),
        (f"2 node(s) were unschedulable. {NOT_HELPFUL}", False, False),
    ],
)
def test_only_a_pod_that_waiting_cannot_place_is_given_up(message, autoscales, hopeless):
    condition = {"type": "PodScheduled", "status": "False", "message": message}
    reason = pending_reasons.find(a_job(1, 1), [{"spec": {}, "status": {"conditions": [condition]}}], [], autoscales)
    assert (reason.patience_s < 60) == hopeless
    assert message.partition(". preemption")[0] in reason.detail


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, "evicted"),
        ({"reason": "DeadlineExceeded"}, "time_limit"),
        ({"reason": "UnexpectedAdmissionError"}, "node_failure"),
        (
            {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]},
            "preempted",
        ),
        ({"conditions": [{"type": "DisruptionTarget", "status": "False", "reason": "PreemptionByScheduler"}]}, None),
    ],
)
def test_a_pods_disruption_is_named(status, cause):
    job_exit = failure_causes.pod_disruption({"metadata": {}, "spec": {"nodeName": "n1"}, "status": status})
    assert (job_exit and job_exit.cause) == cause


def test_a_throttled_or_failing_server_is_asked_again_and_a_refusal_is_not(tmp_path, monkeypatch):
    """A real API server cannot be made to answer 429 at will."""
    replies, tokens = [429, 504, None, 401, 200, 422], []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            if status := replies.pop(0):  # or else the connection just closes
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.end_headers()
                self.wfile.write(b'{"items": [1], "message": "no good"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        login = {"current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}]}
        login["users"] = [{"name": "a", "user": {"token": "old"}}]
        login["clusters"] = [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}]
        (tmp_path / "config").write_text(json.dumps(login))
        (tmp_path / "second").write_text(json.dumps({"current-context": "one that kubectl would not take"}))
        monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/config:{tmp_path}/second")
        client = api.for_site(Kubernetes())
        (tmp_path / "config").write_text(json.dumps(login).replace("old", "new"))
        assert client.find("pods") == [1]
        assert tokens[0] == "Bearer old"
        assert tokens[-1] == "Bearer new"
        with pytest.raises(RefusedError, match="no good"):
            client.find("pods")
        server.shutdown()


def test_a_file_that_is_cut_short_or_aimed_outside_the_run_lands_nowhere(tmp_path):
    (tmp_path / "records").write_bytes(b"x" * 5000)
    for name, lost, error in (("a/records", 100, EOFError), ("../escaped", 0, PermissionError), ("/abs", 0, OSError)):
        transfer_protocol.send(wire := io.BytesIO(), [(name, tmp_path / "records")])
        with pytest.raises(error):
            transfer_protocol.unpack(
                tmp_path / "run", next(transfer_protocol.incoming_files(io.BytesIO(wire.getvalue()[: -lost or None])))
            )
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["records"]
    transfer_protocol.send(wire := io.BytesIO(), [("a/records", tmp_path / "records")])
    transfer_protocol.unpack(tmp_path / "run", next(transfer_protocol.incoming_files(io.BytesIO(wire.getvalue()))))
    assert transfer_protocol.scan(tmp_path / "run", ["a"]) == {
        "a/records": [5000, (tmp_path / "records").stat().st_mtime_ns]
    }


def test_doctor_fails_rdma_that_cannot_lock_memory_or_falls_back_to_sockets():
    log = "n1:7:9 [0] NCCL INFO NET/IB : No device found.\nn1:7:9 [0] NCCL INFO Using network Socket\n"
    facts = {"backend": "nccl", "transports": [network.read_log(log)[0]], "locked_bytes": 65536}
    for devices, passes in ((8, False), (0, True)):
        seen = facts | {"rdma_devices": devices}
        assert doctor_checks.locked_memory(seen).passed == passes
        assert doctor_checks.transport(seen, nodes=2).passed == passes
    sound = facts | {"rdma_devices": 8, "transports": ["IB"], "locked_bytes": None}
    assert doctor_checks.locked_memory(sound).passed is True
    assert doctor_checks.transport(sound, 2).detail == "NCCL chose IB"

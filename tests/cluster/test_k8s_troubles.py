"""What can go wrong with a job on a real Kubernetes. The worker runs a stand-in for its tasks."""

import contextlib
import json
import random

import pytest

from runner.config.site import Mount, Site
from runner.launch.jobs import Job
from runner.launch.k8s import api
from runner.launch.k8s.launcher import KubernetesLauncher
from runner.scheduler.job_inspector import JobInspector
from tests.support.launcher_rig import STAND_IN, rig_in_pods
from tests.support.real_runs import ROOT, eventually

pytestmark = [pytest.mark.cluster, pytest.mark.k8s]
AT_ONCE = {"effect": "NoExecute", "tolerationSeconds": 1}


@pytest.fixture
def rig(request, tmp_path):
    rig = rig_in_pods(request, tmp_path / "run")
    yield rig
    rig.close()


def use_site(rig, **settings):
    rig.launcher = KubernetesLauncher(Site(k8s={"cpus_per_proc": 0.25} | settings))


def job_exit(rig, job):
    return eventually(lambda: rig.launcher.poll()[job.name].job_exit, seconds=120)


def wait_for_detail(rig, job, words):
    return eventually(lambda: words in (job_status := rig.launcher.poll()[job.name]).detail and job_status, seconds=60)


def test_a_pod_that_can_never_start_is_named_with_the_cause(rig, k8s):
    sound = rig.container
    absent = sound.model_copy(update={"image": sound.image.replace("/base@", "/absent@")})
    causes = {
        "no node can ever take its pod (0/2 nodes are available: 2 Insufficient nvidia.com/gpu": {
            "resources": {"nvidia.com/gpu": 8}
        },
        'violates PodSecurity "restricted:latest"': {"container_patch": {"securityContext": {"runAsUser": 0}}},
        'secret "absent" not found': {"container_patch": {"envFrom": [{"secretRef": {"name": "absent"}}]}},
        f"the image {absent.image} cannot be pulled": {"helper_image": sound.image},
    }
    submitted = []
    for cause, settings in causes.items():
        use_site(rig, **settings)
        submitted.append((rig.launcher, rig.submit(nodes=1, container=absent if "pulled" in cause else sound)))
    rig.launcher.adopt([job for _, job in submitted[:-1]], watched=False)
    job_statuses = lambda: [rig.launcher.poll()[job.name] for _, job in submitted]  # noqa: E731
    with contextlib.suppress(AssertionError):
        eventually(lambda: all(status.job_exit for status in job_statuses()), seconds=60)
    for cause, status in zip(causes, job_statuses(), strict=True):
        assert (status.job_exit and status.job_exit.cause) == "impossible", status
        assert cause in status.detail, status


def test_a_quota_in_use_means_waiting_and_one_that_is_too_small_is_named(rig, k8s):
    k8s.kubectl("create", "quota", "team", "--hard=requests.cpu=700m")
    try:
        eventually(lambda: k8s.items("quota")[0]["status"].get("used"))
        rig.keep_jobs_running()
        first = rig.submit(nodes=2)
        rig.wait_for_state(first, "running")
        second = rig.submit(nodes=1)
        waiting = wait_for_detail(rig, second, "the namespace's quota is in use")
        assert waiting.state == "queued"
        assert waiting.job_exit is None
        rig.launcher.cancel(second.name)
        assert "larger than the namespace's quota" in job_exit(rig, rig.submit(nodes=3)).detail
    finally:
        k8s.kubectl("delete", "quota", "team")


def test_an_eviction_ends_the_whole_gang_and_another_run_is_not_touched(rig, k8s, request, tmp_path):
    other = rig_in_pods(request, tmp_path / "another user's")
    for each_rig in (rig, other):
        each_rig.keep_jobs_running()
    job, theirs = rig.submit(), other.submit(nodes=1)
    rig.worker_report(job, node=1)
    pod = next(name for name in k8s.training_pods() if name.startswith(f"{job.label}-1-"))
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    k8s.kubectl("create", f"--raw=/api/v1/namespaces/qualify/pods/{pod}/eviction", "--filename=-", manifest=eviction)
    assert job_exit(rig, job).cause == "evicted"
    rig.close()
    assert [name.rpartition("-0-")[0] for name in k8s.training_pods()] == [theirs.label]
    assert other.worker_report(theirs)
    other.close()


def test_a_kill_for_memory_is_named(rig):
    rig.run.write(
        "worker/runner_worker/worker/runtime/node.py", STAND_IN.replace("    seen =", "    b'x' * 2**30; seen =")
    )
    use_site(rig, memory_gb_per_proc=0.1)
    ended = job_exit(rig, rig.submit({}, {}, nodes=1))
    assert ended.cause == "out_of_memory"
    assert "Raise site.k8s.memory_gb_per_proc" in ended.detail


def test_a_suspended_job_is_queued_and_runs_when_its_queue_admits_it(rig, k8s):
    """Kueue's part is played by hand: it suspends a Job that bears its label, and later lets it go."""
    use_site(rig, queue="my-team")
    rig.keep_jobs_running()
    job = rig.submit()
    rig.wait_for_state(job, "running")
    assert len(k8s.items("jobs", "--selector=kueue.x-k8s.io/queue-name=my-team")) == 1
    k8s.kubectl("patch", "job", job.label, "--patch", json.dumps({"spec": {"suspend": True}}))
    assert wait_for_detail(rig, job, "suspended").state == "queued"
    eventually(lambda: rig.launcher.poll() and not k8s.items("pods", "--selector=qualify/role=training"))
    rig.let_jobs_finish()
    k8s.kubectl("patch", "job", job.label, "--patch", json.dumps({"spec": {"suspend": False}}))
    assert job_exit(rig, job).cause == "finished"


def test_a_token_from_a_secret_reaches_the_pod_and_no_log_and_large_files_travel_whole(rig, k8s, tmp_path):
    k8s.kubectl("create", "secret", "generic", "hub", "--from-literal=token=hf_from_the_cluster")
    copies = "    print(os.environ['HF_TOKEN']); __import__('shutil').copy('/qualify/models/m/big', 'inputs'); seen ="
    rig.run.write("worker/runner_worker/worker/runtime/node.py", STAND_IN.replace("    seen =", copies))
    rig.run.write("inputs/other", "")
    (tmp_path / "m").mkdir()
    (tmp_path / "blob").write_bytes(big := random.Random(0).randbytes(20_000_003))
    (tmp_path / "m/big").symlink_to(tmp_path / "blob")
    use_site(rig, secrets={"HF_TOKEN": "hub/token"}, keep_models=True)
    mounts = [Mount(source=str(tmp_path / "m"), target="/qualify/models/m")]
    job = rig.submit(nodes=1, container=rig.container.model_copy(update={"mounts": mounts}))
    assert job_exit(rig, job).cause == "finished"
    assert (job.folder / "turn-1.node-0.log").read_text() == "*" * len("hf_from_the_cluster") + "\n"
    assert (rig.run.path / "inputs/big").read_bytes() == big
    rig.close()
    k8s.kubectl("delete", "secret", "hub")
    (k8s.claim / "qualify-models/m/big").unlink()
    (k8s.claim / "qualify-models/m").rmdir()
    (k8s.claim / "qualify-models").rmdir()


def test_a_lost_node_is_named_and_its_pod_is_not_left_behind(rig, k8s):
    use_site(rig, tolerations=[{"key": "node.kubernetes.io/unreachable", "operator": "Exists"} | AT_ONCE])
    rig.keep_jobs_running()
    job = rig.submit()
    rig.worker_report(job, node=1)
    (lost,) = {pod["spec"]["nodeName"] for pod in k8s.items("pods", "--selector=qualify/role=courier")}
    k8s.do("kill-node", lost)
    try:
        inspector = rig.launcher = rig.new_launcher()
        inspector.adopt([Job.read(job.folder)], watched=False)
        ended = job_exit(rig, job)
        assert ended.cause == "node_failure", ended
        assert f"on {lost}" in ended.detail, ended
        rig.close()
        assert k8s.items("pods") == []
    finally:
        k8s.do("start-node", lost)


def test_the_nightly_cron_job_is_accepted_at_the_restricted_level(k8s):
    command = ("apply", "--dry-run=server", "--warnings-as-errors", f"--filename={ROOT}/k8s/nightly.yaml")
    assert "cronjob.batch/qualify-latest created" in k8s.kubectl(*command)


def test_a_server_that_is_down_is_named_and_never_reads_as_the_end_of_a_job(rig, k8s, monkeypatch):
    monkeypatch.setattr(api, "PATIENCE_S", 1)
    rig.keep_jobs_running()
    job = rig.submit(nodes=1)
    rig.wait_for_state(job, "running")
    k8s.do("kill-api")
    try:
        assert wait_for_detail(rig, job, "does not answer").state == "running"
        later = rig.submit(nodes=1)
        assert rig.launcher.poll()[later.name].state == "held"
        rig.let_jobs_finish()
    finally:
        k8s.do("start-api")
    monkeypatch.setattr(api, "PATIENCE_S", 30)
    assert [job_exit(rig, submitted).cause for submitted in (job, later)] == ["finished", "finished"]
    assert rig.worker_report(job)


def test_looking_at_a_run_from_elsewhere_starts_no_pod_of_its_choosing(rig, k8s):
    job = rig.submit(nodes=1)
    eventually(lambda: [item for item in k8s.items("jobs") if "completionTime" in item["status"]])
    location = json.loads((rig.run.path / "cluster.json").read_text())
    rig.run.write("cluster.json", json.dumps(location | {"python": "planted"}))
    with JobInspector(rig.run) as inspector:
        assert inspector.live() == {}
    assert "submitted from elsewhere" in inspector.job_statuses[job.name].detail
    assert "planted" not in json.dumps(k8s.items("jobs"))

    rig.run.write("cluster.json", json.dumps(location | {"site": location["site"] | {"time_limit": 7}}))
    with JobInspector(rig.run, trusting=True) as inspector:
        assert inspector.live() == {}
        assert inspector.job_statuses[job.name].job_exit.cause == "finished"
    assert not (rig.run.path / "cluster.json").exists()


@pytest.fixture
def nodes_have(k8s):
    """Replaces the nodes' made-up NVIDIA GPUs with another resource."""
    changed = {}

    def patch(resources):
        for node in ("n1", "n2"):
            status = json.dumps({"status": {"capacity": resources, "allocatable": resources}})
            k8s.kubectl("patch", "node", node, "--subresource=status", f"--patch={status}")

    def replace_with(resource):
        changed[resource] = "0"
        patch({"nvidia.com/gpu": "0", resource: "2"})

    yield replace_with
    patch(changed | {"nvidia.com/gpu": "2"})


def test_amd_gpus_are_found_and_asked_for(rig, k8s, nodes_have):
    nodes_have("amd.com/gpu")
    assert rig.launcher.gpus() == 2
    rig.keep_jobs_running()
    job = rig.submit(device="cuda")
    rig.launcher.check([job])
    rig.worker_report(job, node=1)
    pods = k8s.items("pods", "--selector=qualify/role=training")
    assert [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods] == [{"amd.com/gpu": "1"}] * 2


@pytest.mark.parametrize(
    "resource",
    ["gpu.intel.com/i915", "habana.ai/gaudi", "google.com/tpu", "aws.amazon.com/neuron", "huawei.com/Ascend910"],
)
def test_nodes_with_only_another_accelerator_are_not_taken_for_cpu_nodes(cli, nodes_have, resource):
    nodes_have(resource)
    status, _, err = cli("plan", "+sweep=hpz", "launcher=k8s")
    assert status == 2
    assert resource in err
    assert "device=cpu" in err
    assert cli("plan", "+sweep=hpz", "launcher=k8s", "device=cpu", "site.containers.base=127.0.0.1/base:1")[0] == 0


def test_gpus_that_the_site_does_not_ask_for_are_not_passed_over(cli, nodes_have):
    nodes_have("amd.com/gpu")
    status, _, err = cli("plan", "+sweep=hpz", "launcher=k8s", "site.k8s.gpu_resource=nvidia.com/gpu")
    assert status == 2
    assert "amd.com/gpu" in err
    assert "site.k8s.gpu_resource" in err


def test_gpus_behind_a_taint_are_not_passed_over(cli, k8s):
    k8s.kubectl("taint", "nodes", "n1", "n2", "pool=gpu:NoSchedule")
    try:
        status, _, err = cli("plan", "+sweep=hpz", "launcher=k8s")
    finally:
        k8s.kubectl("taint", "nodes", "n1", "n2", "pool-")
    assert status == 2
    assert "site.k8s.tolerations" in err

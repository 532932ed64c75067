"""Jobs under a stand-in for Kueue, on a real Kubernetes."""

import json
import time

import pytest

from runner.config.site import Site
from runner.launch.k8s.launcher import KubernetesLauncher
from tests.support.kueue_stand_in import FLAVOR, Kueue
from tests.support.labs import ONE_HPZ_CELL, causes
from tests.support.launcher_rig import AWKWARD, rig_in_pods
from tests.support.real_runs import eventually, qualify, verb

pytestmark = [pytest.mark.cluster, pytest.mark.k8s]
READY_WITHIN_S = 15


@pytest.fixture
def kueue(k8s):
    with Kueue(k8s, "my-team", READY_WITHIN_S) as kueue:
        yield kueue


@pytest.fixture
def rig(request, tmp_path, kueue):
    rig = rig_in_pods(request, tmp_path / "run")
    rig.launcher = KubernetesLauncher(Site(k8s={"cpus_per_proc": 0.25, "queue": "my-team"}))
    yield rig
    rig.close()


@pytest.fixture
def other_image(rig, containers):
    """The same image by its tag, which the launcher cannot know to be the same."""
    return rig.container.model_copy(update={"image": containers.base})


def test_a_job_whose_first_step_outlasts_the_timeout_is_not_evicted(rig, kueue, other_image):
    rig.keep_jobs_running()
    job = rig.submit({"EXIT": "3"}, {}, {}, containers=[rig.container, rig.container, other_image])
    behind = rig.submit(nodes=1, after=[job.name])
    rig.worker_report(job)
    time.sleep(READY_WITHIN_S + 3)
    assert kueue.evicted == []
    rig.let_jobs_finish()
    assert rig.wait_for_state(behind, "ended").job_exit.cause == "finished"
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    reports = [*(rig.worker_report(job, step, node=1) for step in (1, 2, 3)), rig.worker_report(behind)]
    began = [report["began"] for report in reports]
    assert began == sorted(began)
    assert kueue.admitted == [job.label, behind.label]
    assert kueue.evicted == []


def test_steps_that_share_a_container_get_their_own_variables_however_long_the_job(rig):
    texts = [f"{step}{AWKWARD}{'x' * 50_000}" for step in (1, 2, 3)]  # together, more than one argument may hold
    job = rig.submit(*({"TEXT": text} for text in texts), nodes=1)
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    assert [rig.worker_report(job, step)["env"]["TEXT"] for step in (1, 2, 3)] == texts


def test_a_job_whose_pod_is_not_ready_is_evicted_and_runs_when_it_is_admitted_again(rig, kueue, k8s):
    rig.wait_for_state(rig.submit(nodes=1), "ended")  # so that the transfer pod has its node
    k8s.kubectl("cordon", "n2")
    try:
        job = rig.submit({}, {})
        eventually(lambda: rig.launcher.poll() and kueue.evicted, seconds=60)
    finally:
        k8s.kubectl("uncordon", "n2")
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    assert kueue.admitted == [job.label]


def test_a_timed_job_waits_for_the_node_of_its_first_image(rig, kueue, k8s, other_image):
    rig.keep_jobs_running()
    job = rig.submit({}, {}, nodes=1, timed=True, containers=[rig.container, other_image])
    rig.worker_report(job)
    (node,) = [node for node in ("n1", "n2") if k8s.training_pods(node)]
    k8s.kubectl("cordon", node)
    try:
        rig.let_jobs_finish()
        eventually(lambda: "cannot be scheduled yet" in rig.launcher.poll()[job.name].detail, seconds=30)
    finally:
        k8s.kubectl("uncordon", node)
    assert rig.wait_for_state(job, "ended").job_exit.cause == "finished"
    assert kueue.jobs[job.label]["spec"]["template"]["spec"]["nodeSelector"] == FLAVOR


def test_a_part_that_fails_ends_its_job_and_the_next_job_runs(rig, kueue, k8s, other_image):
    rig.keep_jobs_running()
    job = rig.submit({}, {}, nodes=1, containers=[rig.container, other_image])
    behind = rig.submit(nodes=1, after=[job.name])
    rig.worker_report(job)
    k8s.kubectl("delete", "pod", *k8s.training_pods(), "--grace-period=1")
    assert rig.wait_for_state(job, "ended").job_exit.cause == "cancelled"
    rig.let_jobs_finish()
    assert rig.wait_for_state(behind, "ended").job_exit.cause == "finished"
    assert kueue.admitted == [behind.label]


def test_a_detached_run_in_two_images_goes_through_the_queue_to_its_verdict(pod_images, k8s, kueue, tmp_path):
    kueue.timeout_s = 240  # the nodes may have to pull the images
    arguments = (*ONE_HPZ_CELL, *k8s.site["runs"])
    arguments += (f"baseline.image={pod_images[0]}", f"candidate.image={pod_images[1]}", "site.k8s.queue=my-team")
    out = tmp_path / "run"
    detached = qualify(out, *arguments, "matrix.driver=engine", "--detach")
    assert detached.status == 3, detached.stderr
    jobs = lambda: k8s.items("jobs", "--selector=qualify/role=training")  # noqa: E731
    eventually(lambda: time.sleep(2) or all("completionTime" in job["status"] for job in jobs()), seconds=900)
    assert len(jobs()) > len(list(out.glob("jobs/*/job.json")))
    status, output = verb("status", out)
    assert status == 1, output
    assert set(causes(out)) == {"finished"}, output
    assert [cell["outcome"] for cell in json.loads((out / "verdict.json").read_text())["cells"]] == ["regression"]
    assert kueue.evicted == []

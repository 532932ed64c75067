"""Creates and deletes what a run has on a cluster. `cluster.json` says where that is, while anything is there."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import time
from pathlib import Path

from runner.config.k8s_site import Kubernetes
from runner.config.record import Record
from runner.errors import UsageError
from runner.launch.jobs import Job
from runner.launch.k8s import api, helper_jobs, manifests, pods
from runner.launch.k8s.errors import ClusterError, UnavailableError
from runner.launch.k8s.helper_jobs import HelperJob
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.mirror import Mirror
from runner.launch.k8s.tracker import ClusterSnapshot
from runner.launch.k8s.transfer_client import TransferClient
from runner.protocol.files import write_atomically
from runner.protocol.version import FORMAT
from runner.stacks import cache
from runner.store import formats
from runner.store.folder import CLUSTER_FILE

MANIFEST = "manifest.yaml"  # in a job's folder, once it has been submitted
_GONE_WITHIN_S = pods.GRACE_S + 20
_RELEASER_WAIT_S = 30
_log = logging.getLogger(__name__)


class RunLocation(Record):
    """The content of cluster.json: which cluster holds a run, and how to start its helper pods."""

    format: int = FORMAT
    run: str
    site: Kubernetes  # with its context and namespace filled in, since the kubeconfig's may change
    claim_uid: str  # since clusters' contexts often have the same name
    image: str  # of the helper jobs
    python: str

    @property
    def place(self) -> str:
        """The location, in words for a message."""
        return f"the namespace {self.site.namespace} of {self.site.context or 'its own cluster'}, on {self.site.claim}"

    @classmethod
    def for_job(cls, job: Job, site: Kubernetes) -> RunLocation:
        """Work out where a job is about to be submitted."""
        server = api.for_site(site)
        container = job.job_steps[0].container
        assert container is not None
        return cls(
            run=manifests.run_of(job),
            site=site.model_copy(update={"context": server.context, "namespace": server.namespace}),
            claim_uid=_claim_uid(site),
            image=site.helper_image or container.image,
            python="python3" if site.helper_image else container.python or "python3",
        )

    @classmethod
    def read(cls, root: Path) -> RunLocation | None:
        """Load a run's cluster.json, or None if it has none. Raises UsageError if it is damaged."""
        try:
            return cls.model_validate(formats.load(root / CLUSTER_FILE))
        except FileNotFoundError:
            return None
        except ValueError:
            raise UsageError(
                f"{root / CLUSTER_FILE} is damaged. Restore it, or delete it to give its jobs up."
            ) from None

    def is_trusted(self) -> bool:
        """Tell whether this user has approved exactly this cluster.json.

        It names an image and a command for our pods to run, so one that merely came in a run folder is not trusted.
        """
        return self._trust_marker.exists()

    def trust(self) -> None:
        """Record in the user's cache that this cluster.json is approved."""
        self._trust_marker.parent.mkdir(parents=True, exist_ok=True)
        self._trust_marker.touch()

    @property
    def _trust_marker(self) -> Path:
        return cache.root() / "trusted" / hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class RunResources:
    """A run's Jobs, Services, Secrets and files on the cluster."""

    def __init__(self, root: Path, location: RunLocation) -> None:
        self.location = location
        self.api = api.for_site(location.site)
        self._root = root
        self._site = location.site
        self._is_right_cluster = False
        self._transfer = TransferClient(self.api, location.site, location.run, location.image, location.python)
        self._mirror = Mirror(self._transfer, root, location.run, location.site.keep_models)

    def snapshot(self) -> ClusterSnapshot:
        """Fetch the run's training Jobs and their pods."""
        self._check_cluster()
        selector = gate.selector(self.location.run)
        return ClusterSnapshot(self.api, self.api.find("jobs", selector), self.api.find("pods", selector))

    def submit(self, job: Job) -> None:
        """Upload a job's files and create its objects. The Job of its name is last, so if that exists, all does."""
        self.location.trust()
        write_atomically(self._root / CLUSTER_FILE, self.location.model_dump_json(indent=1))
        self._mirror.send(job)
        service = manifests.service(job, self._site)
        owner = self.api.create("services", service) or self.api.get("services", job.label)
        if owner is None:
            raise UnavailableError(f"The Service {job.label} was deleted as it was made.")
        if secret := manifests.secret(job, self._site, os.environ):
            self.api.create("secrets", manifests.owned_by(secret, owner))
        for part in manifests.indexed_jobs(job, self._site, os.environ):
            self.api.create("jobs", manifests.owned_by(part, owner))
        write_atomically(job.folder / MANIFEST, f"# format {FORMAT}\n{manifests.text(job, self._site, os.environ)}")

    def fetch(self, job: Job, ended: bool) -> None:
        """Download what a job has written."""
        self._mirror.fetch(job, ended, redact=bool(self._site.secrets))

    def delete_job(self, label: str) -> None:
        """Delete a job's Jobs and Service, and with them its pods and Secret."""
        self._check_cluster()
        # Later parts go first, or deleting the part that they wait for would let them start.
        for part in reversed(gate.parts(label, self.api.find("jobs", f"{gate.JOB}={label}"))):
            self.api.delete("jobs", part["metadata"]["name"])
        self.api.delete("services", label)

    def wait_until_pods_gone(self, labels: str) -> None:
        """Wait for pods to go, and then force-delete the rest.

        A pod on a lost node would stay for ever, since only its kubelet can confirm its end.
        """
        deadline = time.monotonic() + _GONE_WITHIN_S
        while (remaining := self.api.find("pods", labels)) and time.monotonic() < deadline:
            time.sleep(0.3)
        for pod in remaining:
            self.api.delete("pods", pod["metadata"]["name"], at_once=True)

    def detach(self) -> None:
        """Leave the run to go on with no controller: stop the transfer pod, and start a job releaser if needed."""
        self._transfer.close()
        releasers = self.api.find("jobs", f"{gate.RUN}={self.location.run},{gate.ROLE}={gate.RELEASER_ROLE}")
        jobs_are_waiting = bool(gate.waiting(self.snapshot().jobs))
        has_live_releaser = any(gate.outcome(job) is None for job in releasers)
        if jobs_are_waiting and not has_live_releaser:
            self._start_releaser()

    def _start_releaser(self) -> None:
        releaser = HelperJob(self.api, self._site, self.location.run, gate.RELEASER_ROLE)
        python = self.location.python
        command = helper_jobs.with_source_unpacked(
            python, helper_jobs.module_command(python, "job_releaser", self.location.run)
        )
        account = {"serviceAccountName": self._site.steward_account, "automountServiceAccountToken": True}
        try:
            releaser.start(self.location.image, command, account, {"backoffLimit": 20})
            with contextlib.suppress(UnavailableError):  # it waits for room, or has found nothing left to do
                releaser.wait_for_pod("Running", _RELEASER_WAIT_S)
        except UsageError as error:
            releaser.delete()
            _log.warning(f"warning: jobs that wait for others will start only when `status` is run. {error}")

    def delete_everything(self) -> None:
        """Remove the run from the cluster and the claim. Every job exit must already be in the run's folder."""
        self._check_cluster()
        run = f"{gate.RUN}={self.location.run}"
        self._delete_all(f"{run},{gate.ROLE}!={gate.TRANSFER_ROLE}")
        try:
            self._mirror.remove()
        finally:
            self._transfer.close()
            self._delete_all(run)
        (self._root / CLUSTER_FILE).unlink(missing_ok=True)

    def _check_cluster(self) -> None:
        """In another cluster, every job would seem to have been deleted."""
        self._is_right_cluster = self._is_right_cluster or _claim_uid(self._site) == self.location.claim_uid
        if not self._is_right_cluster:
            raise ClusterError(
                f"This is not the cluster that holds the run, or its claim {self._site.claim} is gone. Set KUBECONFIG "
                f"as it was, or give the run's jobs up by deleting {self._root / CLUSTER_FILE}."
            )

    def _delete_all(self, labels: str) -> None:
        for kind in ("jobs", "services"):
            for item in self.api.find(kind, labels):
                self.api.delete(kind, item["metadata"]["name"])
        self.wait_until_pods_gone(labels)


def _claim_uid(site: Kubernetes) -> str:
    claim = api.for_site(site).get("persistentvolumeclaims", site.claim)
    return str(claim["metadata"]["uid"]) if claim else ""

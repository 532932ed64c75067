"""All that a run has on a cluster. `cluster.json` says where, for as long as anything is there."""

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
from runner.launch.k8s.in_pod.gate import K8sObject
from runner.launch.k8s.mirror import Mirror
from runner.launch.k8s.transfer_client import TransferClient
from runner.protocol.files import write_atomically
from runner.protocol.version import FORMAT
from runner.stacks import cache
from runner.store import formats
from runner.store.folder import CLUSTER_FILE

MANIFEST = "manifest.yaml"  # in a job's folder, once it has been submitted
_GONE_WITHIN_S = pods.GRACE_S + 20
_STEWARD_WAIT_S = 30
_log = logging.getLogger(__name__)


class RunLocation(Record):
    format: int = FORMAT
    run: str
    site: Kubernetes  # with its context and namespace filled in, since the kubeconfig's may change
    claim_uid: str  # since clusters' contexts often have the same name
    image: str  # of the errands
    python: str

    @property
    def place(self) -> str:
        return f"the namespace {self.site.namespace} of {self.site.context or 'its own cluster'}, on {self.site.claim}"

    @classmethod
    def of(cls, job: Job, site: Kubernetes) -> RunLocation:
        server, container = api.of(site), job.job_steps[0].container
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
        try:
            return cls.model_validate(formats.load(root / CLUSTER_FILE))
        except FileNotFoundError:
            return None
        except ValueError:
            raise UsageError(
                f"{root / CLUSTER_FILE} is damaged. Restore it, or delete it to give its jobs up."
            ) from None

    def is_trusted(self) -> bool:
        """It names an image and a command for our pods to run, so one that merely came in a folder is not."""
        return self._mark.exists()

    def trust(self) -> None:
        self._mark.parent.mkdir(parents=True, exist_ok=True)
        self._mark.touch()

    @property
    def _mark(self) -> Path:
        return cache.root() / "trusted" / hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class RunResources:
    def __init__(self, root: Path, address: RunLocation) -> None:
        self.address, self._root, self._site = address, root, address.site
        self.api, self._is_there = api.of(address.site), False
        self._transfer = TransferClient(self.api, address.site, address.run, address.image, address.python)
        self._mirror = Mirror(self._transfer, root, address.run, address.site.keep_models)

    def look(self) -> tuple[list[K8sObject], list[K8sObject]]:
        """The run's Jobs, and their pods."""
        self._check_cluster()
        chosen = gate.selector(self.address.run)
        return self.api.find("jobs", chosen), self.api.find("pods", chosen)

    def submit(self, job: Job) -> None:
        """The Job comes last, so where it exists all else does."""
        self.address.trust()
        write_atomically(self._root / CLUSTER_FILE, self.address.model_dump_json(indent=1))
        self._mirror.send(job)
        service = manifests.service(job, self._site)
        owner = self.api.create("services", service) or self.api.get("services", job.label)
        if owner is None:
            raise UnavailableError(f"The Service {job.label} was deleted as it was made.")
        if secret := manifests.secret(job, self._site, os.environ):
            self.api.create("secrets", manifests.owned_by(secret, owner))
        self.api.create("jobs", manifests.owned_by(manifests.indexed_job(job, self._site, os.environ), owner))
        write_atomically(job.folder / MANIFEST, f"# format {FORMAT}\n{manifests.text(job, self._site, os.environ)}")

    def fetch(self, job: Job, ended: bool) -> None:
        self._mirror.fetch(job, ended, redact=bool(self._site.secrets))

    def delete(self, label: str) -> None:
        self._check_cluster()
        self.api.delete("jobs", label)
        self.api.delete("services", label)

    def await_no_pod(self, labels: str) -> None:
        """A pod on a lost node would stay for ever, since only its kubelet can confirm its end."""
        deadline = time.monotonic() + _GONE_WITHIN_S
        while (left := self.api.find("pods", labels)) and time.monotonic() < deadline:
            time.sleep(0.3)
        for pod in left:
            self.api.delete("pods", pod["metadata"]["name"], at_once=True)

    def leave_for_now(self) -> None:
        """Jobs that still wait at their gates get a steward."""
        self._transfer.dismiss()
        stewards = self.api.find("jobs", f"{gate.RUN}={self.address.run},{gate.ROLE}=steward")
        if not any(map(gate.is_gated, self.look()[0])) or not all(map(gate.outcome, stewards)):
            return
        steward, python = HelperJob(self.api, self._site, self.address.run, "steward"), self.address.python
        command = helper_jobs.unpacking(python, helper_jobs.module(python, "job_releaser", self.address.run))
        account = {"serviceAccountName": self._site.steward_account, "automountServiceAccountToken": True}
        try:
            steward.start(self.address.image, command, account, {"backoffLimit": 20})
            with contextlib.suppress(UnavailableError):  # it waits for room, or has found nothing left to do
                steward.pod_once("Running", _STEWARD_WAIT_S)
        except UsageError as error:
            steward.end()
            _log.warning(f"warning: jobs that wait for others will start only when `status` is run. {error}")

    def leave_for_good(self) -> None:
        """Every job's ending must be in the run's folder."""
        self._check_cluster()
        run = f"{gate.RUN}={self.address.run}"
        self._delete_all(f"{run},{gate.ROLE}!=courier")
        try:
            self._mirror.remove()
        finally:
            self._transfer.dismiss()
            self._delete_all(run)
        (self._root / CLUSTER_FILE).unlink(missing_ok=True)

    def _check_cluster(self) -> None:
        """In another cluster, every job would seem to have been deleted."""
        self._is_there = self._is_there or _claim_uid(self._site) == self.address.claim_uid
        if not self._is_there:
            raise ClusterError(
                f"This is not the cluster that holds the run, or its claim {self._site.claim} is gone. Set KUBECONFIG "
                f"as it was, or give the run's jobs up by deleting {self._root / CLUSTER_FILE}."
            )

    def _delete_all(self, labels: str) -> None:
        for kind in ("jobs", "services"):
            for one in self.api.find(kind, labels):
                self.api.delete(kind, one["metadata"]["name"])
        self.await_no_pod(labels)


def _claim_uid(site: Kubernetes) -> str:
    claim = api.of(site).get("persistentvolumeclaims", site.claim)
    return str(claim["metadata"]["uid"]) if claim else ""

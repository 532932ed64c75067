"""One-pod Jobs that use no GPU and no queue: the transfer pod, the job releaser, and commands run in an image."""

from __future__ import annotations

import base64
import io
import logging
import time
import uuid
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.k8s_site import Kubernetes
from runner.errors import UsageError
from runner.launch import exit_diagnosis
from runner.launch.k8s import in_pod, pending_reasons, pods
from runner.launch.k8s.api import Api
from runner.launch.k8s.errors import ClusterError, UnavailableError
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.in_pod.gate import K8sObject

_ARCHIVE = "/tmp/helper.zip"
_UNPACK = (
    "import base64, os, pathlib, sys; "
    f"part = pathlib.Path('{_ARCHIVE}.part'); part.write_bytes(base64.b64decode(sys.argv[1])); "
    f"part.rename('{_ARCHIVE}'); os.execvp(sys.argv[2], sys.argv[2:])"
)
_RESOURCES = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
_POLL_S = 0.3
_WAIT_S = 1800.0  # a training image can take that long to pull
_QUIET_S = 10.0
_ROLE_DESCRIPTIONS = {gate.TRANSFER_ROLE: "transfer", gate.RELEASER_ROLE: "job releaser"}
_log = logging.getLogger(__name__)


def module_command(python: str, name: str, *arguments: str) -> list[str]:
    """Build the command that runs a module of in_pod/, in a pod that has unpacked the source."""
    return ["env", f"PYTHONPATH={_ARCHIVE}", python, "-S", "-m", f"{in_pod.__name__}.{name}", *arguments]


def with_source_unpacked(python: str, command: Sequence[str]) -> list[str]:
    """Wrap a pod's main command so that it first unpacks the source of in_pod/.

    The source travels in the manifest, because every other file needs the transfer pod, which itself needs the source.
    """
    root = Path(__file__).parents[3]
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for package in ("runner", "runner/protocol", "runner/launch", "runner/launch/k8s"):
            archive.writestr(f"{package}/__init__.py", "")
        for path in (root / "runner/protocol/redaction.py", *root.glob("runner/launch/k8s/in_pod/*.py")):
            archive.writestr(path.relative_to(root).as_posix(), path.read_bytes())
    return [python, "-I", "-c", _UNPACK, base64.b64encode(packed.getvalue()).decode(), *command]


def after_source_unpacked(command: Sequence[str]) -> list[str]:
    """Wrap an `exec` command so that it waits for the source. A pod counts as running just before it is there."""
    return ["sh", "-c", f'until test -e {_ARCHIVE}; do sleep 0.1; done; exec "$@"', "sh", *command]


def output_of(api: Api, site: Kubernetes, image: str, command: Sequence[str]) -> str:
    """Run a short command in an image on the cluster, and return its output."""
    helper = HelperJob(api, site, f"qualify-{uuid.uuid4().hex[:12]}", "inspection")
    try:
        helper.start(image, command, spec={"ttlSecondsAfterFinished": 60, "activeDeadlineSeconds": int(_WAIT_S)})
        return api.log(helper.wait_for_pod("Succeeded")).strip()
    finally:
        helper.delete()


class HelperJob:
    """A one-pod Job that helps a run. `role` is its label's value and its container's name."""

    def __init__(self, api: Api, site: Kubernetes, run: str, role: str) -> None:
        self._api = api
        self._site = site
        self._role = role
        self._description = _ROLE_DESCRIPTIONS.get(role, role)
        self._name = f"{run}-{role}-{uuid.uuid4().hex[:5]}"
        self._labels = pods.labels(run, role, self._name)

    def start(
        self,
        image: str,
        command: Sequence[str],
        pod: K8sObject | None = None,
        spec: K8sObject | None = None,
        **container_fields: Any,
    ) -> None:
        """Create the Job, which removes itself once it has ended. `pod` and `spec` add to the pod's and Job's specs."""
        container = pods.container(self._role, image, command, self._site, resources=_RESOURCES, **container_fields)
        options = {"ttlSecondsAfterFinished": 0} | (spec or {})
        self._api.create(
            "jobs", pods.job(self._labels, {"containers": [container], **(pod or {})}, self._site, **options)
        )

    def delete(self) -> None:
        """Delete the Job and its pod."""
        self._api.delete("jobs", self._name)

    def wait_for_pod(self, phase: str, busy_s: float = _WAIT_S) -> str:
        """Wait until the pod is in `phase`, and return its name. `busy_s` limits the wait for room on the cluster.

        Raises UsageError if the pod failed or can never start, and UnavailableError if a retry may work.
        """
        began = time.monotonic()
        first_seen_s: dict[str, float] = {}  # by kind of pending reason
        logged_detail = ""
        while True:
            job = self._api.get("jobs", self._name)
            all_pods = self._api.find("pods", f"{gate.JOB}={self._name}")
            live_pods = [pod for pod in all_pods if "deletionTimestamp" not in pod["metadata"]]
            for pod in live_pods:
                if pod["status"]["phase"] == phase:
                    return str(pod["metadata"]["name"])
            if job is None or gate.outcome(job) == "failed":
                raise self._failure(live_pods)

            waited_s = time.monotonic() - began
            warnings = self._api.find("events", fields="type=Warning")
            reason = pending_reasons.find(job, live_pods, warnings, self._site.autoscales)
            if reason and waited_s - first_seen_s.setdefault(reason.kind, waited_s) >= reason.patience_s:
                raise UsageError(f"A pod cannot start: {reason.detail}.")
            if job["spec"].get("suspend"):
                reason = pending_reasons.PendingReason(
                    "busy", "a queue has suspended it. Exempt Jobs that name no queue"
                )
            detail = reason.detail if reason else "its image is being pulled"
            limit_s = busy_s if reason and reason.kind == "busy" else _WAIT_S
            if waited_s > limit_s:
                raise UnavailableError(f"The {self._description} pod does not start: {detail}.")
            if waited_s > _QUIET_S and detail != logged_detail:
                _log.info(f"Waiting for the {self._description} pod: {detail}")
                logged_detail = detail
            time.sleep(_POLL_S if waited_s < _QUIET_S else 1.0)

    def _failure(self, live_pods: list[K8sObject]) -> ClusterError:
        for pod in live_pods:
            for container in pending_reasons.container_statuses(pod):
                if message := container["state"].get("terminated", {}).get("message"):
                    cause = exit_diagnosis.last_lines(message)
                    return ClusterError(f"The {self._description} pod failed in {container['image']}: {cause}")
        return UnavailableError(f"The {self._description} pod was ended from outside. Repeat the command.")

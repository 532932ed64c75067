"""Small one-pod Jobs that use no GPU and no queue: the courier, the steward, and a look inside an image."""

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

_ARCHIVE = "/tmp/errand.zip"
_UNPACK = (
    "import base64, os, pathlib, sys; "
    f"part = pathlib.Path('{_ARCHIVE}.part'); part.write_bytes(base64.b64decode(sys.argv[1])); "
    f"part.rename('{_ARCHIVE}'); os.execvp(sys.argv[2], sys.argv[2:])"
)
_RESOURCES = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}
_POLL_S = 0.3
_WAIT_S = 1800.0  # a training image can take that long to pull
_QUIET_S = 10.0
_log = logging.getLogger(__name__)


def module(python: str, name: str, *arguments: str) -> list[str]:
    """The command that runs a module of in_pod/, once the pod has unpacked them."""
    return ["env", f"PYTHONPATH={_ARCHIVE}", python, "-S", "-m", f"{in_pod.__name__}.{name}", *arguments]


def unpacking(python: str, command: Sequence[str]) -> list[str]:
    """The source travels in the manifest, since it is the courier that carries all else."""
    root, packed = Path(__file__).parents[3], io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for package in ("runner", "runner/protocol", "runner/launch", "runner/launch/k8s"):
            archive.writestr(f"{package}/__init__.py", "")
        for path in (root / "runner/protocol/redaction.py", *root.glob("runner/launch/k8s/in_pod/*.py")):
            archive.writestr(path.relative_to(root).as_posix(), path.read_bytes())
    return [python, "-I", "-c", _UNPACK, base64.b64encode(packed.getvalue()).decode(), *command]


def once_unpacked(command: Sequence[str]) -> list[str]:
    """A pod counts as running a moment before that."""
    return ["sh", "-c", f'until test -e {_ARCHIVE}; do sleep 0.1; done; exec "$@"', "sh", *command]


def output_of(api: Api, site: Kubernetes, image: str, command: Sequence[str]) -> str:
    helper = HelperJob(api, site, f"qualify-{uuid.uuid4().hex[:12]}", "inspection")
    try:
        helper.start(image, command, spec={"ttlSecondsAfterFinished": 60, "activeDeadlineSeconds": int(_WAIT_S)})
        return api.log(helper.pod_once("Succeeded")).strip()
    finally:
        helper.end()


class HelperJob:
    def __init__(self, api: Api, site: Kubernetes, run: str, role: str) -> None:
        self._api, self._site, self._role = api, site, role
        self._name = f"{run}-{role}-{uuid.uuid4().hex[:5]}"
        self._labels = pods.labels(run, role, self._name)

    def start(
        self,
        image: str,
        command: Sequence[str],
        pod: K8sObject | None = None,
        spec: K8sObject | None = None,
        **more: Any,
    ) -> None:
        """It removes itself once it has ended."""
        container = pods.container(self._role, image, command, self._site, resources=_RESOURCES, **more)
        options = {"ttlSecondsAfterFinished": 0} | (spec or {})
        self._api.create(
            "jobs", pods.job(self._labels, {"containers": [container], **(pod or {})}, self._site, **options)
        )

    def end(self) -> None:
        self._api.delete("jobs", self._name)

    def pod_once(self, phase: str, busy_s: float = _WAIT_S) -> str:
        """Its pod's name. `busy_s` limits the wait for room on the cluster."""
        began, since, told = time.monotonic(), dict[str, float](), ""
        while True:
            job, own = self._api.get("jobs", self._name), self._api.find("pods", f"{gate.JOB}={self._name}")
            own = [pod for pod in own if "deletionTimestamp" not in pod["metadata"]]
            if found := [pod["metadata"]["name"] for pod in own if pod["status"]["phase"] == phase]:
                return str(found[0])
            if job is None or gate.outcome(job) == "failed":
                raise self._failure(own)
            waited = time.monotonic() - began
            pending_reason = pending_reasons.find(
                job, own, self._api.find("events", fields="type=Warning"), self._site.autoscales
            )
            if pending_reason and waited - since.setdefault(pending_reason.kind, waited) >= pending_reason.patience_s:
                raise UsageError(f"A pod cannot start: {pending_reason.detail}.")
            if job["spec"].get("suspend"):
                pending_reason = pending_reasons.PendingReason(
                    "busy", "a queue has suspended it. Exempt Jobs that name no queue"
                )
            detail = pending_reason.detail if pending_reason else "its image is being pulled"
            if waited > (busy_s if pending_reason and pending_reason.kind == "busy" else _WAIT_S):
                raise UnavailableError(f"The {self._role} pod does not start: {detail}.")
            if waited > _QUIET_S and told != detail:
                _log.info(f"Waiting for the {self._role} pod: {(told := detail)}")
            time.sleep(_POLL_S if waited < _QUIET_S else 1.0)

    def _failure(self, own: list[K8sObject]) -> ClusterError:
        for pod in own:
            for one in pending_reasons.containers(pod):
                if said := one["state"].get("terminated", {}).get("message"):
                    return ClusterError(
                        f"The {self._role} pod failed in {one['image']}: {exit_diagnosis.last_lines(said)}"
                    )
        return UnavailableError(f"The {self._role} pod was ended from outside. Repeat the command.")

"""Keeps the claim's copy of a run in step with its folder: what a job needs goes up, and what it wrote comes down."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from runner.launch.jobs import WORKER_FOLDER, Job
from runner.launch.k8s import manifests
from runner.launch.k8s.in_pod import transfer_protocol
from runner.launch.k8s.transfer_client import TransferClient
from runner.plan.sizes import GIB
from runner.protocol.files import has_entry
from runner.protocol.input_facts import FACTS_FILE
from runner.protocol.layout import RESULT_FILE
from runner.stacks.images import in_pods

_INPUTS = "inputs"
_COMPLETION_MARKERS = (RESULT_FILE, FACTS_FILE)  # each says that its folder is whole, so it travels last
_CONTROLLER_FILES = ("job.json", "ending.json", "task.json", "manifest.yaml")
_GROWING_BYTES = 1 << 20  # a larger file waits until its attempt has ended
_LOGGED_BYTES = GIB / 10
_log = logging.getLogger(__name__)


class Mirror:
    """Copies a run's files between its folder and the volume claim."""

    def __init__(self, transfer: TransferClient, root: Path, run: str, keep_models: bool) -> None:
        self._transfer = transfer
        self._root = root
        self._run = run
        self._keep_models = keep_models
        self._remote_root = self._on_the_claim(in_pods.RUN)

    def send(self, job: Job) -> None:
        """Upload what a job needs. Only missing files are sent, so that nothing newer is overwritten."""
        containers = [job_step.container for job_step in job.job_steps if job_step.container]
        mounts = {mount.target: mount for container in containers for mount in container.mounts}
        trees = {self._remote_root / name: self._root / name for name in (WORKER_FOLDER, _INPUTS)}
        trees |= {self._on_the_claim(PurePosixPath(target)): Path(mount.source) for target, mount in mounts.items()}
        models = [
            self._on_the_claim(PurePosixPath(target))
            for target in mounts
            if in_pods.MODELS in PurePosixPath(target).parents
        ]
        files = {self._remote_root / job_step.step_file: self._root / job_step.step_file for job_step in job.job_steps}
        for remote, local in trees.items():
            if remote in models:  # the hub's cache holds links, and a checkpoint's subfolders are not the model
                files |= {remote / path.name: path.resolve() for path in local.iterdir() if path.is_file()}
            else:
                files |= {remote / name: local / name for name in transfer_protocol.scan(local, ["."])}
        present = self._transfer.scan(map(str, [*trees, self._remote_root / job.folder.relative_to(self._root)]))
        missing = {str(name): path for name, path in files.items() if str(name) not in present}
        missing |= {str(self._remote_root / folder.relative_to(self._root)): folder for folder in job.attempts()}
        if (size := sum(path.lstat().st_size for path in missing.values())) > _LOGGED_BYTES:
            _log.info(f"Copying {size / GIB:,.1f} GiB to the cluster")
        self._transfer.put((name, missing[name]) for name in _markers_last(missing))

    def fetch(self, job: Job, ended: bool, redact: bool) -> None:
        """Download what a job has written since the last fetch. `redact` first masks the site's secrets in its logs."""
        awaited = [folder for folder in job.attempts() if ended or not has_entry(folder, RESULT_FILE)]
        folders = [path.relative_to(self._root).as_posix() for path in (job.folder, *awaited)]
        if redact:
            self._transfer.redact(str(self._remote_root / folder) for folder in folders)
        if ended:
            folders.append(_INPUTS)
        listed = self._transfer.scan(str(self._remote_root / folder) for folder in folders)
        remote = {name.removeprefix(f"{self._remote_root}/"): size_and_mtime for name, size_and_mtime in listed.items()}
        local = transfer_protocol.scan(self._root, folders)
        ended_attempts = tuple(name.removesuffix(RESULT_FILE) for name in remote if name.endswith(f"/{RESULT_FILE}"))
        wanted = set()
        for name, (size, mtime) in remote.items():
            has_changed = [size, mtime] != local.get(name)
            is_due = ended or size <= _GROWING_BYTES or name.startswith(ended_attempts)
            if has_changed and is_due and _may_download(PurePosixPath(name), folders):
                wanted.add(str(self._remote_root / name))
        if wanted:
            self._transfer.get(_markers_last(wanted), lambda incoming: self._unpack(incoming, wanted))

    def remove(self) -> None:
        """Delete the run's folder on the claim."""
        self._transfer.remove(self._run)

    def _unpack(self, incoming: transfer_protocol.IncomingFile, wanted: Collection[str]) -> None:
        header, chunks = incoming
        name = header["name"].removeprefix(f"{self._remote_root}/")
        # A link could make `logs` show, or a later copy send, any file of this machine.
        harmless = "link" not in header or (name.startswith(f"{_INPUTS}/") and in_pods.is_under_models(header["link"]))
        if header["name"] in wanted and harmless:
            transfer_protocol.unpack(self._root, (header | {"name": name}, chunks))

    def _on_the_claim(self, in_a_pod: PurePosixPath) -> PurePosixPath:
        if self._keep_models and in_a_pod.is_relative_to(in_pods.MODELS):
            return manifests.KEPT_MODELS / in_a_pod.relative_to(in_pods.MODELS)
        return self._run / in_a_pod.relative_to(in_pods.ROOT)


def _may_download(name: PurePosixPath, folders: list[str]) -> bool:
    return name.name not in _CONTROLLER_FILES and not set(map(str, name.parents)).isdisjoint(folders)


def _markers_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.rpartition("/")[2] in _COMPLETION_MARKERS, name))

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
_WHOLE_WITH = (RESULT_FILE, FACTS_FILE)  # each says that its folder is whole, so it travels last
_THE_CONTROLLERS = ("job.json", "ending.json", "task.json", "manifest.yaml")
_GROWING_BYTES = 1 << 20  # a larger file waits until its attempt has ended
_WORTH_TELLING = GIB / 10
_log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, transfer: TransferClient, root: Path, run: str, keep_models: bool) -> None:
        self._transfer, self._root, self._run, self._keep_models = transfer, root, run, keep_models
        self._copy = self._on_the_claim(in_pods.RUN)

    def send(self, job: Job) -> None:
        """Only what is missing there, so that nothing newer is overwritten."""
        mounts = {
            one.target: one for job_step in job.job_steps if job_step.container for one in job_step.container.mounts
        }
        trees = {self._copy / name: self._root / name for name in (WORKER_FOLDER, _INPUTS)}
        trees |= {self._on_the_claim(PurePosixPath(target)): Path(one.source) for target, one in mounts.items()}
        models = [
            self._on_the_claim(PurePosixPath(one)) for one in mounts if in_pods.MODELS in PurePosixPath(one).parents
        ]
        files = {self._copy / job_step.step_file: self._root / job_step.step_file for job_step in job.job_steps}
        for there, here in trees.items():
            if there in models:  # the hub's cache holds links, and a checkpoint's subfolders are not the model
                files |= {there / path.name: path.resolve() for path in here.iterdir() if path.is_file()}
            else:
                files |= {there / name: here / name for name in transfer_protocol.scan(here, ["."])}
        present = self._transfer.scan(map(str, [*trees, self._copy / job.folder.relative_to(self._root)]))
        missing = {str(name): path for name, path in files.items() if str(name) not in present}
        missing |= {str(self._copy / folder.relative_to(self._root)): folder for folder in job.attempts()}
        if (size := sum(path.lstat().st_size for path in missing.values())) > _WORTH_TELLING:
            _log.info(f"Copying {size / GIB:,.1f} GiB to the cluster")
        self._transfer.put((name, missing[name]) for name in _in_order(missing))

    def fetch(self, job: Job, ended: bool, redact: bool) -> None:
        awaited = [folder for folder in job.attempts() if ended or not has_entry(folder, RESULT_FILE)]
        folders = [path.relative_to(self._root).as_posix() for path in (job.folder, *awaited)]
        if redact:
            self._transfer.redact(str(self._copy / folder) for folder in folders)
        folders += [_INPUTS] * ended
        listed = self._transfer.scan(str(self._copy / folder) for folder in folders)
        there = {name.removeprefix(f"{self._copy}/"): stamp for name, stamp in listed.items()}
        here = transfer_protocol.scan(self._root, folders)
        over = tuple(name.removesuffix(RESULT_FILE) for name in there if name.endswith(f"/{RESULT_FILE}"))
        wanted = {
            str(self._copy / name)
            for name, stamp in there.items()
            if stamp != here.get(name)
            and _may_come_down(PurePosixPath(name), folders)
            and (ended or stamp[0] <= _GROWING_BYTES or name.startswith(over))
        }
        if wanted:
            self._transfer.get(_in_order(wanted), lambda incoming: self._unpack(incoming, wanted))

    def remove(self) -> None:
        self._transfer.remove(self._run)

    def _unpack(self, incoming: transfer_protocol.IncomingFile, wanted: Collection[str]) -> None:
        label, chunks = incoming
        name = label["name"].removeprefix(f"{self._copy}/")
        # A link could make `logs` show, or a later copy send, any file of this machine.
        harmless = "link" not in label or (name.startswith(f"{_INPUTS}/") and in_pods.is_a_models(label["link"]))
        if label["name"] in wanted and harmless:
            transfer_protocol.unpack(self._root, (label | {"name": name}, chunks))

    def _on_the_claim(self, in_a_pod: PurePosixPath) -> PurePosixPath:
        if self._keep_models and in_a_pod.is_relative_to(in_pods.MODELS):
            return manifests.KEPT_MODELS / in_a_pod.relative_to(in_pods.MODELS)
        return self._run / in_a_pod.relative_to(in_pods.ROOT)


def _may_come_down(name: PurePosixPath, folders: list[str]) -> bool:
    return name.name not in _THE_CONTROLLERS and not set(map(str, name.parents)).isdisjoint(folders)


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.rpartition("/")[2] in _WHOLE_WITH, name))

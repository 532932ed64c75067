"""The command line that runs a program in an image, for each container runtime."""

from __future__ import annotations

import csv
import io
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Literal

from pydantic import Field

from runner.config.record import Record
from runner.config.site import Mount, Runtime
from runner.errors import UsageError
from runner.protocol.redaction import SECRET_NAME
from runner.stacks.images import node_devices

# These hand their own environment on to the container, where Docker, Podman and enroot take only what is named.
_INHERIT_ENVIRONMENT = ("apptainer", "singularity", "pyxis")
# What srun and those runtimes need themselves, by name and by prefix.
_TOOL_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "DBUS_SESSION_BUS_ADDRESS")
_TOOL_PREFIXES = ("SLURM_", "SRUN_", "XDG_", "APPTAINER", "SINGULARITY", "ENROOT_", "PYXIS_")
# Apptainer runs on the host's network and devices, which a site's modules tune through these.
_TUNING_PREFIXES = (
    *("NCCL_", "CUDA_", "NVIDIA_", "GLOO_", "UCX_", "FI_", "OMP_", "TORCH_", "PYTORCH_"),
    *("RCCL_", "ROCR_", "HIP_", "HSA_"),
)


class Container(Record):
    """An image, with the runtime, mounts and options to run it with."""

    runtime: Runtime | Literal["enroot", "pod"]  # enroot is what pyxis wraps, for use outside a job
    image: str  # in the form that the runtime takes
    mounts: list[Mount] = Field(default_factory=list)
    options: list[str] = Field(default_factory=list)
    python: str | None = None  # for a pod, whose mounts are copies: an interpreter that needs none of them
    unpacked: str | None = None  # for enroot outside a job, where it cannot mount the image: a folder with its files

    def with_mounts(self, folders: Iterable[object]) -> Container:
        """Return a copy that also mounts these folders, each at its own path."""
        mounts = {str(folder): Mount(source=str(folder), target=str(folder)) for folder in folders}
        mounts |= {mount.target: mount for mount in self.mounts if mount.target not in mounts}
        return self.model_copy(update={"mounts": [mounts[target] for target in sorted(mounts)]})

    def outside_a_job(self) -> Container:
        """Return a copy that runs without srun: pyxis becomes plain enroot."""
        return self.model_copy(update={"runtime": "enroot", "options": []}) if self.runtime == "pyxis" else self


def prefix(container: Container, workdir: str = "/", names: Sequence[str] = (), gpus: bool = False) -> list[str]:
    """Build the words that go before a program to run it in a container. For pyxis, they are options of srun.

    The variables in `names` are taken from the environment, so that no value shows in a list of processes.
    """
    add_devices = [sys.executable, "-I", "-S", node_devices.__file__] if gpus else []
    if container.runtime in ("apptainer", "singularity"):
        return [*add_devices, *_apptainer_prefix(container, workdir)]
    if container.runtime in ("docker", "podman"):
        return [*add_devices, *_docker_prefix(container, workdir, names)]
    if container.runtime == "enroot":
        return [*_enroot_settings(container, gpus), *add_devices, *_enroot_prefix(container, workdir, names)]
    return _pyxis_options(container, workdir, names)


def _apptainer_prefix(container: Container, workdir: str) -> list[str]:
    flags = ["--no-home", f"--pwd={workdir}"]
    flags += [_mount_flag(mount) for mount in container.mounts]
    return [container.runtime, "exec", *flags, *container.options, container.image]


def _docker_prefix(container: Container, workdir: str, names: Sequence[str]) -> list[str]:
    flags = ["--rm", "--interactive", "--entrypoint=", f"--workdir={workdir}"]
    flags += [f"--{namespace}=host" for namespace in ("network", "ipc", "pid", "uts")]
    if container.runtime == "docker":  # rootless Podman already writes files as the user
        flags.append(f"--user={os.getuid()}:{os.getgid()}")
        flags += [f"--group-add={group}" for group in sorted(set(os.getgroups()) - {os.getgid()})]
    flags += [_mount_flag(mount) for mount in container.mounts]
    flags += [f"--env={name}" for name in names]
    return [container.runtime, "run", *flags, *container.options, container.image]


def _enroot_settings(container: Container, gpus: bool) -> list[str]:
    """These are for this one command. Exported from the shell, they would reach the jobs too."""
    variables = {} if gpus else node_devices.enroot_variables(on_gpus=False, inherited={})
    if container.unpacked:
        variables["ENROOT_DATA_PATH"] = str(PurePath(container.unpacked).parent)
    return ["env", *(f"{name}={value}" for name, value in variables.items())] if variables else []


def _enroot_prefix(container: Container, workdir: str, names: Sequence[str]) -> list[str]:
    flags = []
    for mount in container.mounts:
        read_only = ",ro" if mount.read_only else ""
        flags.append(f"--mount={_enroot_mount(mount)}:none:x-create=auto,rbind{read_only}")
    flags += [f"--env={name}" for name in names]
    root = PurePath(container.unpacked).name if container.unpacked else container.image
    return ["enroot", "start", *flags, *container.options, root, "env", f"--chdir={workdir}"]


def _pyxis_options(container: Container, workdir: str, names: Sequence[str]) -> list[str]:
    flags = [f"--container-image={container.image}", f"--container-workdir={workdir}"]
    flags += ["--no-container-mount-home", "--no-container-entrypoint"]
    mounts = [_enroot_mount(mount) + (":ro" if mount.read_only else "") for mount in container.mounts]
    if mounts:
        flags.append(f"--container-mounts={','.join(mounts)}")
    if names:
        flags.append(f"--container-env={','.join(names)}")
    return [*flags, *container.options]


def environment(container: Container | None, inherited: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """The environment to start the runtime in, so that of the user's variables only `names` reach the container."""
    if container is None or container.runtime not in _INHERIT_ENVIRONMENT:
        return dict(inherited)
    tuning = () if container.runtime == "pyxis" else _TUNING_PREFIXES
    return {
        name: value
        for name, value in inherited.items()
        if name in names or _is_tool_variable(name) or (name.startswith(tuning) and not SECRET_NAME.search(name))
    }


def exported_to_pyxis(inherited: Collection[str], names: Sequence[str]) -> list[str]:
    """List the variables for srun's --export: `names`, and those that enroot needs. Slurm adds its own."""
    settings = [name for name in inherited if name.startswith(("ENROOT_", "PYXIS_")) and _is_tool_variable(name)]
    folders = ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    return list(dict.fromkeys([*names, "PATH", "HOME", "USER", *folders, *sorted(settings)]))


def _is_tool_variable(name: str) -> bool:
    is_secret = SECRET_NAME.search(name) or name == "SLURM_JWT"
    return not is_secret and (name in _TOOL_VARIABLES or name.startswith(_TOOL_PREFIXES))


def _mount_flag(mount: Mount) -> str:
    """Docker, Podman and Apptainer read --mount as a line of CSV, which lets a path hold a comma or a colon."""
    line = io.StringIO()
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    if mount.read_only:
        fields.append("readonly")
    csv.writer(line, lineterminator="").writerow(fields)
    return f"--mount={line.getvalue()}"


def _enroot_mount(mount: Mount) -> str:
    for path in (mount.source, mount.target):
        if set(path) & set(",: \t\n"):
            raise UsageError(f"enroot cannot mount {path}, which has a comma, a colon or a space. Use another path.")
    return f"{mount.source}:{mount.target}"

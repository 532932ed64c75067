"""The command line that runs a program in an image, for each container runtime. Pure."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from pydantic import Field

from runner.config.record import Record
from runner.config.site import Mount, Runtime
from runner.errors import UsageError
from runner.protocol.redaction import SECRET_NAME

# These hand their own environment on to the container, where Docker, Podman and enroot take only what is named.
_PASS_ALL = ("apptainer", "singularity", "pyxis")
# What srun and those runtimes need themselves, by name and by prefix.
_OF_THE_TOOLS = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "DBUS_SESSION_BUS_ADDRESS")
_PREFIXES_OF_THE_TOOLS = ("SLURM_", "SRUN_", "XDG_", "APPTAINER", "SINGULARITY", "ENROOT_", "PYXIS_")
# Apptainer runs on the host's network and devices, which a site's modules tune through these.
_PREFIXES_OF_TUNING = ("NCCL_", "CUDA_", "NVIDIA_", "GLOO_", "UCX_", "FI_", "OMP_", "TORCH_", "PYTORCH_")


class Container(Record):
    runtime: Runtime | Literal["enroot", "pod"]  # enroot is what pyxis wraps, for use outside a job
    image: str  # in the form that the runtime takes
    mounts: list[Mount] = Field(default_factory=list)
    options: list[str] = Field(default_factory=list)
    python: str | None = None  # for a pod, whose mounts are copies: an interpreter that needs none of them

    def seeing(self, folders: Iterable[object]) -> Container:
        """With these folders mounted at their own paths."""
        mounts = {str(one): Mount(source=str(one), target=str(one)) for one in folders}
        mounts |= {mount.target: mount for mount in self.mounts if mount.target not in mounts}
        return self.model_copy(update={"mounts": [mounts[target] for target in sorted(mounts)]})

    def outside_a_job(self) -> Container:
        return self.model_copy(update={"runtime": "enroot", "options": []}) if self.runtime == "pyxis" else self


def prefix(container: Container, workdir: str = "/", names: Sequence[str] = (), gpus: bool = False) -> list[str]:
    """What goes before the program; for pyxis, these are options of srun.

    The variables in `names` are taken from the environment, so that no value shows in a list of processes.
    """
    runtime, mounts = container.runtime, container.mounts
    if runtime in ("apptainer", "singularity"):
        flags = ["exec", "--no-home", f"--pwd={workdir}", *(["--nv"] if gpus else []), *map(_mount_flag, mounts)]
    elif runtime in ("docker", "podman"):
        flags = ["run", "--rm", "--interactive", "--entrypoint=", f"--workdir={workdir}"]
        flags += [f"--{namespace}=host" for namespace in ("network", "ipc", "pid", "uts")]
        if runtime == "docker":  # rootless Podman already writes files as the user
            flags += [f"--user={os.getuid()}:{os.getgid()}", *(["--gpus=all"] if gpus else [])]
        elif gpus:
            flags += ["--device=nvidia.com/gpu=all"]
        flags += [*map(_mount_flag, mounts), *(f"--env={name}" for name in names)]
    elif runtime == "enroot":
        flags = ["start", *(f"--mount={_pair(one)}:none:x-create=auto,rbind{',ro' * one.read_only}" for one in mounts)]
        flags += [f"--env={name}" for name in names]
        return [runtime, *flags, *container.options, container.image, "env", f"--chdir={workdir}"]
    else:
        flags = [f"--container-image={container.image}", f"--container-workdir={workdir}"]
        flags += ["--no-container-mount-home", "--no-container-entrypoint"]
        flags += [f"--container-mounts={','.join(_pair(one) + ':ro' * one.read_only for one in mounts)}"] * bool(mounts)
        return [*flags, *([f"--container-env={','.join(names)}"] if names else []), *container.options]
    return [runtime, *flags, *container.options, container.image]


def environment(container: Container | None, inherited: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """The environment to start the runtime in, so that of the user's variables only `names` reach the container."""
    if container is None or container.runtime not in _PASS_ALL:
        return dict(inherited)
    tuning = () if container.runtime == "pyxis" else _PREFIXES_OF_TUNING
    return {
        name: value
        for name, value in inherited.items()
        if name in names or _is_of_the_tools(name) or (name.startswith(tuning) and not SECRET_NAME.search(name))
    }


def exported_to_pyxis(inherited: Collection[str], names: Sequence[str]) -> list[str]:
    """For srun's --export, which adds Slurm's own. enroot finds its settings and folders by the last few."""
    settings = [name for name in inherited if name.startswith(("ENROOT_", "PYXIS_")) and _is_of_the_tools(name)]
    folders = ("XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME")
    return list(dict.fromkeys([*names, "PATH", "HOME", "USER", *folders, *sorted(settings)]))


def _is_of_the_tools(name: str) -> bool:
    is_secret = SECRET_NAME.search(name) or name == "SLURM_JWT"
    return not is_secret and (name in _OF_THE_TOOLS or name.startswith(_PREFIXES_OF_THE_TOOLS))


def _mount_flag(mount: Mount) -> str:
    """All four read it as a line of CSV, which lets a path hold a comma or a colon."""
    line = io.StringIO()
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}", *(["readonly"] * mount.read_only)]
    csv.writer(line, lineterminator="").writerow(fields)
    return f"--mount={line.getvalue()}"


def _pair(mount: Mount) -> str:
    for path in (mount.source, mount.target):
        if set(path) & set(",: \t\n"):
            raise UsageError(f"enroot cannot mount {path}, which has a comma, a colon or a space. Use another path.")
    return f"{mount.source}:{mount.target}"

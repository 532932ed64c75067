"""Starts a container with the GPUs and RDMA devices of the node that it runs on.

    python node_devices.py RUNTIME VERB ARGUMENT...

Only the node knows what it has, and which of it a job may use. So each node runs this file, which adds options after
the verb and then becomes the runtime. It imports only the standard library.
"""

from __future__ import annotations

import errno
import os
import re
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

DEV = Path("/dev")


def has_amd_gpus() -> bool:
    """Tell whether this node's GPUs are AMD's. Beside NVIDIA's, one is taken to be the CPU's own graphics."""
    return (DEV / "kfd").exists() and not any(DEV.glob("nvidia[0-9]*"))


def enroot_variables(on_gpus: bool, inherited: Mapping[str, str]) -> dict[str, str]:
    """Choose the variables of enroot's NVIDIA hook, which override the image's.

    CUDA images turn the hook on, and it fails on a node without NVIDIA's driver. Most other images leave it off.
    """
    if not on_gpus or has_amd_gpus():
        return {"NVIDIA_VISIBLE_DEVICES": "void"}
    chosen = inherited.get("NVIDIA_VISIBLE_DEVICES", "")
    return {
        "NVIDIA_VISIBLE_DEVICES": "all" if chosen in ("", "void", "none") else chosen,
        "NVIDIA_DRIVER_CAPABILITIES": inherited.get("NVIDIA_DRIVER_CAPABILITIES", "compute,utility"),
    }


def with_devices(command: list[str], inherited: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return a runtime's command with this node's device options, and the variables to add to its environment."""
    runtime, verb, *arguments = command
    if runtime == "enroot":  # which mounts all of /dev
        return command, enroot_variables(True, inherited)
    if runtime in ("apptainer", "singularity"):  # which do too
        return [runtime, verb, "--rocm" if has_amd_gpus() else "--nv", *arguments], {}
    variables = {} if has_amd_gpus() else _nvidia_selection(runtime, inherited)
    return [runtime, verb, *_engine_options(runtime, arguments), *arguments], variables


def _engine_options(engine: str, arguments: list[str]) -> list[str]:
    rdma_devices = sorted(path for path in DEV.glob("infiniband/*") if not path.is_dir())
    if has_amd_gpus():
        # ROCm numbers the GPUs that it can open, so with only the job's they have the numbers that Slurm gave them.
        devices = [DEV / "kfd", *filter(_is_allocated, sorted(DEV.glob("dri/renderD*"))), *rdma_devices]
        options = ["--env=ROCR_VISIBLE_DEVICES"]
    else:
        devices = rdma_devices
        options = ["--gpus=all" if engine == "docker" else "--device=nvidia.com/gpu=all"]
    options += [f"--device={device}" for device in devices]
    # Podman inherits the limit that `main` sets. The option would make it drop the site's other default limits.
    if rdma_devices and engine == "docker":
        limit = _lockable_bytes()
        options.append(f"--ulimit=memlock={limit}:{limit}")

    # A device is often open only to its group, such as render, and a container's user has none of the host's groups.
    groups = sorted({device.stat().st_gid for device in devices} - {0})
    if engine == "docker":
        options += [f"--group-add={group}" for group in groups]
    elif groups and not any(word.startswith("--group-add") for word in arguments):  # Podman refuses both together
        options.append("--group-add=keep-groups")
    return options


def _lockable_bytes() -> int:
    """Return the most that the job may lock for RDMA. To ask for more would fail an engine that is not root."""
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]


def _is_allocated(device: Path) -> bool:
    """Tell whether the job's control group allows a device. Its refusal is EPERM, where a file's mode gives EACCES."""
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError as error:
        return error.errno != errno.EPERM
    return True


def _nvidia_selection(engine: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Name a Slurm step's GPUs by UUID.

    Slurm numbers them within the job's control group. Docker's containers run outside it, and Podman's do under
    systemd, where the same numbers would be another job's GPUs.
    """
    numbers = inherited.get("CUDA_VISIBLE_DEVICES", "")
    if "SLURM_STEP_GPUS" not in inherited or not re.fullmatch(r"[\d,]+", numbers):
        return {}
    query = ["nvidia-smi", f"--id={numbers}", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        result = subprocess.run(query, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"{engine} cannot be told which GPUs are this job's. Make nvidia-smi work on the nodes ({error})")
    return {"CUDA_VISIBLE_DEVICES": ",".join(result.stdout.split())}


def main() -> None:
    """Replace this process with the runtime."""
    command, variables = with_devices(sys.argv[1:], os.environ)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (_lockable_bytes(), _lockable_bytes()))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the runtime would inherit that
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on this node's PATH. Install it, or load it with site.slurm.modules.")


if __name__ == "__main__":
    main()

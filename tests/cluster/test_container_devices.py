"""Real container runtimes on a node with made-up AMD GPUs and RDMA devices, which exist only in a mount namespace."""

import resource
import subprocess

import pytest

from runner.config.site import Containers
from runner.stacks.images import runtimes
from runner.stacks.images.provider import Images

pytestmark = pytest.mark.cluster
DEVICES = ["/dev/kfd", "/dev/dri/renderD128", "/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm"]
RENDER_GROUP = 4321
# Lays a copy of /dev with those devices over /dev. Each is really /dev/null.
ADD_DEVICES = f"""
mount -t tmpfs -o mode=755 tmpfs "$0"
cp -ax /dev/. "$0"
mount --bind /dev/shm "$0/shm"
mount --bind /dev/pts "$0/pts"
mkdir -p "$0/dri" "$0/infiniband"
for device in {" ".join(DEVICES)}; do
  mknod -m 660 "$0${{device#/dev}}" c 1 3
  chgrp {RENDER_GROUP} "$0${{device#/dev}}"
done
mount --rbind "$0" /dev
mount --make-rprivate /dev
"""
REPORT = f"set -e; for device in {' '.join(DEVICES)}; do test -c $device; echo >$device; done; ulimit -l"


def run_on_that_node(runtime, containers, tmp_path, options=()):
    images = Images(Containers(runtime=runtime, convert_options=["--mksquashfs-args=-comp lz4"], options=list(options)))
    command = [*runtimes.prefix(images.container(images.pin(containers.base)), gpus=True), "sh", "-c", REPORT]
    enter = ["unshare", "--mount"]
    clean_up = ""
    if runtime == "docker":  # its daemon has a mount namespace of its own, and must see the devices too
        enter = ["nsenter", "--mount", f"--target={(containers.folder / 'docker.pid').read_text().strip()}"]
        clean_up = "trap 'umount --lazy /dev' EXIT"
    script = f'{ADD_DEVICES}\n{clean_up}\nulimit -S -l 64\n"$@"'
    return subprocess.run([*enter, "sh", "-ec", script, tmp_path, *command], capture_output=True, text=True)


@pytest.mark.parametrize(("engine", "options"), [("podman", []), ("docker", ["--user=65534:65534"])])
def test_an_engine_hands_on_the_devices_and_lifts_the_limit_on_locked_memory(containers, tmp_path, engine, options):
    result = run_on_that_node(engine, containers, tmp_path, options)
    assert result.returncode == 0, result.stderr
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    assert result.stdout.strip() == ("unlimited" if limit == resource.RLIM_INFINITY else str(limit // 1024))


def test_apptainer_looks_for_rocm_and_not_for_nvidias_driver(containers, tmp_path, monkeypatch):
    monkeypatch.setenv("APPTAINER_DEBUG", "true")
    result = run_on_that_node("apptainer", containers, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Using rocm GPU setup" in result.stderr

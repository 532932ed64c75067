"""The options and variables that give a container a node's devices, on made-up nodes."""

import errno
import os
import resource

import pytest

from runner.stacks.images import node_devices

NVIDIA = ("nvidia0",)
AMD = ("kfd", "dri/renderD128", "dri/renderD129")
IN_A_STEP = {"SLURM_STEP_GPUS": "6,7", "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(node_devices, "DEV", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))

    def with_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()

    return with_files


def options(runtime):
    command, _ = node_devices.with_devices([runtime, "VERB", "IMAGE"], {})
    return [word.replace(str(node_devices.DEV), "/dev") for word in command[2:-1] if "--group-add" not in word]


@pytest.mark.parametrize(
    ("runtime", "files", "expected"),
    [
        ("docker", NVIDIA, ["--gpus=all"]),
        ("docker", NVIDIA + AMD, ["--gpus=all"]),
        ("podman", NVIDIA, ["--device=nvidia.com/gpu=all"]),
        ("podman", AMD[:2], ["--env=ROCR_VISIBLE_DEVICES", "--device=/dev/kfd", "--device=/dev/dri/renderD128"]),
        ("apptainer", NVIDIA, ["--nv"]),
        ("singularity", AMD, ["--rocm"]),
    ],
)
def test_a_container_gets_the_gpus_that_its_node_has(node, runtime, files, expected):
    node(*files)
    assert options(runtime) == expected


def test_rdma_devices_come_with_the_jobs_own_limit_on_locked_memory(node, monkeypatch):
    node(*NVIDIA, "infiniband/uverbs0", "infiniband/by-path/link")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, resource.RLIM_INFINITY))
    assert options("docker") == ["--gpus=all", "--device=/dev/infiniband/uverbs0", "--ulimit=memlock=-1:-1"]


def test_an_amd_gpu_of_another_job_stays_out(node, monkeypatch):
    node(*AMD)
    real_open = os.open

    def open_in_a_control_group(path, flags):
        if path.name == "renderD128":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real_open(path, flags)

    with monkeypatch.context() as patched:
        patched.setattr(os, "open", open_in_a_control_group)
        assert options("docker")[1:] == ["--device=/dev/kfd", "--device=/dev/dri/renderD129"]


def test_a_step_whose_gpus_cannot_be_named_does_not_guess(node):
    node(*NVIDIA)
    with pytest.raises(SystemExit, match="Make nvidia-smi work on the nodes"):
        node_devices.with_devices(["podman", "run"], IN_A_STEP)


@pytest.mark.parametrize(("files", "devices"), [(NVIDIA, "all"), (AMD, "void")])
def test_enroots_nvidia_hook_runs_only_for_nvidias_gpus(node, files, devices):
    node(*files)
    assert node_devices.with_devices(["enroot", "start"], {})[1]["NVIDIA_VISIBLE_DEVICES"] == devices

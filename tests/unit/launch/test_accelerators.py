"""Finding accelerators, in a made-up /dev and /sys that are laid out as their drivers lay them out."""

import pytest

from runner.launch.local import gpus
from runner.launch.local.launcher import LocalLauncher


@pytest.fixture
def machine(tmp_path, monkeypatch):
    root = tmp_path / "root"
    monkeypatch.setattr(gpus, "ROOT", root)
    monkeypatch.setenv("PATH", str(root))  # so that there is no nvidia-smi
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    def add(path, text=""):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)

    add.root = root
    return add


def with_amd_gpus(machine, count, usable):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    machine("dev/kfd")
    machine(f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0\n")
    for index in range(count):
        machine(f"{nodes}/{index + 1}/properties", f"simd_count 1216\ndrm_render_minor {128 + index}\n")
        machine(f"{nodes}/{index + 1}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {192 * 2**30}\n")
    for index in range(usable):
        machine(f"dev/dri/renderD{128 + index}")


def with_an_intel_card(machine, address):
    machine("dev/dri/renderD128")
    machine(f"sys/devices/{address}/vendor", "0x8086\n")
    (machine.root / "sys/class/drm/renderD128").mkdir(parents=True)
    (machine.root / "sys/class/drm/renderD128/device").symlink_to(machine.root / "sys/devices" / address)


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({}, ["0", "1", "2"]),
        ({"HIP_VISIBLE_DEVICES": "2,0", "CUDA_VISIBLE_DEVICES": "1"}, ["2", "0"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"ROCR_VISIBLE_DEVICES": "1,2"}, ["0", "1"]),
    ],
)
def test_amds_gpus_are_found_and_numbered_as_torch_does(machine, monkeypatch, variables, visible):
    with_amd_gpus(machine, count=4, usable=3)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus.visible() == visible
    assert gpus.memory_gib() == 192


def test_a_machine_with_amds_gpus_is_planned_on_them(cli, machine):
    with_amd_gpus(machine, count=2, usable=2)
    assert "on cuda" in cli("plan", "matrix.zero_stage=2")[1]


@pytest.mark.parametrize(
    ("file", "name"),
    [("dev/accel0", "TPU"), ("dev/neuron0", "Trainium"), ("dev/davinci0", "Ascend"), (None, "Intel GPU")],
)
def test_an_accelerator_that_cannot_be_used_is_an_error_unless_the_cpu_is_asked_for(cli, machine, file, name):
    if file:
        machine(file)
    else:
        with_an_intel_card(machine, "0000:3a:00.0")
    status, _, said = cli("plan", "matrix.zero_stage=2")
    assert status == 2
    assert name in said
    assert "add device=cpu" in said
    assert cli("plan", "matrix.zero_stage=2", "device=cpu")[0] == 0


def test_a_laptops_integrated_graphics_is_no_accelerator(machine):
    with_an_intel_card(machine, "0000:00:02.0")
    assert LocalLauncher().gpus() == 0

"""Settings with a fixed set of choices take them in any case."""

import operator

import pytest

from runner.errors import UsageError
from runner.plan import request


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("device", "CPU"),
        ("site.device", "Cpu"),
        ("isolation", "SPAWN"),
        ("reference", "Process"),
        ("launcher.name", "Local"),
        ("site.containers.runtime", "None"),
        ("site.containers.builder", "Docker"),
        ("site.k8s.user", "Assigned"),
    ],
)
def test_case_does_not_matter_on_the_command_line(key, typed):
    settings = request.read(["+sweep=hpz", f"{key}={typed}"]).settings
    assert operator.attrgetter(key)(settings) == typed.lower()


def test_case_does_not_matter_in_the_name_of_a_launcher():
    assert request.read(["+sweep=hpz", "launcher=Slurm"]).settings.launcher.name == "slurm"


def test_case_does_not_matter_in_files(config_dir):
    folder = config_dir(site__mine="device: CPU", sweep__mine="device: CPU\ncommand: {run: python job.py, per: Node}")
    assert request.read(["+sweep=hpz", "site=mine"], [folder], gpus=8).plan.device == "cpu"
    assert request.read(["+sweep=mine"], [folder], gpus=8).plan.device == "cpu"


def test_an_unknown_choice_still_gets_the_list():
    with pytest.raises(UsageError, match="Choose from: auto, cpu, cuda"):
        request.read(["+sweep=hpz", "device=TPU"])

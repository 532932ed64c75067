import pytest

from runner.cli.main import main
from tests.support.real_runs import end_controllers

pytest_plugins = ["tests.support.labs", "tests.support.k8s_lab", "tests.support.light_runs"]


def pytest_collection_modifyitems(items):
    """Kubernetes comes last, so that its idle daemons take no time from Slurm's tests."""
    items.sort(key=lambda item: item.get_closest_marker("k8s") is not None)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    end_controllers()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a verb in this process, in an empty folder, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return status, captured.out, captured.err

    return call


@pytest.fixture
def config_dir(tmp_path):
    def write(**files):
        for name, text in files.items():
            path = tmp_path / "my conf" / f"{name.replace('__', '/')}.yaml"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "my conf"

    return write

"""Requirements files, and the default versions that move to suit them."""

import pytest

from runner.stacks import pip_settings, resolve
from tests.support.package_index import wheel
from tests.support.stack_builds import DEFAULTS, build, read_specs


def test_a_requirements_file_replaces_the_defaults_that_it_names_and_a_pin_replaces_it(tmp_path):
    (tmp_path / "extra").mkdir()
    wheel(tmp_path / "extra", "private", "0.1")
    file = tmp_path / "requirements.txt"
    file.write_bytes(f"# mine\r\n-f {tmp_path / 'extra'}\r\nengine==1.2\r\nhelper<2\r\nprivate\r\n".encode("utf-16"))
    baseline, candidate = build(f"baseline.requirements={file}", "candidate.engine=1.0")
    assert baseline.stack.versions == {"engine": "1.2", "helper": "1.0", "private": "0.1", "torch": "2.0+cpu"}
    assert baseline.stack.differences(candidate.stack) == {"engine": ("1.2", "1.0")}


@pytest.fixture
def requirements(tmp_path, index):
    """Writes a requirements file. The old `tuner` takes any engine, and the newer ones refuse the default."""
    wheel(index, "tuner", "0.8", "engine", "torch")
    wheel(index, "tuner", "0.9", "engine>=1.2,<1.5", "torch")
    wheel(index, "tuner", "1.0", "engine>=1.2", "torch")
    wheel(index, "kernels", "1.0", "torch")
    wheel(index, "kernels", "2.0", "torch>=2.1")

    def write(text, role="baseline"):
        (tmp_path / f"{role}.txt").write_text(text)
        return f"{role}.requirements={tmp_path / f'{role}.txt'}"

    return write


@pytest.mark.parametrize(("line", "tuner", "engine"), [("tuner", "1.0", "1.10"), ("tuner>=0.5,<1", "0.9", "1.2")])
def test_a_default_moves_so_that_an_unpinned_package_is_the_newest(requirements, line, tuner, engine):
    (ready,) = build(requirements(line))
    assert ready.stack.versions["tuner"] == tuner
    assert ready.stack.versions["torch"] == "2.0+cpu"
    assert ready.stack.warnings == [
        f"engine==1.0 of the default stack cannot be installed beside the named pins, so it is engine=={engine}."
    ]


def test_a_candidates_own_requirements_get_the_newest_too(requirements):
    _, candidate = build(requirements("tuner", "candidate"))
    assert candidate.stack.versions["tuner"] == "1.0"


def test_the_default_torch_moves_where_the_users_package_demands_another(requirements):
    for argument in (requirements("kernels"), "baseline.kernels=2.0"):
        (ready,) = build(argument)
        assert ready.stack.versions == {"engine": "1.0", "helper": "2.0", "kernels": "2.0", "torch": "2.1"}
        assert "torch==2.0 of the default stack" in ready.stack.warnings[0]


def test_the_default_torch_stays_where_an_older_dependency_suits_it(requirements, index):
    wheel(index, "suite", "1.0", "kernels", "engine>1")
    (ready,) = build(requirements("suite"))
    assert ready.stack.versions["torch"] == "2.0+cpu"


def test_torch_index_gives_its_build_of_a_torch_that_moved(requirements, tmp_path):
    (tmp_path / "other").mkdir()
    for version in ("2.0+abc", "2.1+abc"):
        wheel(tmp_path / "other", "torch", version)
    baseline, candidate = build(requirements("kernels"), f"candidate.torch_index={tmp_path / 'other'}")
    assert baseline.stack.differences(candidate.stack) == {"torch": ("2.1", "2.1+abc")}


@pytest.mark.parametrize("tuner", ["0.8", "1.0"])
def test_a_candidate_keeps_a_default_where_the_baseline_moved_it(requirements, tuner):
    baseline, candidate = build(requirements("tuner<1"), f"candidate.tuner={tuner}")
    assert baseline.stack.differences(candidate.stack) == {"tuner": ("0.9", tuner)}


def test_a_resolved_stack_tells_which_packages_its_requirements_list(requirements):
    (spec,) = read_specs(requirements("Tuner>=0.9\nhelper"))
    assert resolve.resolve(spec, DEFAULTS, pip_settings.read(), None).listed == {"tuner", "helper"}

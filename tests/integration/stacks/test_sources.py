"""Pins that name a git branch, a checkout or a wheel."""

import shutil

from runner.stacks import cache, prepare
from tests.support.package_index import checkout, commit, git, wheel
from tests.support.stack_builds import build, read_specs, value


def test_a_git_branch_is_recorded_as_its_commit(tmp_path):
    repository = checkout(tmp_path / "repo", "MARK = 'one'")
    pin = f"baseline.engine=git+{repository.as_uri()}@main"
    (first,) = build(pin)
    head = commit(repository, "MARK = 'two'")
    (second,) = build(pin)
    assert value(first, "MARK") == "one"
    assert value(second, "MARK") == "two"
    assert second.stack.lock.install["engine"].endswith(f"@{head}")


def test_a_checkout_is_rebuilt_when_edited_and_never_written_to(tmp_path):
    repository = checkout(tmp_path / "my, repo", "MARK = 'one'")
    (first,), (unchanged,) = build(f"baseline.engine={repository}"), build(f"baseline.engine={repository}")
    (repository / "code.txt").write_text("MARK = 'edited'")
    (edited,) = build(f"baseline.engine={repository}")
    assert first.environment == unchanged.environment
    assert value(first, "MARK") == "one"
    assert value(edited, "MARK") == "edited"
    assert git(repository, "status", "--porcelain", "--ignored") == "M code.txt"


def test_a_stored_lock_is_built_again_after_the_cache_is_deleted(tmp_path):
    pin = f"baseline.engine={checkout(tmp_path / 'repo', 'MARK = 1')}"
    (first,) = build(pin)
    shutil.rmtree(cache.root())
    assert value(prepare.from_locks(read_specs(pin), [first.stack], say=print)[0], "MARK") == "1"


def test_a_wheel_counts_by_its_content(tmp_path):
    marks = []
    for mark in ("one", "two"):
        path = wheel(tmp_path, "engine", "1.0", code=f"MARK = {mark!r}")
        marks.append(value(build(f"candidate.engine={path}")[1], "MARK"))
    assert marks == ["one", "two"]


def test_an_editable_path_in_a_requirements_file_is_built_like_a_checkout(tmp_path):
    repository = checkout(tmp_path / "repo", "MARK = 'one'")
    (repository / "pyproject.toml").write_text(
        (repository / "pyproject.toml").read_text() + '\n[project]\nname = "engine"\nversion = "9.0"'
    )
    (tmp_path / "requirements.txt").write_text(f"-e {repository}")
    assert value(build(f"baseline.requirements={tmp_path / 'requirements.txt'}")[0], "MARK") == "one"

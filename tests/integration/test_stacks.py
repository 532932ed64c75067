import base64
import functools
import http.server
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from runner.errors import UsageError
from runner.plan import overrides, sides
from runner.stacks import cache, interpreter, pip_settings, prepare, resolve, specs
from runner.stacks.installer import Installer
from runner.worker.errors import UnusableError
from runner.worker.runtime import version_check
from tests.support.package_index import checkout, commit, git, simple_index, wheel

DEFAULTS = {"torch": "2.0", "engine": "1.0"}
THIS_PYTHON = f"py3{sys.version_info.minor}-none-any"


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    folder.mkdir()
    for version in ("2.0", "2.0+cpu", "2.1"):
        wheel(folder, "torch", version)
    for version in ("1.0", "2.0", "3.0"):
        wheel(folder, "helper", version)
    wheel(folder, "engine", "1.0", "torch", "helper<3")
    wheel(folder, "engine", "1.2", "torch", "helper")
    wheel(folder, "engine", "1.10", "torch", "helper>=3")
    wheel(folder, "trainer", "1.0", "engine<1.1")
    wheel(folder, "rival", "1.0", "helper<2")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    (tmp_path / "a, b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a, b"))
    variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder}
    for name, value in {**variables, "QUALIFY_CACHE": tmp_path / "the cache", "UV_CACHE_DIR": tmp_path / "uv"}.items():
        monkeypatch.setenv(name, str(value))
    return folder


def read_specs(*arguments):
    return specs.read(sides.parse(**overrides.split(arguments).sides))


def build(*arguments, allow_same=False):
    return prepare.from_pins(read_specs(*arguments), DEFAULTS, allow_same, say=lambda message: None)


def value(ready, expression, module="engine"):
    command = [ready.environment.python, "-I", "-c", f"import {module}; print({module}.{expression})"]
    environment = os.environ | ready.environment.variables
    return subprocess.run(
        [*command[:1], "-B", *command[1:]], env=environment, capture_output=True, text=True
    ).stdout.strip()


def test_the_default_stack_takes_the_build_of_torch_that_pip_would():
    (ready,) = build()
    assert ready.stack.versions == {"engine": "1.0", "helper": "2.0", "torch": "2.0+cpu"}
    assert value(ready, "VERSION", "torch") == "2.0+cpu"


def test_the_candidate_keeps_every_version_that_it_need_not_change():
    baseline, kept, moved = (ready.stack for ready in build("candidate.engine=1.2,1.10"))
    assert baseline.differences(kept) == {"engine": ("1.0", "1.2")}
    assert baseline.differences(moved) == {"engine": ("1.0", "1.10"), "helper": ("2.0", "3.0")}


def test_a_named_pin_overrides_a_dependant_with_a_warning():
    baseline, candidate = build("baseline.trainer=1.0", "candidate.engine=1.2")
    assert baseline.stack.warnings == []
    assert value(candidate, "VERSION") == "1.2"
    assert candidate.stack.warnings == ["trainer 1.0 asks for engine<1.1, and gets 1.2."]


def test_an_override_that_leaves_the_stack_unable_to_import_is_refused(index):
    wheel(index, "engine", "1.3", "helper>=2", code="import helper\nif helper.VERSION < '2': raise ImportError('old')")
    with pytest.raises(UsageError, match=r"cannot be installed together.*asks for helper>=2.*ImportError: old"):
        build("baseline.engine=1.3", "baseline.helper=1.0")


def test_latest_is_resolved_once_and_a_stored_lock_keeps_it(index):
    first = build("candidate.engine=latest")
    wheel(index, "engine", "1.11", "torch")
    again = prepare.from_locks(read_specs("candidate.engine=latest"), [ready.stack for ready in first], say=print)
    assert value(again[1], "VERSION") == "1.10"
    assert value(build("candidate.engine=latest")[1], "VERSION") == "1.11"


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


def test_a_default_torch_that_does_not_exist_is_refused():
    with pytest.raises(UsageError, match=r"stack\.torch=2\.05 does not exist"):
        prepare.from_pins(read_specs(), DEFAULTS | {"torch": "2.05"}, False, say=print)


@pytest.mark.parametrize("tuner", ["0.8", "1.0"])
def test_a_candidate_keeps_a_default_where_the_baseline_moved_it(requirements, tuner):
    baseline, candidate = build(requirements("tuner<1"), f"candidate.tuner={tuner}")
    assert baseline.stack.differences(candidate.stack) == {"tuner": ("0.9", tuner)}


def test_a_resolved_stack_tells_which_packages_its_requirements_list(requirements):
    (spec,) = read_specs(requirements("Tuner>=0.9\nhelper"))
    assert resolve.resolve(spec, DEFAULTS, pip_settings.read(), None).listed == {"tuner", "helper"}


def use_indexes(monkeypatch, main, *extra):
    monkeypatch.delenv("PIP_NO_INDEX")
    monkeypatch.setenv("PIP_INDEX_URL", main)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", " ".join(extra))


@pytest.mark.parametrize("best", range(3))
def test_a_stack_gets_the_best_wheel_whichever_index_has_it(tmp_path, monkeypatch, best):
    tags = ["py38-none-any", "py39-none-any"]
    tags.insert(best, THIS_PYTHON)
    use_indexes(monkeypatch, *(simple_index(tmp_path / tag, "pools", "1.0", tag) for tag in tags))
    (ready,) = build("baseline.pools=1.0")
    assert value(ready, "TAG", "pools") == THIS_PYTHON
    assert ready.stack.lock.install["pools"] == "==1.0"
    assert not list(ready.environment.python.parents[1].rglob("direct_url.json"))


class BehindALogin(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:planted').decode()}":
            return self.send_error(401)
        return super().send_head()


def test_the_best_wheel_comes_from_an_index_behind_a_login_and_no_lock_holds_it(tmp_path, monkeypatch):
    simple_index(tmp_path / "private", "pools", "1.0", THIS_PYTHON)
    handler = functools.partial(BehindALogin, directory=tmp_path / "private")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        older = simple_index(tmp_path / "older", "pools", "1.0", "py38-none-any")
        use_indexes(monkeypatch, f"http://me:planted@127.0.0.1:{server.server_port}/", older)
        try:
            (ready,) = build("baseline.pools=1.0")
        finally:
            server.shutdown()
    assert value(ready, "TAG", "pools") == THIS_PYTHON
    assert "planted" not in ready.stack.model_dump_json()
    assert "127.0.0.1" not in ready.stack.model_dump_json()


def test_the_best_wheel_comes_from_an_index_that_is_named_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simple_index(tmp_path / "best", "pools", "1.0", THIS_PYTHON)
    use_indexes(monkeypatch, "./best", simple_index(tmp_path / "older", "pools", "1.0", "py38-none-any"))
    assert value(build("baseline.pools=1.0")[0], "TAG", "pools") == THIS_PYTHON


def test_a_wheel_on_one_index_wins_over_an_sdist_on_another(tmp_path, monkeypatch):
    (tmp_path / "sources/engine").mkdir(parents=True)
    with tarfile.open(tmp_path / "sources/engine/engine-9.0.tar.gz", "w:gz") as sdist:
        sdist.add(checkout(tmp_path / "repo", "TAG = 'built'"), "engine-9.0")
    (tmp_path / "sources/engine/index.html").write_text('<a href="engine-9.0.tar.gz">engine-9.0.tar.gz</a>')
    wheels = simple_index(tmp_path / "wheels", "engine", "9.0", "py3-none-any")
    use_indexes(monkeypatch, wheels, (tmp_path / "sources").as_uri())
    assert value(build("baseline.engine=9.0")[0], "TAG") == "py3-none-any"


def test_packages_staged_for_an_image_get_the_best_wheel_for_its_python(tmp_path, monkeypatch):
    newer = simple_index(tmp_path / "newer", "pools", "1.0", "py312-none-any", "py313-none-any")
    use_indexes(monkeypatch, newer, simple_index(tmp_path / "older", "pools", "1.0", "py310-none-any"))
    in_image = replace(interpreter.inspect(sys.executable), version="3.12.1")
    installer = Installer(pip_settings.read(), sys.executable).for_interpreter(in_image)
    installer.stage(tmp_path / "layer", "pools==1.0\n", in_image.version, tmp_path / "home")
    assert "py312-none-any" in next(tmp_path.glob("layer/**/pools/__init__.py")).read_text()


def test_an_editable_path_in_a_requirements_file_is_built_like_a_checkout(tmp_path):
    repository = checkout(tmp_path / "repo", "MARK = 'one'")
    (repository / "pyproject.toml").write_text(
        (repository / "pyproject.toml").read_text() + '\n[project]\nname = "engine"\nversion = "9.0"'
    )
    (tmp_path / "requirements.txt").write_text(f"-e {repository}")
    assert value(build(f"baseline.requirements={tmp_path / 'requirements.txt'}")[0], "MARK") == "one"


def test_pins_layer_over_an_interpreter_keep_its_torch_and_leave_it_unchanged(tmp_path, index):
    theirs = tmp_path / "their venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", theirs], check=True)
    owned = [
        wheel(tmp_path, "torch", "1.9a0+vendor"),
        wheel(tmp_path, "helper", "2.5"),
        wheel(tmp_path, "engine", "0.9"),
    ]
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "-p", theirs / "bin/python", *owned], check=True
    )
    before = sorted(theirs.rglob("*"))

    baseline, candidate = build(f"baseline.python={theirs}/bin/python", "candidate.engine=1.2")
    assert baseline.stack.lock.install == {}
    assert candidate.stack.lock.install == {"engine": "==1.2"}
    assert value(baseline, "VERSION") == "0.9"
    assert value(candidate, "VERSION") == "1.2"
    assert value(candidate, "VERSION", "torch") == "1.9a0+vendor"
    assert sorted(theirs.rglob("*")) == before


def test_torch_index_picks_that_build_of_the_same_version(tmp_path):
    (tmp_path / "other").mkdir()
    wheel(tmp_path / "other", "torch", "2.0+abc")
    baseline, candidate = build(f"candidate.torch_index={tmp_path / 'other'}")
    assert baseline.stack.differences(candidate.stack) == {"torch": ("2.0+cpu", "2.0+abc")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["candidate.engine=1.5"],
            "candidate.engine=1.5 does not exist on the package index. The nearest: 1.2 or 1.10",
        ),
        (["candidate.engin=1.0"], "Did you mean candidate.engine"),
        (["baseline.engine=1.10", "baseline.rival=1.0"], "engine=1.10 and baseline.rival=1.0 cannot be installed"),
        (["candidate.engine=1.0"], "allow_same=true"),
        (["candidate.engine=git+file:///nowhere@main"], "cannot be fetched or built"),
    ],
)
def test_pins_that_cannot_be_met_are_refused_before_anything_is_built(arguments, message):
    with pytest.raises(UsageError, match=message):
        build(*arguments)
    assert not (cache.root() / "environments").exists()


def test_a_candidate_may_equal_its_baseline_when_allowed_or_differ_only_in_a_variable():
    assert len(build("candidate.engine=1.0", allow_same=True)) == 2
    baseline, candidate = build("candidate.env.MY_TOKEN=planted")
    assert candidate.environment.variables["MY_TOKEN"] == "planted"
    assert "planted" not in candidate.stack.model_dump_json()
    assert list(baseline.stack.differences(candidate.stack)) == ["$MY_TOKEN"]


def test_pips_constraints_are_honoured_and_named_when_they_forbid_a_pin(tmp_path, monkeypatch):
    (tmp_path / "limits.txt").write_text("helper<2\ntorch<2.1")
    (tmp_path / "pip.conf").write_text(f"[install]\nconstraint = {tmp_path / 'limits.txt'}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    assert build()[0].stack.versions["helper"] == "1.0"
    with pytest.raises(UsageError, match=r"ruled out by pip's constraints in .*limits\.txt"):
        build("candidate.torch=2.1")


def test_pips_variables_win_over_its_files():
    settings = pip_settings.translate(
        ":env:.index-url='https://a.example/simple'\n"
        "global.index-url='https://b.example/simple'\n"
        "global.extra-index-url='\\nhttps://c.example\\nhttps://d.example'\n"
        "download.no-index='true'\n"
        "install.cert='/etc/ca.pem'\n"
    )
    assert settings.indexes == [
        "--index-url=https://a.example/simple",
        "--extra-index-url=https://c.example",
        "--extra-index-url=https://d.example",
    ]
    assert settings.environment == {"SSL_CERT_FILE": "/etc/ca.pem"}


def test_processes_that_fill_one_cache_entry_at_once_fill_it_once(tmp_path):
    script = (
        "import sys, time; from runner.stacks import cache\n"
        "def fill(folder): print('filled'); time.sleep(1); (folder / 'last').touch()\n"
        "assert (cache.ensure('things', 'key', fill) / 'last').exists()"
    )

    def fill(_):
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(fill, range(3))) == ["", "", "filled\n"]


def test_a_build_that_was_broken_off_is_begun_again():
    (first,) = build()
    folder = first.environment.python.parents[2]
    (folder / ".ready").unlink()
    next(folder.rglob("engine/__init__.py")).unlink()
    assert value(build()[0], "VERSION") == "1.0"


def test_the_worker_notices_another_version_or_a_copy_that_shadows_the_pinned_one(tmp_path, monkeypatch):
    (ready,) = build()
    monkeypatch.syspath_prepend(next(ready.environment.python.parents[1].glob("lib/*/site-packages")))
    version_check.check({"engine": "1.0"})
    with pytest.raises(UnusableError, match=r"engine 1\.2 is pinned, but the worker finds 1\.0"):
        version_check.check({"engine": "1.2"})
    (tmp_path / "work" / "engine").mkdir(parents=True)
    (tmp_path / "work" / "engine" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "work")
    with pytest.raises(UnusableError, match="finds another copy first"):
        version_check.check({"engine": "1.0"})

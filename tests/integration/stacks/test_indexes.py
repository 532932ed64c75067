"""pip's settings, and which index a package comes from."""

import base64
import functools
import http.server
import sys
import tarfile
import threading
from dataclasses import replace

import pytest

from runner.errors import UsageError
from runner.stacks import interpreter, pip_settings
from runner.stacks.installer import Installer, NetworkError
from tests.support.package_index import checkout, simple_index, wheel
from tests.support.stack_builds import build, value

THIS_PYTHON = f"py3{sys.version_info.minor}-none-any"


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


def test_torch_index_picks_that_build_of_the_same_version(tmp_path):
    (tmp_path / "other").mkdir()
    wheel(tmp_path / "other", "torch", "2.0+abc")
    baseline, candidate = build(f"candidate.torch_index={tmp_path / 'other'}")
    assert baseline.stack.differences(candidate.stack) == {"torch": ("2.0+cpu", "2.0+abc")}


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


@pytest.mark.parametrize("stale_listings", [1, 3])
def test_a_release_that_the_index_lists_only_at_times_is_asked_for_again(tmp_path, monkeypatch, stale_listings):
    old, new = (wheel(tmp_path, "pools", version).name for version in ("1.0", "2.0"))
    listings = [old] * stale_listings

    class WithAStaleServer(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.path == "/pools/":
                name = listings.pop() if listings else new
                (tmp_path / "listing.html").write_text(f'<a href="/{name}">{name}</a>')
                self.path = "/listing.html"
            del self.headers["If-Modified-Since"]
            return super().send_head()

    handler = functools.partial(WithAStaleServer, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_indexes(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        installer = Installer(pip_settings.read(), sys.executable)
        if stale_listings == 1:
            installer.create(tmp_path / "venv", "pools==2.0")
            assert list(tmp_path.glob("venv/lib/*/site-packages/pools-2.0.dist-info"))
        else:
            with pytest.raises(NetworkError, match="no longer lists"):
                installer.create(tmp_path / "venv", "pools==2.0")
        server.shutdown()
    assert listings == []

"""Stacks that are built stay usable when their index cannot be reached."""

import functools
import http.server
import sys
import tarfile
import threading

import pytest

from runner.errors import UsageError
from runner.stacks import pip_settings
from runner.stacks.installer import Installer
from tests.support.package_index import simple_index, wheel
from tests.support.stack_builds import build, value


def test_exact_pins_resolve_as_they_last_did_and_latest_never_does(tmp_path, monkeypatch):
    simple_index(tmp_path / "served", "pools", "1.0", "py3-none-any")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    for name, setting in {"UV_NO_CACHE": "1", "UV_HTTP_RETRIES": "0"}.items():
        monkeypatch.setenv(name, setting)
    monkeypatch.delenv("PIP_NO_INDEX")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/")
        try:
            (online,) = build("baseline.pools=1.0")
            build("baseline.pools=latest")
        finally:
            server.shutdown()

    (offline,) = build("baseline.pools=1.0")
    assert offline.stack.lock == online.stack.lock
    assert value(offline, "VERSION", "pools") == "1.0"
    assert "cannot be reached" in offline.stack.warnings[-1]
    for pins in (["baseline.pools=latest"], ["baseline.pools=1.0", "baseline.helper=1.0"]):
        with pytest.raises(UsageError, match=r"index cannot be reached.*`bundle`"):
            build(*pins)


def test_a_source_release_builds_with_a_real_backend_where_the_interpreter_has_another_version(tmp_path, index):
    code = "def prepare_metadata_for_build_wheel(folder, config_settings=None):\n"
    code += "    import pathlib; info = pathlib.Path(folder, 'source-1.0.dist-info'); info.mkdir()\n"
    code += "    (info / 'METADATA').write_text('Metadata-Version: 2.1\\nName: source\\nVersion: 1.0\\n')\n"
    code += "    return info.name\n"
    wheel(index, "backend", "1.0", code=code)
    (tmp_path / "source-1.0").mkdir()
    project = '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"'
    (tmp_path / "source-1.0/pyproject.toml").write_text(project)
    with tarfile.open(index / "source-1.0.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "source-1.0", "source-1.0")

    (tmp_path / "placeholders").mkdir()
    installer = Installer(pip_settings.read(), sys.executable).assuming_installed(
        {"backend": "2.0"}, tmp_path / "placeholders"
    )
    assert installer.resolve(["source"]).versions() == {"source": "1.0"}

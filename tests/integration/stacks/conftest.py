"""Every test here has an index of made-up packages, and an empty cache."""

import os
import tempfile

import pytest

from tests.support.package_index import wheel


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

"""Whole runs that take seconds: a shell command, on stacks of made-up packages. uv, git and the worker are real."""

import base64
import contextlib
import functools
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.package_index import wheel

LOSSES = """echo "{'step': 1, 'loss': 2.0001}"; echo "{'step': 2, 'loss': 1.5001}\""""


@pytest.fixture
def light(tmp_path, monkeypatch):
    """Gives the overrides that run a command there, once on each node."""
    (tmp_path / "wheels").mkdir()
    wheel(tmp_path / "wheels", "torch", "2.0")
    (tmp_path / "conf/stack").mkdir(parents=True)
    (tmp_path / "conf/stack/default.yaml").write_text('torch: "2.0"')
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    variables = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path / "wheels"}
    for name, value in {**variables, "QUALIFY_CACHE": tmp_path / "cache", "UV_CACHE_DIR": tmp_path / "uv"}.items():
        monkeypatch.setenv(name, str(value))
    usual = ("--config-dir", tmp_path / "conf", "command.per=node", "command.repeats=0", "candidate.env.NEW=1")
    return lambda before="true": (*usual, f"command={before}; {LOSSES}")


@contextlib.contextmanager
def served(folder, token):
    """Over HTTP on loopback, to those who have the token. Gives the URL with the token in it."""

    class Guarded(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(f'user:{token}'.encode()).decode()}":
                return super().send_head()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://user:{token}@127.0.0.1:{server.server_port}"
        server.shutdown()


def holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]

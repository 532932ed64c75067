"""Names of images, and asking a registry that wants a login. docker/lab.sh's registry wants none."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runner.errors import UsageError
from runner.stacks.images import reference, registry

DIGEST = f"sha256:{'a' * 64}"
MANIFEST = b'{"schemaVersion": 2}'
LOGIN = base64.b64encode(b"me:hunter2").decode()


@pytest.mark.parametrize(
    ("typed", "kind", "written"),
    [
        ("python", "registry", "docker.io/library/python:latest"),
        ("nvidia/cuda:13.0.1-devel", "registry", "docker.io/nvidia/cuda:13.0.1-devel"),
        ("docker://nvcr.io/nvidia/pytorch:25.06-py3", "registry", "nvcr.io/nvidia/pytorch:25.06-py3"),
        ("nvcr.io#nvidia/pytorch:25.10", "registry", "nvcr.io/nvidia/pytorch:25.10"),
        (f"localhost:5000/a/b:1@{DIGEST}", "registry", f"localhost:5000/a/b@{DIGEST}"),
        (f"/images/my torch.sif@{DIGEST}", "file", f"/images/my torch.sif@{DIGEST}"),
        (DIGEST, "engine", DIGEST),
    ],
)
def test_names_as_people_write_them(typed, kind, written):
    parsed = reference.parse(typed)
    assert parsed.kind == kind
    assert str(parsed) == written


def test_a_name_that_is_none_is_refused_without_its_password():
    with pytest.raises(UsageError, match="does not name an image") as refused:
        reference.parse("me:hunter2@example.org/Torch")
    assert "hunter2" not in str(refused.value)


class Guarded(BaseHTTPRequestHandler):
    def do_GET(self):
        authorization = self.headers.get("Authorization")
        if self.path.startswith("/token?"):
            allowed = authorization == f"Basic {LOGIN}" and "repository%3Ateam%2Ftorch%3Apull" in self.path
            status, body = (200, b'{"token": "granted"}') if allowed else (401, b"")
        elif authorization != "Bearer granted":
            status, body = 401, b""
        else:
            status = 200 if self.path.endswith("/1") else 404
            body = MANIFEST
        self.send_response(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="http://{self.headers["Host"]}/token",service="registry"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_a_registry_is_asked_with_the_users_docker_login(tmp_path, monkeypatch):
    for name in ("HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with HTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        present, absent = (reference.parse(f"{host}/team/torch:{tag}") for tag in (1, 2))
        with pytest.raises(UsageError, match="denies access"):
            registry.digest_of(present, insecure=False)
        (tmp_path / "config.json").write_text(json.dumps({"auths": {host: {"auth": LOGIN}}}))
        assert registry.digest_of(present, insecure=False) == f"sha256:{hashlib.sha256(MANIFEST).hexdigest()}"
        assert registry.digest_of(absent, insecure=False) is None
        server.shutdown()
    with pytest.raises(UsageError, match=r"cannot be reached.*Connection refused"):
        registry.digest_of(present, insecure=False)

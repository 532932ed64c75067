"""Names of images, and asking a registry that wants a login. docker/lab.sh's registry wants none."""

import base64
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runner.config.site import Containers
from runner.errors import UsageError
from runner.stacks.images import in_pods, reference, registry
from runner.stacks.images.builder import Builder
from runner.stacks.images.provider import Images
from runner.store.manifest import Lock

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
    def do_HEAD(self):
        self.do_GET()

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


@pytest.fixture
def open_registry(tmp_path, monkeypatch):
    """Answers every request with its `status`, and notes the methods."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.methods.append(self.command)
            self.send_response(server.status)
            self.send_header("Docker-Content-Digest", f"sha256:{hashlib.sha256(MANIFEST).hexdigest()}")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(MANIFEST)

        def log_message(self, *_):
            pass

    for name in ("HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.methods, server.host = 200, [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_pinning_a_tag_does_not_count_as_a_pull(open_registry):
    digest = registry.digest_of(reference.parse(f"{open_registry.host}/torch:1"), insecure=False)
    assert digest == f"sha256:{hashlib.sha256(MANIFEST).hexdigest()}"
    assert open_registry.methods == ["HEAD"]


def test_a_rate_limit_is_named(open_registry):
    open_registry.status = 429
    with pytest.raises(UsageError, match=r"too many requests.*Try again later"):
        registry.digest_of(reference.parse(f"{open_registry.host}/torch:1"), insecure=False)


@pytest.mark.parametrize("status", [401, 403])
def test_the_first_image_is_pushed_to_a_registry_that_denies_an_absent_repository(
    open_registry, tmp_path, monkeypatch, status
):
    open_registry.status = status
    monkeypatch.setattr(Builder, "build", lambda *_: DIGEST)
    monkeypatch.setattr(Builder, "push", lambda *_: setattr(open_registry, "status", 200))
    images = Images(Containers(builder="podman", runtime="podman", repository=f"{open_registry.host}/stacks"))
    lock = Lock.model_construct(image=f"example.org/base@{DIGEST}", install={})
    with pytest.raises(UsageError, match="log in with"):  # without a login, a build would be wasted
        images.build(lock, None, None, (), "baseline")
    (tmp_path / "config.json").write_text(json.dumps({"auths": {open_registry.host: {"auth": LOGIN}}}))
    built = images.build(lock, None, None, (), "baseline")
    assert built == f"{open_registry.host}/stacks@sha256:{hashlib.sha256(MANIFEST).hexdigest()}"


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/ab"])
def test_a_model_that_is_fetched_again_keeps_its_place_on_the_claim(tmp_path, store):
    def place(content_hash, fetched_at):
        blob = tmp_path / store / content_hash
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.write_text("weights")
        os.utime(blob, (fetched_at, fetched_at))
        (snapshot := tmp_path / f"snapshot-{fetched_at}").mkdir()
        (snapshot / "model.safetensors").symlink_to(blob)
        return in_pods.model(snapshot)

    first = place("ab" * 32, fetched_at=1)
    assert place("ab" * 32, fetched_at=2) == first
    assert place("ab" + "c" * 62, fetched_at=3) != first

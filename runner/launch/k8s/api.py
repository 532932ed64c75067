"""A plain JSON client for the API server. It retries time-outs, 429s and restarts, and has no watch to expire."""

from __future__ import annotations

import functools
import json
import os
import random
import re
import time

from runner.config.k8s_site import Kubernetes
from runner.launch.k8s import login
from runner.launch.k8s.errors import RefusedError, UnavailableError
from runner.launch.k8s.in_pod.gate import K8sObject

PATIENCE_S = 30.0
_FIRST_PATIENCE_S = 5.0  # a server that has never answered is more likely a wrong address
_TIMEOUTS_S = (10, 30)  # to connect, and to read
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Api:
    """One namespace of one cluster. `kind` is a plural resource name, such as "pods".

    Every method raises RefusedError if the server rejects the request, and UnavailableError if retries run out.
    """

    def __init__(self, site: Kubernetes) -> None:
        self.client, self.context, context_namespace = login.log_in(site.context)
        self.namespace = site.namespace or context_namespace
        self._has_answered = False

    def get(self, kind: str, name: str) -> K8sObject | None:
        """Fetch an object, or None if it does not exist."""
        try:
            return self._json("GET", f"{self._path(kind)}/{name}")
        except RefusedError as error:
            if error.status != 404:
                raise
        return None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[K8sObject]:
        """List the objects that match a label selector and a field selector."""
        return list(self._json("GET", self._path(kind), labelSelector=labels, fieldSelector=fields)["items"])

    def create(self, kind: str, body: K8sObject, dry_run: bool = False) -> K8sObject | None:
        """Create an object. Returns None if it exists already, as after a request whose answer was lost."""
        try:
            return self._json("POST", self._path(kind), body, fieldValidation="Strict", dryRun="All" if dry_run else "")
        except RefusedError as error:
            if error.status != 409 or "already exists" not in str(error):
                raise
        return None

    def patch(self, kind: str, name: str, patch: K8sObject) -> None:
        """Apply a merge patch to an object, if it still exists."""
        self._call_ignoring_404("PATCH", f"{self._path(kind)}/{name}", patch)

    def delete(self, kind: str, name: str, at_once: bool = False) -> None:
        """Delete an object, if it still exists. `at_once` skips the grace period."""
        options = {"propagationPolicy": "Background"} | ({"gracePeriodSeconds": 0} if at_once else {})
        self._call_ignoring_404("DELETE", f"{self._path(kind)}/{name}", options)

    def log(self, pod: str) -> str:
        """Fetch a pod's log."""
        return self._call("GET", f"{self._path('pods')}/{pod}/log").decode(errors="replace")

    def allows(self, verb: str, kind: str) -> bool:
        """Ask whether we have a permission, as `kubectl auth can-i` does."""
        resource, _, subresource = kind.partition("/")
        attributes = {"namespace": self.namespace, "verb": verb, "resource": resource, "subresource": subresource}
        attributes["group"] = "batch" if kind == "jobs" else ""
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(self._json("POST", path, {"spec": {"resourceAttributes": attributes}})["status"]["allowed"])

    def _path(self, kind: str) -> str:
        group = "/apis/batch/v1" if kind == "jobs" else "/api/v1"
        return f"{group}/nodes" if kind == "nodes" else f"{group}/namespaces/{self.namespace}/{kind}"

    def _call_ignoring_404(self, method: str, path: str, body: K8sObject) -> None:
        try:
            self._call(method, path, body)
        except RefusedError as error:
            if error.status != 404:
                raise

    def _json(self, method: str, path: str, body: K8sObject | None = None, **query: str) -> K8sObject:
        answer: K8sObject = json.loads(self._call(method, path, body, **query))
        return answer

    def _call(self, method: str, path: str, body: K8sObject | None = None, **query: str) -> bytes:
        deadline = time.monotonic() + (PATIENCE_S if self._has_answered else _FIRST_PATIENCE_S)
        pause = 0.25
        server = self.client.configuration.host
        while True:
            status, content, retry_after_s = self._send(method, path, body, query)
            if status == 401 or (not status and b"SSL" in content):  # the user may have logged in again meanwhile
                self.client = login.log_in(self.context)[0]
                status, content, retry_after_s = self._send(method, path, body, query)
            if status == 401:
                raise UnavailableError(f"{server} does not accept your credentials. Log in again.")
            if not self._should_retry(status, content):
                self._has_answered = True
                if status >= 300:
                    raise RefusedError(status, _message(content))
                return content
            if time.monotonic() + max(pause, retry_after_s) > deadline:
                cause = f"HTTP {status}: {_message(content)}" if status else content.decode()
                raise UnavailableError(f"{server} does not answer ({cause}). Check `kubectl get --raw /readyz`.")
            time.sleep(max(pause * random.uniform(0.5, 1), retry_after_s))
            pause = min(2 * pause, 4)

    def _should_retry(self, status: int, content: bytes) -> bool:
        if status == 403:  # a server that has just started refuses everything until it has read the roles
            return self._has_answered and not self._is_ready()
        if status == 409:  # a quota is counted with a write that can conflict
            return b"resourcequotas" in content
        return status == 0 or status in _TRANSIENT_STATUSES

    def _is_ready(self) -> bool:
        return self._send("GET", "/readyz", None, {})[0] not in (0, *_TRANSIENT_STATUSES)

    def _send(self, method: str, path: str, body: K8sObject | None, query: dict[str, str]) -> tuple[int, bytes, float]:
        """Send one request. Returns the status (0 for no answer), the content, and the seconds of Retry-After."""
        import urllib3
        from kubernetes.client.exceptions import ApiException

        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self.client.param_serialize(
            method,
            path,
            query_params=[pair for pair in query.items() if pair[1]],
            header_params={"Accept": "application/json, */*", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            reply = self.client.call_api(*request, _request_timeout=_TIMEOUTS_S)
            retry_after = reply.getheader("Retry-After") or ""
            return reply.status, reply.read(), float(retry_after) if retry_after.isdecimal() else 0.0
        except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
            return 0, re.sub(r"^.*(?=\[(Errno|SSL))", "", " ".join(str(error).split()))[:200].encode(), 0.0


@functools.cache
def _connect(context: str | None, namespace: str | None, kubeconfig: str | None) -> Api:
    """`kubeconfig` is only part of the cache key."""
    return Api(Kubernetes(context=context, namespace=namespace))


def for_site(site: Kubernetes) -> Api:
    """Return the client for a site. A command logs in only once, since a login can run a plugin."""
    return _connect(site.context, site.namespace, os.environ.get("KUBECONFIG"))


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return " ".join(content.decode(errors="replace").split())[:200]

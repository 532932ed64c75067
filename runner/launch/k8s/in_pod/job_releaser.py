"""Releases a detached run's waiting Jobs, in the controller's place."""

from __future__ import annotations

import http.client
import json
import os
import ssl
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

from runner.launch.k8s.in_pod import gate

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_POLL_S = 3
_TIMEOUT_S = 30


def release_all(run: str) -> None:
    """Release each of a run's Jobs when it may start. Returns when none is left waiting."""
    query = urllib.parse.urlencode({"labelSelector": gate.selector(run)})
    while True:
        try:
            jobs = _call("apis/batch/v1", f"jobs?{query}")["items"]
            if not gate.waiting(jobs):
                return
            for name, patch in gate.releases(jobs, _call("api/v1", f"pods?{query}")["items"]).items():
                _call("apis/batch/v1", f"jobs/{name}", patch)
                print(f"{name} may start", flush=True)
        except (OSError, http.client.HTTPException) as error:
            print(f"The API server: {error}", flush=True)
        time.sleep(_POLL_S)


def _call(group: str, path: str, patch: gate.K8sObject | None = None) -> gate.K8sObject:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    request = urllib.request.Request(
        f"https://{server}/{group}/namespaces/{(_ACCOUNT / 'namespace').read_text()}/{path}",
        data=json.dumps(patch).encode() if patch else None,
        headers={
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",  # the kubelet renews it
            "Content-Type": "application/merge-patch+json",
        },
        method="PATCH" if patch else "GET",
    )
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    with opener.open(request, timeout=_TIMEOUT_S) as reply:
        answer: gate.K8sObject = json.load(reply)
    return answer


if __name__ == "__main__":
    release_all(sys.argv[1])

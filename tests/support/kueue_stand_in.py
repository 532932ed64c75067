"""A stand-in for Kueue, written from its documentation and source, for the real Kubernetes of k8s/lab.sh.

It admits every suspended Job that has the queue label, and adds its flavor's node selector. As `waitForPodsReady` does,
it suspends one whose pods are not all Ready or Succeeded for too long, and admits that again later. It has no quota,
and no webhook, so a Job that is created unsuspended counts as admitted.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

FLAVOR = {"kubernetes.io/os": "linux"}
BACKOFF_S = 5


class Kueue:
    def __init__(self, cluster, queue, timeout_s):
        self.timeout_s = timeout_s
        self.admitted = []  # the names of Jobs, in order
        self.evicted = []
        self.jobs = {}  # by name, as last seen
        self._cluster = cluster
        self._selector = f"--selector=kueue.x-k8s.io/queue-name={queue}"
        self._waiting_since = {}
        self._requeue_at = {}
        self._stop = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._loop = self._pool.submit(self._run)
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self._loop.result()

    def _run(self):
        while not self._stop.wait(0.5):
            for job in self._cluster.items("jobs", self._selector):
                self._reconcile(job["metadata"]["name"], job, time.monotonic())

    def _reconcile(self, name, job, now):
        self.jobs[name] = job
        if job["spec"]["suspend"]:
            if now >= self._requeue_at.get(name, now):
                flavor = {} if name in self.evicted else {"template": {"spec": {"nodeSelector": FLAVOR}}}
                self._patch(name, {"suspend": False} | flavor)
                self.admitted.append(name)
        elif _pods_are_ready(job):
            self._waiting_since.pop(name, None)
        elif now - self._waiting_since.setdefault(name, now) > self.timeout_s:
            self._patch(name, {"suspend": True})
            self.evicted.append(name)
            self._requeue_at[name] = now + BACKOFF_S
            del self._waiting_since[name]

    def _patch(self, name, spec):
        try:
            self._cluster.kubectl("patch", "job", name, "--type=merge", "--patch", json.dumps({"spec": spec}))
        except AssertionError as error:
            if "NotFound" not in str(error):
                raise


def _pods_are_ready(job):
    status = job["status"]
    succeeded = status.get("succeeded", 0) + len(status.get("uncountedTerminatedPods", {}).get("succeeded", []))
    return status.get("ready", 0) + succeeded >= job["spec"]["parallelism"]

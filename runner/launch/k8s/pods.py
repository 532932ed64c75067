"""What every Job of ours has in common: labels, a restricted pod, and the site's patches. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from runner.config.k8s_site import Kubernetes
from runner.launch.k8s.in_pod import gate
from runner.launch.k8s.in_pod.gate import K8sObject

GRACE_S = 3  # nothing is saved on the way out, since each record is written as it is made
_LOST_NODE_S = 30  # in place of five minutes


def labels(run: str, role: str, name: str) -> dict[str, str]:
    """Build the labels that every object of ours has."""
    return {"app.kubernetes.io/managed-by": "qualify", gate.RUN: run, gate.ROLE: role, gate.JOB: name}


def job(job_labels: dict[str, str], pod: K8sObject, site: Kubernetes, **spec: Any) -> K8sObject:
    """Build a Job around a pod spec. One failed pod fails it, since a new pod cannot join ranks that are under way."""
    lost_node_tolerations = [
        {"key": f"node.kubernetes.io/{state}", "operator": "Exists", "effect": "NoExecute"}
        | {"tolerationSeconds": _LOST_NODE_S}
        for state in ("not-ready", "unreachable")
        if not any(toleration.get("key") == f"node.kubernetes.io/{state}" for toleration in site.tolerations)
    ]
    defaults = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_S,
        "enableServiceLinks": False,
        "automountServiceAccountToken": False,
        "serviceAccountName": site.service_account,
        "imagePullSecrets": [{"name": name} for name in site.pull_secrets] or None,
        "nodeSelector": site.node_selector or None,
        "tolerations": [*site.tolerations, *lost_node_tolerations],
        "securityContext": _security_context(site),
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }
    template = merge({"metadata": {"labels": job_labels}, "spec": merge(merge({}, defaults), pod)}, site.pod_patch)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": job_labels[gate.JOB], "labels": site.labels | job_labels},
        "spec": {"backoffLimit": 0, **spec, "template": merge(template, {"metadata": {"labels": job_labels}})},
    }


def container(name: str, image: str, command: Sequence[str], site: Kubernetes, **fields: Any) -> K8sObject:
    """Build an unprivileged container that has the site's secrets. `fields` are merged into it."""
    defaults = {
        "name": name,
        "image": image,
        "command": [word.replace("$", "$$") for word in command],  # the kubelet would expand $(NAME)
        "env": [secret_variable(variable, *source.split("/")) for variable, source in site.secrets.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    return merge(defaults, fields)


def claim(site: Kubernetes) -> K8sObject:
    """Build the pod volume for the site's volume claim."""
    return {"name": "claim", "persistentVolumeClaim": {"claimName": site.claim}}


def secret_variable(variable: str, secret: str, key: str) -> K8sObject:
    """Build an environment variable whose value comes from a Secret."""
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def merge(base: K8sObject, patch: K8sObject) -> K8sObject:
    """Return `base` with `patch` applied.

    Mappings merge, null removes a key, and lists are joined. A list item replaces one of the same name or mount path.
    """
    merged = dict(base)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = merge(base[key] if isinstance(base.get(key), dict) else {}, value)
        elif isinstance(value, list) and isinstance(base.get(key), list):
            replaced = [_key(item) for item in value]
            merged[key] = [*(item for item in base[key] if _key(item) not in replaced), *value]
        else:
            merged[key] = value
    return merged


def _key(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    return item.get("mountPath") or item.get("name") or item


def _security_context(site: Kubernetes) -> K8sObject:
    context: K8sObject = {"runAsNonRoot": site.user != 0, "seccompProfile": {"type": "RuntimeDefault"}}
    if site.user != "assigned":
        context |= {"runAsUser": site.user, "runAsGroup": site.user, "fsGroup": site.user}
    return context | {"fsGroupChangePolicy": "OnRootMismatch"}  # or each pod would walk the whole claim

"""Logs in as kubectl would: by a kubeconfig, or else as the pod's own account."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from runner.launch.k8s.errors import ClusterError, NoClusterError, UnavailableError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def log_in(context: str | None) -> tuple[Any, str | None, str]:
    """Log in, and return the API client, the context's name and its namespace. Raises a ClusterError if it cannot."""
    from kubernetes import client, config  # slow to import, and the other launchers do not need it

    configuration = client.Configuration()
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
        context, namespace = _load_kubeconfig(configuration, files, context)
    elif (_ACCOUNT / "token").exists():
        config.load_incluster_config(configuration)
        context = None
        namespace = (_ACCOUNT / "namespace").read_text().strip()
    else:
        raise NoClusterError(
            f"There is no kubeconfig at {files}, and this is no pod with a service account. Set KUBECONFIG. "
            "launcher=local runs a sweep without a cluster."
        )
    configuration.retries = False
    return client.ApiClient(configuration), context, namespace


def _load_kubeconfig(configuration: Any, files: str, context: str | None) -> tuple[str, str]:
    from kubernetes.config import kube_config

    try:
        merger = kube_config.KubeConfigMerger(files)
        # The client would take the last file's, where kubectl takes the first's.
        current = next(filter(None, (file.get("current-context") for file in merger.config_files.values())), None)
        loader = kube_config.KubeConfigLoader(
            merger.config, context or current, config_base_path=None, config_persister=merger.save_changes
        )
        loader.load_and_set(configuration)
    except Exception as error:  # its login providers share no base class
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise ClusterError(
            f"The kubeconfig {files} cannot be used ({cause}). Check site.k8s.context, and that kubectl works."
        ) from None
    name = loader.current_context["name"]
    settings = loader.current_context["context"]
    user = merger.config["users"].get_with_name(settings["user"], safe=True) if "user" in settings else None
    # The client only logs a plugin's failure, and would go on as nobody.
    if user and "exec" in user["user"] and not (configuration.api_key or configuration.cert_file):
        raise UnavailableError(f"The login plugin of the context {name} gave no credentials. Log in again.")
    return name, settings.get("namespace") or "default"

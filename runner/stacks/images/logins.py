"""The user's registry logins, wherever Docker, Podman, Apptainer or enroot keeps them."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

from runner.stacks.images.reference import HUB


def basic(host: str) -> str | None:
    """Find the user's login for a registry, encoded for a Basic authorization header. None if there is none."""
    for prefix in ("APPTAINER", "SINGULARITY"):
        if password := os.environ.get(f"{prefix}_DOCKER_PASSWORD"):
            return _encoded(os.environ.get(f"{prefix}_DOCKER_USERNAME", ""), password)
    home = Path.home()
    files: list[str | Path] = [
        os.environ.get("REGISTRY_AUTH_FILE", ""),
        Path(os.environ.get("XDG_RUNTIME_DIR", "/run"), "containers/auth.json"),
        home / ".config/containers/auth.json",
        Path(os.environ.get("DOCKER_CONFIG", home / ".docker"), "config.json"),
        home / ".apptainer/docker-config.json",
        home / ".singularity/docker-config.json",
    ]
    for file in files:
        with contextlib.suppress(OSError, ValueError, KeyError, AttributeError, subprocess.SubprocessError):
            if credentials := _in_docker_config(json.loads(Path(file).read_bytes()), host):
                return credentials
    with contextlib.suppress(OSError):
        netrc = (home / ".config/enroot/.credentials").read_text()
        if entry := re.search(rf"^machine\s+{re.escape(host)}\s+login\s+(\S+)\s+password\s+(\S+)", netrc, re.M):
            return _encoded(entry[1], os.path.expandvars(entry[2]))
    return None


def _in_docker_config(config: dict[str, dict[str, dict[str, str]]], host: str) -> str | None:
    names = [host, f"https://{host}"]
    if host == HUB:
        names.append("https://index.docker.io/v1/")
    for name in names:
        if stored := config.get("auths", {}).get(name, {}).get("auth"):
            return stored
    if helper := config.get("credHelpers", {}).get(host) or config.get("credsStore"):
        command = [f"docker-credential-{helper}", "get"]
        server = names[-1] if host == HUB else host
        reply = json.loads(subprocess.run(command, input=server, capture_output=True, text=True, timeout=60).stdout)
        return _encoded(reply["Username"], reply["Secret"])
    return None


def _encoded(user: str, password: str) -> str:
    return base64.b64encode(f"{user}:{password}".encode()).decode()

"""Asks a registry for an image's digest. Login nodes seldom have a tool that can do so without pulling it."""

from __future__ import annotations

import hashlib
import re

import requests

from runner.errors import UsageError
from runner.stacks.images import logins
from runner.stacks.images.reference import ImageReference

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_TIMEOUT_S = 30
_LOGIN_COMMANDS = "`docker login`, `podman login` or `apptainer registry login`"


class DeniedError(UsageError):
    """The registry refuses to say whether it has an image."""


def is_plain_http(image: ImageReference, insecure: bool) -> bool:
    """Tell whether to reach a registry without TLS. As in Docker, one on loopback needs no certificate."""
    return insecure or bool(re.fullmatch(r"(localhost|127(\.\d+){3})(:\d+)?", image.host))


def digest_of(image: ImageReference, insecure: bool) -> str | None:
    """Ask the registry for an image's digest. None if it has no such image, and UsageError if it cannot say."""
    # Docker Hub counts a GET of a manifest as a pull, and a HEAD as none. Some registries name no digest in a HEAD.
    response = _request("HEAD", image, insecure)
    reported = response.headers.get("Docker-Content-Digest", "")
    if response.ok and re.fullmatch(r"sha256:[0-9a-f]{64}", reported):
        return reported
    if response.status_code not in (401, 404, 429):
        response = _request("GET", image, insecure)

    if response.status_code == 404:
        return None
    if response.status_code in (401, 403):
        raise DeniedError(f"{image.host} denies access to {image}. Check the name, and log in with {_LOGIN_COMMANDS}.")
    if response.status_code == 429:
        raise _rate_limit_error(image)
    if not response.ok or b"schemaVersion" not in response.content:
        raise UsageError(f"{image.host} gave no manifest for {image} (HTTP {response.status_code}). Is it a registry?")
    return f"sha256:{hashlib.sha256(response.content).hexdigest()}"


def digest_if_pushed(target: ImageReference, insecure: bool) -> str | None:
    """Ask for the digest of an image that is to be pushed unless it is there.

    Many registries deny access to a repository that does not exist yet. For a user with a login, the push decides.
    """
    try:
        return digest_of(target, insecure)
    except DeniedError:
        if logins.basic(target.host) is None:
            raise
        return None


def _request(method: str, image: ImageReference, insecure: bool) -> requests.Response:
    """Ask for an image's manifest, and again with the user's login if the registry wants one."""
    scheme = "http" if is_plain_http(image, insecure) else "https"
    url = f"{scheme}://{image.api_host}/v2/{image.path}/manifests/{image.digest or image.tag}"
    headers = {"Accept": ", ".join(_MANIFESTS)}
    try:
        response = requests.request(method, url, headers=headers, timeout=_TIMEOUT_S)
        if response.status_code == 401:
            headers["Authorization"] = _authorization(image, response.headers.get("WWW-Authenticate", ""))
            response = requests.request(method, url, headers=headers, timeout=_TIMEOUT_S)
    except requests.RequestException as error:
        cause = re.findall(r"\[(?:Errno -?\d+|SSL[^]]*)\][^'\"()]*", str(error)) or [type(error).__name__]
        raise UsageError(
            f"The registry of {image} cannot be reached ({cause[-1].strip()}). Check its name and this machine's "
            "network, or set site.containers.insecure=true if it speaks plain HTTP."
        ) from None
    return response


def _rate_limit_error(image: ImageReference) -> UsageError:
    return UsageError(
        f"{image.host} has had too many requests from this machine or account (HTTP 429), and will not look up "
        f"{image}. Try again later, or raise the limit by logging in with {_LOGIN_COMMANDS}."
    )


def _authorization(image: ImageReference, challenge: str) -> str:
    login = logins.basic(image.host)
    if not challenge.lower().startswith("bearer"):
        return f"Basic {login or ''}".strip()
    fields = {"scope": f"repository:{image.path}:pull"} | dict(re.findall(r'(\w+)="([^"]*)"', challenge))
    headers = {"Authorization": f"Basic {login}"} if login else {}
    response = requests.get(fields.pop("realm", ""), params=fields, headers=headers, timeout=_TIMEOUT_S)
    if response.status_code == 429:
        raise _rate_limit_error(image)
    granted = response.json() if response.ok else {}
    return f"Bearer {granted.get('token') or granted.get('access_token')}"

"""Parses the names of container images."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from runner.errors import UsageError

HUB = "docker.io"
_DIGEST = r"sha256:[0-9a-f]{64}"
_IN_A_REGISTRY = re.compile(
    r"(?:docker://)?(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)[/#])?"
    rf"(?P<path>[a-z0-9][a-z0-9._/-]*)(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>{_DIGEST}))?",
    re.ASCII,
)
_FILES = (".sif", ".simg", ".sqsh", ".squashfs")


@dataclass(frozen=True)
class ImageReference:
    """An image in a registry, in a file, or in this machine's Docker or Podman."""

    kind: Literal["registry", "file", "engine"]
    name: str  # HOST/PATH, or a file's path
    tag: str = ""
    digest: str = ""

    def __str__(self) -> str:
        """Never both tag and digest, which Apptainer refuses."""
        if self.digest:
            return f"{self.name}@{self.digest}" if self.name else self.digest
        return f"{self.name}:{self.tag}" if self.tag else self.name

    @property
    def host(self) -> str:
        """The registry, as users write it."""
        return self.name.partition("/")[0]

    @property
    def api_host(self) -> str:
        """The host that serves the registry's API."""
        return "registry-1.docker.io" if self.host == HUB else self.host

    @property
    def path(self) -> str:
        """The repository within the registry."""
        return self.name.partition("/")[2]

    @property
    def is_squashfs(self) -> bool:
        """Whether it is a file in enroot's format."""
        return self.kind == "file" and self.name.endswith((".sqsh", ".squashfs"))

    def with_digest(self, digest: str) -> ImageReference:
        """Return the same image, named by a digest and not a tag."""
        return replace(self, tag="", digest=digest)


def parse(text: str) -> ImageReference:
    """Parse an image's name, digest or file path. Raises UsageError if it is none of these."""
    if re.fullmatch(_DIGEST, text):
        return ImageReference("engine", "", digest=text)
    path, *digest = re.split(rf"@(?={_DIGEST}$)", text)
    if path.startswith(("/", ".", "~")) or path.endswith(_FILES):
        return ImageReference("file", str(Path(path).expanduser().absolute()), digest="".join(digest))
    if not (parts := _IN_A_REGISTRY.fullmatch(text)):
        shown = re.sub(r"[^/@\s]+:[^/@\s]+@(?!sha256)", "", text)
        raise UsageError(
            f"'{shown}' does not name an image. Write REGISTRY/NAME:TAG in lower case, REGISTRY/NAME@sha256:DIGEST, "
            "or the path of a .sif or .sqsh file."
        )
    host = parts["host"] or HUB
    path = f"library/{parts['path']}" if host == HUB and "/" not in parts["path"] else parts["path"]
    return ImageReference("registry", f"{host}/{path}", parts["tag"] or "latest", parts["digest"] or "")

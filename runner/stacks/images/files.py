"""Images as files: converted from a registry once, or the user's own."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from pathlib import Path

from runner.config.record import digest
from runner.config.site import Containers
from runner.errors import UsageError
from runner.stacks import cache, local_sources
from runner.stacks.images import registry, runtimes, tools
from runner.stacks.images.reference import ImageReference

_UNPACKED = "image.unpacked"


def convert_command(image: ImageReference, runtime: str, site: Containers, target: Path) -> list[str]:
    """Build the command that converts a registry's image to a .sif or .sqsh file."""
    if runtime == "pyxis":  # enroot 3 takes `@` for the end of a user's name, and every version takes this form
        source = f"docker://{image.api_host}#{image.path}:{image.digest}"
        return ["enroot", "import", f"--output={target}", *site.convert_options, source]
    no_https = ["--no-https"] if registry.is_plain_http(image, site.insecure) else []
    return [runtime, "build", *no_https, *site.convert_options, str(target), f"docker://{image}"]


def converted(image: ImageReference, runtime: str, site: Containers, say: Callable[[str], None]) -> Path:
    """Return an image as a file in the cache, converting it the first time.

    Jobs then need no registry, and do not race on the runtime's own cache.
    """
    name = "image.sqsh" if runtime == "pyxis" else "image.sif"

    def fill(folder: Path) -> None:
        say(f"Converting {image} to {Path(name).suffix}")
        tools.call(convert_command(image, runtime, site, folder / name), f"{image} cannot be converted.")

    return cache.ensure("images", digest([image.digest, name, platform.machine()]), fill) / name


def unpacked_for_enroot(image: Path, image_digest: str, say: Callable[[str], None]) -> Path | None:
    """Unpack a squashfs image into the cache, unless enroot can mount it on this machine.

    Mounting needs squashfuse and access to FUSE, which pyxis does not, so a login node often has neither.
    """
    key = digest([image_digest, "unpacked", platform.machine()])

    def fill(folder: Path) -> None:
        say(f"Unpacking {image}, since enroot cannot mount it on this machine")
        command = ["enroot", "create", f"--name={_UNPACKED}", str(image)]
        tools.call(command, f"{image} cannot be unpacked.", os.environ | {"ENROOT_DATA_PATH": str(folder)})

    if not cache.find("images", key):
        start = runtimes.prefix(runtimes.Container(runtime="enroot", image=str(image)))
        if tools.attempt([*start, "true"]).returncode == 0:
            return None
    return cache.ensure("images", key, fill) / _UNPACKED


def digest_of(path: Path) -> str:
    """Return an image file's sha256. It is cached until the file changes. Raises UsageError if it cannot be read."""
    if not path.is_file():
        problem = "is a folder, which cannot be pinned" if path.is_dir() else "does not exist"
        raise UsageError(f"The image {path} {problem}. Name a .sif or .sqsh file, or an image in a registry.")

    def fill(folder: Path) -> None:
        (folder / "digest").write_text(f"sha256:{local_sources.file_digest(path)}")

    status = path.stat()
    try:
        entry = cache.ensure("image-digests", digest([path, status.st_size, status.st_ctime_ns]), fill)
    except PermissionError:
        raise UsageError(f"The image {path} cannot be read. Ask its owner for access.") from None
    return (entry / "digest").read_text()

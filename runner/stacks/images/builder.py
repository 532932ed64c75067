"""Builds a lock into an image with Docker or Podman, using docker/Dockerfile."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.config.composer import SHIPPED_CONFIG_DIR
from runner.config.record import digest
from runner.config.site import Engine
from runner.protocol import startup_hook
from runner.stacks import cache
from runner.stacks.images import tools
from runner.stacks.images.reference import ImageReference
from runner.stacks.installer import Installer
from runner.stacks.interpreter import Interpreter
from runner.store.manifest import Lock

DOCKERFILE = SHIPPED_CONFIG_DIR.with_name("docker") / "Dockerfile"
_HEAVY = re.compile(r"torch(vision|audio)?|(pytorch-)?triton|nvidia-.*|cuda-.*")


def home(lock: Lock) -> Path:
    """Return where an image keeps the stack's virtual environment.

    It is named for the base image, so that stacks on one base share layers, and an image of ours can itself be a base.
    """
    return Path("/opt/stack", digest(lock.image)[:8])


def tag(lock: Lock, ops: Sequence[str]) -> str:
    """Return the image tag for a lock. It changes whenever the image's content would."""
    return f"stack-{digest([lock.model_dump(), sorted(ops), DOCKERFILE.read_text(), startup_hook.PTH_LINE])}"


def layers(lock: Lock, changing: Collection[str]) -> dict[str, list[str]]:
    """Split a lock's packages into image layers, from those that change least to those that change most."""
    heavy = [name for name in lock.install if _HEAVY.fullmatch(name)]
    rest = [name for name in lock.install if name not in heavy]
    return {
        "heavy": heavy,
        "common": [name for name in rest if name not in changing],
        "changing": [name for name in rest if name in changing],
    }


@dataclass(frozen=True)
class Builder:
    """Runs the build and push commands of Docker or Podman."""

    engine: Engine
    tls: list[str]  # Podman's option for a registry without a certificate

    def with_python(self, base: str) -> str:
        """Build the Dockerfile's first stage, which adds Python to a base that has none. Returns the image id."""
        with tempfile.TemporaryDirectory() as context:
            return self._build(Path(context), "base", {"BASE": base}, f"{base} cannot be used as a base.")

    def build(
        self, lock: Lock, base: Interpreter, installer: Installer, changing: Collection[str], ops: Sequence[str]
    ) -> str:
        """Build a lock's image, and return its id.

        Packages are installed outside the build, so that no index, certificate or token enters it.
        """
        assert lock.image is not None
        with tempfile.TemporaryDirectory(dir=cache.scratch()) as folder:
            context = Path(folder)
            for layer, names in layers(lock, changing).items():
                installer.stage(context / layer, lock.requirements(names), lock.python_version, home(lock))
            packages = next(context.glob("changing/lib/*/site-packages"))
            (packages / "zz-base.pth").write_text(base.pth())
            (packages / startup_hook.PTH_FILE).write_text(startup_hook.PTH_LINE)
            arguments = {"BASE": lock.image, "PYTHON": lock.python, "STACK": str(home(lock)), "OPS": " ".join(ops)}
            return self._build(context, "stack", arguments, "The image does not build.")

    def push(self, image_id: str, target: ImageReference) -> None:
        """Tag an image as `target` and push it."""
        tools.call([self.engine, "tag", image_id, str(target)], f"{target} cannot be a tag.")
        tools.call([self.engine, "push", *self.tls, str(target)], f"{target} cannot be pushed. Are you logged in?")

    def _build(self, context: Path, stage: str, arguments: dict[str, str], failure: str) -> str:
        with tempfile.TemporaryDirectory() as scratch:
            id_file = Path(scratch, "id")
            command = [self.engine, "build", *self.tls, "--network=host", f"--file={DOCKERFILE}", f"--target={stage}"]
            command += [f"--build-arg={name}={value}" for name, value in arguments.items()]
            tools.call([*command, f"--iidfile={id_file}", str(context)], failure)
            return f"sha256:{id_file.read_text().strip().removeprefix('sha256:')}"

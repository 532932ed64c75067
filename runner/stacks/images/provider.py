"""Pins, inspects, builds and runs container images, as a site's settings say."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.config.record import digest
from runner.config.site import Containers, Runtime
from runner.errors import UsageError
from runner.stacks import cache, interpreter
from runner.stacks.images import builder, files, reference, registry, runtimes, tools
from runner.stacks.images.builder import Builder
from runner.stacks.images.reference import ImageReference
from runner.stacks.images.runtimes import Container
from runner.stacks.installer import Installer
from runner.stacks.interpreter import Interpreter
from runner.store.manifest import Lock

_PROGRAMS: dict[Runtime, str] = {
    "apptainer": "apptainer",
    "singularity": "singularity",
    "pyxis": "enroot",
    "podman": "podman",
    "docker": "docker",
}
_ENGINES = ("podman", "docker")
_INTERPRETER_PREFIX = "interpreter: "


@dataclass
class Images:
    """Everything that stacks need from container images. Failures are raised as UsageError.

    Attributes:
        site: The site's container settings.
        on_this_machine: Jobs run here, so they can use images that only the local Docker or Podman has.
        ops: The DeepSpeed ops to compile into a built image.
        say: Prints a line of progress.
        remote: Runs a command in an image on the cluster and returns its output. Set only for Kubernetes.
    """

    site: Containers = field(default_factory=Containers)
    on_this_machine: bool = True
    ops: Sequence[str] = ()
    say: Callable[[str], None] = print
    remote: Callable[[str, Sequence[str]], str] | None = None
    _pinned: dict[str, str] = field(default_factory=dict)

    def pin(self, named: str) -> str:
        """Resolve an image's name to a reference with a digest. Raises UsageError if there is no such image.

        Each name is resolved once, so that a tag that moves meanwhile cannot give baseline and candidate different
        images.
        """
        if named not in self._pinned:
            self._pinned[named] = str(self._pin(reference.parse(named), named))
        return self._pinned[named]

    def runtime(self, image: ImageReference) -> Runtime:
        """Choose the container runtime for an image. Raises UsageError if the site's cannot run it, or none can."""
        capable = [name for name in _PROGRAMS if _can_run(name, image)]
        if self.site.runtime != "auto":
            if self.site.runtime == "none" or self.site.runtime not in capable:
                raise UsageError(
                    f"site.containers.runtime={self.site.runtime} cannot run {image}. Use {' or '.join(capable)}."
                )
            return self.site.runtime
        installed = [name for name in capable if shutil.which(_PROGRAMS[name])]
        if not installed:
            programs = ", ".join(_PROGRAMS[name] for name in capable)
            raise UsageError(f"Nothing on this machine's PATH can run {image}. Install or load one of: {programs}.")
        if self.site.builder in installed and self._built_images_stay_local:
            return self.site.builder
        return installed[0]

    def container(self, pinned: str) -> Container:
        """Make a pinned image runnable, converting it to a file if the runtime needs one.

        Raises UsageError if an image file has changed since it was pinned.
        """
        if self.remote:
            return Container(runtime="pod", image=pinned)
        image = reference.parse(pinned)
        runtime = self.runtime(image)
        options = self.site.options
        if image.kind == "file":
            if files.digest_of(Path(image.name)) != image.digest:
                raise UsageError(f"{image.name} has changed since this run pinned it. Restore it, or use another out=.")
            runnable = image.name
        elif runtime in _ENGINES:
            runnable = pinned
            options = [*self._tls_options(runtime, image), *options]
        else:
            runnable = str(files.converted(image, runtime, self.site, self.say))
        unpacked = files.unpacked_for_enroot(Path(runnable), image.digest, self.say) if runtime == "pyxis" else None
        return Container(runtime=runtime, image=runnable, options=options, unpacked=str(unpacked) if unpacked else None)

    def placeholder(self, named: str, stand_in: str) -> Container | None:
        """Describe a container only to show a command line, with `stand_in` as its image.

        Returns None if this machine cannot tell which runtime it would be.
        """
        if self.remote:
            return self.container(stand_in)
        try:
            return Container(runtime=self.runtime(reference.parse(named)), image=stand_in, options=self.site.options)
        except UsageError:
            return None

    def builds_on(self, pinned: str) -> bool:
        """Tell whether pins are built into a new image on this base, and not mounted over it."""
        return self.site.builder is not None and reference.parse(pinned).kind != "file"

    def interpreter(self, pinned: str, python: str | None, role: str) -> Interpreter:
        """Inspect the Python that a stack on this base would use. A builder adds one if the base has none.

        `python` is the path that the user named, if any. `role` is "baseline" or "candidate", for error messages.
        """
        if not (self.site.builder and self.builds_on(pinned)):
            return self.inspect(pinned, python, role)
        self._repository()  # fails now, before any build, if the image would have nowhere to go
        engine = self._builder(reference.parse(pinned))
        container = Container(runtime=engine.engine, image=engine.with_python(pinned))
        return _parse_interpreter(_output_in(container, pinned, _find_python_command(python)), pinned, python, role)

    def inspect(self, pinned: str, python: str | None, role: str) -> Interpreter:
        """Inspect the Python in an image as it is. A cluster's answer is cached, since asking costs a pod."""
        if (remote := self.remote) is None:
            return _parse_interpreter(
                _output_in(self.container(pinned), pinned, _find_python_command(python)), pinned, python, role
            )

        def fill(folder: Path) -> None:
            self.say(f"Reading {pinned} on the cluster")
            printed = remote(pinned, _find_python_command(python))
            (folder / "printed").write_text(printed)
            _parse_interpreter(printed, pinned, python, role)  # raises, so that a useless answer is not cached

        entry = cache.ensure("image-listings", digest([pinned, _find_python_command(python)]), fill)
        return _parse_interpreter((entry / "printed").read_text(), pinned, python, role)

    def build(self, lock: Lock, base: Interpreter, installer: Installer, changing: Collection[str], name: str) -> str:
        """Build and push a lock's image, unless the repository has its tag already. Returns it by digest.

        `changing` names the packages that differ between stacks, which go into the last layer. `name` is the stack's.
        """
        assert lock.image is not None
        repository = self._repository()
        target = replace(repository, tag=builder.tag(lock, self.ops), digest="") if repository else None
        if target and (pushed := registry.digest_if_pushed(target, self.site.insecure)):
            return str(target.with_digest(pushed))
        self.say(f"Building the {name} image ({len(lock.install)} packages to install)")
        image_id = self._builder(reference.parse(lock.image)).build(lock, base, installer, changing, self.ops)
        if target is None:
            return image_id
        self.say(f"Pushing {target}")
        self._builder(target).push(image_id, target)
        return self.pin(str(target))

    @property
    def _built_images_stay_local(self) -> bool:
        return self.on_this_machine and self.site.repository is None

    def _pin(self, image: ImageReference, named: str) -> ImageReference:
        if self.remote and image.kind != "registry":
            raise UsageError(f"A pod cannot run {named}. Push the image to a registry, and name it there.")
        if self.remote and image.digest:  # only the cluster need be able to reach the registry
            return image.with_digest(image.digest)
        if image.kind == "file":
            return image.with_digest(files.digest_of(Path(image.name)))
        if not self.remote:
            self.runtime(image)  # raises if nothing here can run it
        problem = UsageError(f"There is no image {image}. Check its name and tag, or push it first.")
        try:
            if image.kind == "registry" and (reported := registry.digest_of(image, self.site.insecure)):
                return image.with_digest(reported)
        except UsageError as error:
            hint = " An image that is named by its digest is left for the cluster to find." if self.remote else ""
            problem = UsageError(f"{error}{hint}")
        if self.on_this_machine and (engine := self.runtime(image)) in _ENGINES:
            result = tools.attempt([engine, "image", "inspect", "--format={{.Id}}", named])
            if result.returncode == 0:
                return ImageReference("engine", "", digest=f"sha256:{result.stdout.strip().removeprefix('sha256:')}")
        raise problem

    def _repository(self) -> ImageReference | None:
        if self.site.repository:
            return reference.parse(self.site.repository)
        if self.on_this_machine and self.site.runtime in ("auto", self.site.builder):
            return None
        raise UsageError("A built image must be pushed before it can run there. Set site.containers.repository.")

    def _builder(self, image: ImageReference) -> Builder:
        assert self.site.builder is not None
        return Builder(self.site.builder, self._tls_options(self.site.builder, image))

    def _tls_options(self, engine: str, image: ImageReference) -> list[str]:
        plain_http = image.kind == "registry" and registry.is_plain_http(image, self.site.insecure)
        return ["--tls-verify=false"] if engine == "podman" and plain_http else []


def _can_run(runtime: Runtime, image: ImageReference) -> bool:
    if image.kind == "registry":
        return True
    if image.kind == "engine":
        return runtime in _ENGINES
    if image.is_squashfs:
        return runtime == "pyxis"
    return runtime in ("apptainer", "singularity")


def _find_python_command(python: str | None) -> list[str]:
    """Build the command that prints the path of an image's interpreter, and then its packages."""
    names = [f"{python}/bin/python", python] if python else ["python", "python3"]
    listing = shlex.join(interpreter.listing_command("")[1:])
    on_finding = f'echo "{_INTERPRETER_PREFIX}$found" && {{ "$found" {listing}; break; }}'
    script = f'for name; do found=$(command -v "$name") && {on_finding}; done'
    return ["sh", "-c", f"{script}; true", "sh", *names]


def _output_in(container: Container, pinned: str, command: list[str]) -> str:
    container = container.outside_a_job()
    environment = runtimes.environment(container, os.environ, ())
    return tools.call([*runtimes.prefix(container), *command], f"{pinned} does not start.", environment)


def _parse_interpreter(printed: str, pinned: str, python: str | None, role: str) -> Interpreter:
    if not (path := re.search(f"^{_INTERPRETER_PREFIX}(.+)$", printed, re.MULTILINE)):
        raise UsageError(
            f"{pinned} has no {python or 'Python on its PATH'}. Name the one inside it with {role}.python=PATH, "
            "or set site.containers.builder, which can add one."
        )
    return interpreter.parse_listing(path[1], printed)

"""All that stacks ask of a site's containers."""

from __future__ import annotations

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
_FOUND = "interpreter: "


@dataclass
class Images:
    site: Containers = field(default_factory=Containers)
    on_this_machine: bool = True  # whether jobs run here, where an engine's own images can be seen
    ops: Sequence[str] = ()
    say: Callable[[str], None] = print
    remote: Callable[[str, Sequence[str]], str] | None = None  # runs a command in an image, on the cluster
    _pinned: dict[str, str] = field(default_factory=dict)

    def pin(self, named: str) -> str:
        """Once for each name, so that a tag that moves meanwhile cannot split the two sides."""
        if named not in self._pinned:
            self._pinned[named] = str(self._pin(reference.parse(named), named))
        return self._pinned[named]

    def runtime(self, image: ImageReference) -> Runtime:
        able = [
            name
            for name in _PROGRAMS
            if image.kind == "registry"
            or (
                name in _ENGINES
                if image.kind == "engine"
                else name not in _ENGINES and (name == "pyxis") == image.is_squashfs
            )
        ]
        if self.site.runtime == "auto":
            if found := [name for name in able if shutil.which(_PROGRAMS[name])]:
                return self.site.builder if self.site.builder in found and self._stays_here else found[0]
            programs = ", ".join(_PROGRAMS[name] for name in able)
            raise UsageError(f"Nothing on this machine's PATH can run {image}. Install or load one of: {programs}.")
        if self.site.runtime == "none" or self.site.runtime not in able:
            raise UsageError(
                f"site.containers.runtime={self.site.runtime} cannot run {image}. Use {' or '.join(able)}."
            )
        return self.site.runtime

    def container(self, pinned: str) -> Container:
        if self.remote:
            return Container(runtime="pod", image=pinned)
        image = reference.parse(pinned)
        runtime, options = self.runtime(image), self.site.options
        if image.kind == "file":
            if files.digest_of(Path(image.name)) != image.digest:
                raise UsageError(f"{image.name} has changed since this run pinned it. Restore it, or use another out=.")
            runnable = image.name
        elif runtime in _ENGINES:
            runnable, options = pinned, [*self._tls(runtime, image), *options]
        else:
            runnable = str(files.converted(image, runtime, self.site, self.say))
        return Container(runtime=runtime, image=runnable, options=options)

    def placeholder(self, named: str, stand_in: str) -> Container | None:
        """For showing a command line, where this machine can tell which runtime it would be."""
        if self.remote:
            return self.container(stand_in)
        try:
            return Container(runtime=self.runtime(reference.parse(named)), image=stand_in, options=self.site.options)
        except UsageError:
            return None

    def builds_on(self, pinned: str) -> bool:
        return self.site.builder is not None and reference.parse(pinned).kind != "file"

    def interpreter(self, pinned: str, python: str | None, role: str) -> Interpreter:
        if not (self.site.builder and self.builds_on(pinned)):
            return self.inspect(pinned, python, role)
        self._repository()
        engine = self._builder(reference.parse(pinned))
        container = Container(runtime=engine.engine, image=engine.with_python(pinned))
        return _found(_output_in(container, pinned, _search(python)), pinned, python, role)

    def inspect(self, pinned: str, python: str | None, role: str) -> Interpreter:
        """The image as it is. What a cluster has said of one is kept, since asking costs a pod."""
        if (remote := self.remote) is None:
            return _found(_output_in(self.container(pinned), pinned, _search(python)), pinned, python, role)

        def fill(folder: Path) -> None:
            self.say(f"Reading {pinned} on the cluster")
            (folder / "printed").write_text(printed := remote(pinned, _search(python)))
            _found(printed, pinned, python, role)

        kept = cache.ensure("image-listings", digest([pinned, _search(python)]), fill)
        return _found((kept / "printed").read_text(), pinned, python, role)

    def build(self, lock: Lock, base: Interpreter, installer: Installer, changing: Collection[str], name: str) -> str:
        """The image of a lock, by the digest that the registry reports. Its tag there is the cache."""
        assert lock.image is not None
        repository = self._repository()
        target = repository and replace(repository, tag=builder.tag(lock, self.ops), digest="")
        if target and (pushed := registry.digest_of(target, self.site.insecure)):
            return str(target.at(pushed))
        self.say(f"Building the {name} image ({len(lock.install)} packages to install)")
        image_id = self._builder(reference.parse(lock.image)).build(lock, base, installer, changing, self.ops)
        if target is None:
            return image_id
        self.say(f"Pushing {target}")
        self._builder(target).push(image_id, target)
        return self.pin(str(target))

    @property
    def _stays_here(self) -> bool:
        return self.on_this_machine and self.site.repository is None

    def _pin(self, image: ImageReference, named: str) -> ImageReference:
        if self.remote and image.kind != "registry":
            raise UsageError(f"A pod cannot run {named}. Push the image to a registry, and name it there.")
        if self.remote and image.digest:  # only the cluster need be able to reach the registry
            return image.at(image.digest)
        if image.kind == "file":
            return image.at(files.digest_of(Path(image.name)))
        if not self.remote:
            self.runtime(image)
        problem = UsageError(f"There is no image {image}. Check its name and tag, or push it first.")
        try:
            if image.kind == "registry" and (reported := registry.digest_of(image, self.site.insecure)):
                return image.at(reported)
        except UsageError as error:
            by_digest = " An image that is named by its digest is left for the cluster to find." * bool(self.remote)
            problem = UsageError(f"{error}{by_digest}")
        if self.on_this_machine and (engine := self.runtime(image)) in _ENGINES:
            found = tools.attempt([engine, "image", "inspect", "--format={{.Id}}", named])
            if found.returncode == 0:
                return ImageReference("engine", "", digest=f"sha256:{found.stdout.strip().removeprefix('sha256:')}")
        raise problem

    def _repository(self) -> ImageReference | None:
        if self.site.repository:
            return reference.parse(self.site.repository)
        if self.on_this_machine and self.site.runtime in ("auto", self.site.builder):
            return None
        raise UsageError("A built image must be pushed before it can run there. Set site.containers.repository.")

    def _builder(self, image: ImageReference) -> Builder:
        assert self.site.builder is not None
        return Builder(self.site.builder, self._tls(self.site.builder, image))

    def _tls(self, engine: str, image: ImageReference) -> list[str]:
        plain = image.kind == "registry" and registry.is_plain_http(image, self.site.insecure)
        return ["--tls-verify=false"] if engine == "podman" and plain else []


def _search(python: str | None) -> list[str]:
    """Prints the path of an image's interpreter, and then what it has."""
    names = [f"{python}/bin/python", python] if python else ["python", "python3"]
    listing = shlex.join(interpreter.listing_command("")[1:])
    script = (
        f'for name; do found=$(command -v "$name") && echo "{_FOUND}$found" && {{ "$found" {listing}; break; }}; done'
    )
    return ["sh", "-c", f"{script}; true", "sh", *names]


def _output_in(container: Container, pinned: str, command: list[str]) -> str:
    return tools.call([*runtimes.prefix(container.outside_a_job()), *command], f"{pinned} does not start.")


def _found(printed: str, pinned: str, python: str | None, role: str) -> Interpreter:
    if not (path := re.search(f"^{_FOUND}(.+)$", printed, re.MULTILINE)):
        raise UsageError(
            f"{pinned} has no {python or 'Python on its PATH'}. Name the one inside it with {role}.python=PATH, "
            "or set site.containers.builder, which can add one."
        )
    return interpreter.described(path[1], printed)

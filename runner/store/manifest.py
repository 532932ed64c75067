"""What a run is: its plan and its stacks, fixed when it starts and kept in `run.json`."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime, timezone
from typing import Any

from pydantic import Field

from runner.config.record import Record
from runner.plan.cells import Plan
from runner.protocol.version import FORMAT


class Lock(Record):
    """The exact packages of a stack, and the Python that they are for."""

    python: str  # the interpreter that the environment is made from
    python_version: str
    install: dict[str, str]  # by package, what follows its name in a requirement: "==1.2" or " @ URL"
    base: str | None = None  # a digest of the user's own environment, where the stack is laid over one
    image: str | None = None  # the image that holds the interpreter, with its digest
    inherited: dict[str, str] = Field(default_factory=dict)  # the versions taken from that environment

    def requirements(self, only: Collection[str] | None = None) -> str:
        """The text of a requirements file for its packages, or for `only` some."""
        return "".join(f"{name}{self.install[name]}\n" for name in sorted(self.install if only is None else only))


class Stack(Record):
    """One side of a run, as it was built."""

    name: str
    label: str
    lock: Lock
    versions: dict[str, str]  # as read from the built environment
    pinned: list[str]  # the packages that the worker checks from inside
    env: dict[str, str]  # without the values of secrets
    warnings: list[str]
    image: str | None = None  # what it runs in, with its digest: the lock's image, or one built from the lock
    image_as_named: str | None = None
    named: dict[str, str] = Field(default_factory=dict)  # the keys of its side, as they were given
    listed: list[str] = Field(default_factory=list)  # what its requirements file asks for, less mere dependencies

    @classmethod
    def unknown(cls, name: str, label: str) -> Stack:
        """One that is not built yet, or of which there is only a log."""
        lock = Lock(python="", python_version="", install={})
        return cls(name=name, label=label, lock=lock, versions={}, pinned=[], env={}, warnings=[])

    def describe(self, package: str) -> str | None:
        """A package's version, with its source where that is not an index. None if the stack lacks it."""
        if package not in self.versions:
            return None
        _, _, url = self.lock.install.get(package, "").partition(" @ ")
        if url.startswith("file:"):
            url = f"local build {url.split('/')[-2]}"  # the cache files each wheel under its digest
        return f"{self.versions[package]} ({url})" if url else self.versions[package]

    def differences(self, other: Stack) -> dict[str, tuple[str | None, str | None]]:
        """By package, variable or other part, the two values wherever the stacks differ."""
        pairs: dict[str, tuple[str | None, str | None]] = {
            name: (self.describe(name), other.describe(name)) for name in sorted({*self.versions, *other.versions})
        }
        pairs["python"] = (self.lock.python_version, other.lock.python_version)
        pairs["image"] = (self.lock.image, other.lock.image)
        if self.lock.image == other.lock.image:
            pairs["base environment"] = (self.lock.base, other.lock.base)
        pairs |= {f"${name}": (self.env.get(name), other.env.get(name)) for name in sorted({*self.env, *other.env})}
        if "ds_config" in other.named:
            pairs["ds_config"] = (self.named.get("ds_config"), other.named["ds_config"])
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


class Manifest(Record):
    """The contents of `run.json`."""

    format: int = FORMAT
    id: str = ""  # random, since two users' folders can have the same path
    seal: str = ""  # random too. Every attempt's task.json repeats it, so that one from elsewhere does not count
    started: str = Field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))
    sweep: str | None
    arguments: list[str] = Field(default_factory=list)  # as typed, without out= and the values of secrets
    asked: dict[str, Any]  # what another command must also ask for, to carry this run on
    isolation: str
    plan: Plan
    sources: dict[str, str] = Field(default_factory=dict)  # by model, the folder that its weights were found in
    job_sources: dict[str, str] = Field(default_factory=dict)  # by path, a digest of each that the command reads
    stacks: list[Stack]  # the baseline, then each candidate
    compared: list[str] = Field(default_factory=list)  # the two runs or logs that `compare` made it of

    @property
    def baseline(self) -> Stack:
        """The stack that the others are compared with."""
        return self.stacks[0]

    @property
    def candidates(self) -> list[Stack]:
        """The stacks that get a verdict. With no candidate named, the baseline is its own."""
        return self.stacks[1:] or self.stacks

"""A package's history, in a copy of its repository. The user's own is only ever read."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from runner.config.record import digest
from runner.config.secrets import without_credentials
from runner.errors import UsageError
from runner.stacks import pins
from runner.stacks.pins import Pin


class Repository:
    def __init__(self, source: str, home: Path) -> None:
        address, mark, fragment = source.removeprefix("git+").partition("#")
        self._fragment, self._shown = mark + fragment, without_credentials(address)
        self._path = home / f"repository-{digest(self._shown)[:6]}.git"
        self._variables = pins.git_credentials([Pin("", "url", f"git+{address}", "")])
        if not self._path.exists():
            home.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(partial := self._path.with_suffix(".partial"), ignore_errors=True)
            origin = str(Path(self._shown).expanduser()) if self._shown.startswith("~") else self._shown
            self._git("clone", "--mirror", "--quiet", "--", origin, str(partial), within=Path())
            partial.rename(self._path)
        else:
            self._git("fetch", "--quiet", "--no-prune", "origin")

    def commit_of(self, pin: Pin) -> str:
        """A release's is its tag's, and a checkout's the one that it has checked out."""
        if pin.kind == "version":
            version = re.escape(pin.value.partition("+")[0])
            tags = [tag for tag in self._git("tag").split() if re.fullmatch(rf"(.*[-_/])?v?{version}", tag)]
            if not tags:
                raise UsageError(
                    f"{self._shown} has no tag for {pin.package} {pin.value}. Fetch its tags, or pin commits."
                )
            ref = min(tags, key=len)
        elif source_of(pin) is None:
            raise UsageError(f"A wheel or an archive of {pin.package} names no commit. Pin its version, or a git ref.")
        else:
            ref = (
                self._git("rev-parse", "HEAD", within=Path(pin.value)) if pin.kind == "local" else _split(pin.value)[1]
            )
        commit = self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        self._git("update-ref", f"refs/heads/end-{commit}", commit)  # so that uv can fetch one that no branch has
        return commit

    def pin(self, commit: str) -> str:
        return f"git+{self._path.as_uri()}@{commit}{self._fragment}"

    def is_before(self, one: str, other: str) -> bool:
        """Of two that are on different branches, the older."""
        base = self._git("merge-base", one, other)
        dates = [int(self._git("show", "--no-patch", "--format=%ct", commit)) for commit in (one, other)]
        return base == one or (base != other and dates[0] <= dates[1])

    def line(self, early: str, late: str) -> list[str]:
        """From one to the other along first parents, by way of where their branches part."""
        commits = self._git("rev-list", "--first-parent", "--reverse", f"{early}..{late}").split()
        return list(dict.fromkeys([early, *(self.parents(commits[0])[:1] if commits else []), *commits]))

    def all_between(self, early: str, late: str) -> list[str]:
        return self._git("rev-list", "--reverse", "--topo-order", f"{early}..{late}").split()[:-1]

    def parents(self, commit: str) -> list[str]:
        return self._git("rev-list", "--parents", "--max-count=1", commit).split()[1:]

    def subject(self, commit: str) -> str:
        return self._git("show", "--no-patch", "--format=%s", commit)

    def _git(self, *arguments: str, within: Path | None = None) -> str:
        variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
        done = subprocess.run(
            ["git", *arguments],
            cwd=within or self._path,
            env=variables | self._variables | {"GIT_TERMINAL_PROMPT": "0"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            said = without_credentials(" ".join(done.stderr.split()))
            raise UsageError(f"git {arguments[0]} fails for {self._shown} ({said}). Check that it holds both ends.")
        return done.stdout.strip()


def source_of(pin: Pin) -> str | None:
    """The repository that a pin itself names."""
    if pin.kind == "local":
        return pin.value if Path(pin.value, ".git").exists() else None
    return _split(pin.value)[0] if pin.value.startswith("git+") else None


def _split(url: str) -> tuple[str, str]:
    """The address with any fragment, and the ref."""
    found = re.fullmatch(r"([^:]+://[^/]*/[^@#]*)(?:@([^#]+))?(#.*)?", url)
    return (found[1] + (found[3] or ""), found[2] or "HEAD") if found else (url, "HEAD")

"""Reads a package's git history, in a clone of its repository. The user's own checkout is never changed."""

from __future__ import annotations

import functools
import mimetypes
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from runner.config.record import digest
from runner.config.secrets import without_credentials
from runner.errors import UsageError
from runner.stacks import pins
from runner.stacks.pins import Pin

# Fixed, so that a command that is repeated makes the same commits, and finds its trials again.
_SIGNATURE = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "bisect"), ("EMAIL", "bisect@localhost"), ("DATE", "2000-01-01T00:00:00Z"))
}


class Repository:
    """A mirror of a repository, kept under `home`. Each method raises UsageError if git fails."""

    def __init__(self, source: str, home: Path) -> None:
        address, hash_sign, fragment = source.removeprefix("git+").partition("#")
        self._fragment = hash_sign + fragment
        self._address = without_credentials(address)
        self._path = home / f"repository-{digest(self._address)[:6]}.git"
        self._credentials = pins.git_credentials([Pin("", "url", f"git+{address}", "")])
        if self._path.exists():
            self._git("fetch", "--quiet", "--no-prune", "origin")
        else:
            self._clone()

    def commit_of(self, pin: Pin) -> str:
        """Finds the commit of a pin: a release's tag, a checkout's HEAD, or a git URL's ref."""
        if pin.kind == "version":
            ref = self._release_tag(pin)
        elif source_of(pin) is None:
            raise UsageError(f"A wheel or an archive of {pin.package} names no commit. Pin its version, or a git ref.")
        elif pin.kind == "local":
            ref = self._git("rev-parse", "HEAD", cwd=Path(pin.value))
        else:
            _, ref = _split_url(pin.value)
        commit = self._git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        self._git("update-ref", f"refs/heads/end-{commit}", commit)  # so that uv can fetch one that no branch has
        return commit

    def pin(self, commit: str) -> str:
        """Returns a pin that installs this commit from the mirror."""
        if self._missing_objects:
            commit = self._copy_without_history(commit)
        return f"git+{self._path.as_uri()}@{commit}{self._fragment}"

    def is_before(self, first: str, second: str) -> bool:
        """Tells whether `first` is an ancestor of `second`, or is the older of two on different branches."""
        base = self._git("merge-base", first, second)
        if base == first:
            return True
        if base == second:
            return False
        return self._commit_time(first) <= self._commit_time(second)

    def first_parent_history(self, early: str, late: str) -> list[str]:
        """Lists the commits from `early` to `late` along first parents, through the one where their branches part."""
        commits = self._git("rev-list", "--first-parent", "--reverse", f"{early}..{late}").split()
        fork_point = self.parents(commits[0])[:1] if commits else []
        return list(dict.fromkeys([early, *fork_point, *commits]))

    def all_between(self, early: str, late: str) -> list[str]:
        """Lists every commit between two, including merged ones, without the ends."""
        return self._git("rev-list", "--reverse", "--topo-order", f"{early}..{late}").split()[:-1]

    def parents(self, commit: str) -> list[str]:
        """Lists a commit's parents, the first parent first."""
        return self._git("rev-list", "--parents", "--max-count=1", commit).split()[1:]

    def subject(self, commit: str) -> str:
        """Returns the first line of a commit's message."""
        return self._git("show", "--no-patch", "--format=%s", commit)

    @functools.cached_property
    def _missing_objects(self) -> set[str]:
        """Those that the history names and the repository lacks, as in a clone that left out large files."""
        listed = self._git("rev-list", "--quiet", "--objects", "--missing=print", "--all")
        return {line.removeprefix("?") for line in listed.splitlines()}

    def _copy_without_history(self, commit: str) -> str:
        """Makes a commit of the same files, less any missing pictures. uv cannot fetch one whose history has gaps."""
        index = {"GIT_INDEX_FILE": str(self._path / "bisect-index"), "GIT_WORK_TREE": str(self._path)}
        self._git("read-tree", commit, variables=index)
        for entry in filter(None, self._git("ls-tree", "-r", "-z", commit).split("\0")):
            details, _, path = entry.partition("\t")
            if details.split()[2] not in self._missing_objects:
                continue
            if not _is_a_picture(path):
                raise UsageError(f"{self._address} lacks {path} at {commit[:10]}. Give a full clone, or its URL.")
            self._git("update-index", "--force-remove", "--", path, variables=index)
        tree = self._git("write-tree", variables=index)
        copy = self._git("commit-tree", "--no-gpg-sign", "-m", f"The files of {commit}", tree, variables=_SIGNATURE)
        self._git("update-ref", f"refs/heads/files-of-{commit}", copy)
        return copy

    def _clone(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        origin = str(Path(self._address).expanduser()) if self._address.startswith("~") else self._address
        self._git("clone", "--mirror", "--quiet", "--", origin, str(partial), cwd=Path())
        partial.rename(self._path)

    def _release_tag(self, pin: Pin) -> str:
        version = re.escape(pin.value.partition("+")[0])
        tags = [tag for tag in self._git("tag").split() if re.fullmatch(rf"(.*[-_/])?v?{version}", tag)]
        if not tags:
            raise UsageError(
                f"{self._address} has no tag for {pin.package} {pin.value}. Fetch its tags, or pin commits."
            )
        return min(tags, key=len)

    def _commit_time(self, commit: str) -> int:
        return int(self._git("show", "--no-patch", "--format=%ct", commit))

    def _git(self, *arguments: str, cwd: Path | None = None, variables: Mapping[str, str] | None = None) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
        result = subprocess.run(
            ["git", *arguments],
            cwd=cwd or self._path,
            env={**inherited, **self._credentials, "GIT_TERMINAL_PROMPT": "0", **(variables or {})},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode:
            stderr = without_credentials(" ".join(result.stderr.split()))
            raise UsageError(f"git {arguments[0]} fails for {self._address} ({stderr}). Check that it holds both ends.")
        return result.stdout.strip()


def source_of(pin: Pin) -> str | None:
    """Returns the repository that a pin itself names, if it names one."""
    if pin.kind == "local":
        return pin.value if Path(pin.value, ".git").exists() else None
    if not pin.value.startswith("git+"):
        return None
    address, _ = _split_url(pin.value)
    return address


def _is_a_picture(path: str) -> bool:
    kind, _ = mimetypes.guess_type(path)
    return kind is not None and kind.startswith(("image/", "video/"))


def _split_url(url: str) -> tuple[str, str]:
    """Splits a git URL into its address, with any fragment, and its ref."""
    match = re.fullmatch(r"([^:]+://[^/]*/[^@#]*)(?:@([^#]+))?(#.*)?", url)
    if match is None:
        return url, "HEAD"
    address, ref, fragment = match.groups("")
    return address + fragment, ref or "HEAD"

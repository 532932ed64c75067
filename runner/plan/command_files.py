"""The files that a user's command reads where they lie, so that a run is not carried on over a change to one."""

from __future__ import annotations

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.config.settings import CommandSettings

_MOST_FILES = 10_000
_LARGEST_READ = 1 << 24  # of a larger file, such as a data set, the size and time stand for the content
_SHELL_SCRIPTS = (".sh", ".bash")
_CONFIGS = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".ini", ".cfg", ".env")
_WORD = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|(>|(?:\\.|[^\s"'<>|&;(),=\[\]])+)""")
_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")
# What follows one of these is written by the job: a redirection, tee, or an option or key such as --output_dir.
_BEFORE_AN_OUTPUT = re.compile(r">|tee|-o|(?:[-\w.]*[-_.])?(?:out|output|log|logging|save|cache|metrics)(?:[-_]\w+)?:?")


def named(command: CommandSettings) -> list[Path]:
    """The files that the command names, and those that its shell scripts and configs name in turn."""
    found: dict[Path, None] = {}
    texts = [command.run, command.prepare or ""]
    if command.config:
        texts.append(text_of(Path(command.config).expanduser()))
    metrics = Path(command.metrics).absolute() if command.metrics else None
    while texts and len(found) < _MOST_FILES:
        for path in itertools.islice(_files_named_in(texts.pop()), _MOST_FILES):
            if path not in found and not (metrics and path.is_relative_to(metrics)):
                found[path] = None
                if path.suffix in (*_SHELL_SCRIPTS, ".yaml", ".yml", ".toml"):
                    texts.append(text_of(path))
    return list(found)


def digests(command: CommandSettings) -> dict[str, str]:
    """Of the files that it names, and of the modules beside its scripts."""
    files = named(command)
    roots = {path.parent for path in files if path.suffix == ".py"}
    for module in re.findall(r"(?<!\S)-m\s+(\w+)", command.run):
        if Path(module).is_dir() or Path(f"{module}.py").is_file():
            roots.add(Path.cwd())
    modules = itertools.islice((path for root in sorted(roots) for path in _modules_in(root)), _MOST_FILES)
    return {str(path): _digest(path) for path in (*files, *modules)}


def changes(stored: Mapping[str, str]) -> list[str]:
    """Only of the files that were there at the start, since a job can write modules into its checkpoints."""
    found = []
    for name, digest in stored.items():
        if not os.path.isfile(name):  # noqa: PTH113
            found.append(f"{name} has been deleted since")
        elif _digest(Path(name)) != digest:
            found.append(f"{name} has been edited since")
    return found


def text_of(path: Path) -> str:
    if not os.access(path, os.R_OK) or path.stat().st_size > _LARGEST_READ:
        return ""
    return path.read_text(encoding="utf-8", errors="replace")


def _files_named_in(text: str) -> Iterator[Path]:
    """Uses os.path, which takes a word that can be no path, such as a long sentence, for a file that is not there."""
    words = ["".join(groups) for groups in _WORD.findall(_PLACEHOLDER.sub("*", text))]
    folders = [str(Path.cwd())]
    for before, word in itertools.pairwise(["", *words]):
        pattern = os.path.expanduser(os.path.expandvars(re.sub(r"\\(.)", r"\1", word)))  # noqa: PTH111
        is_an_input = "conf" in before or pattern.endswith((".py", *_SHELL_SCRIPTS))
        if _BEFORE_AN_OUTPUT.fullmatch(before) and (before == ">" or not is_an_input):
            continue
        if pattern.startswith("*") or not pattern.strip("./") or "\0" in pattern:
            continue
        for name in [os.path.join(folder, pattern) for folder in folders]:  # noqa: PTH118
            for match in glob.glob(glob.escape(name).replace("[*]", "*")):  # noqa: PTH207
                if before == "cd":
                    folders.append(match)
                elif os.path.isfile(match) and not match.startswith(("/proc/", "/sys/")):  # noqa: PTH113
                    yield Path(match)
                elif os.path.isdir(match) and re.search("conf|cfg", before):  # noqa: PTH112
                    yield from (path for path in Path(match).rglob("*") if path.suffix in _CONFIGS and path.is_file())


def _modules_in(folder: Path) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    yield from sorted(path for path in folder.glob("*.py") if path.is_file() and path.name != "zero_to_fp32.py")
    for inner in sorted(folder.iterdir()):
        if inner.name.isidentifier() and not inner.is_symlink() and any(inner.glob("*.py")):
            yield from _modules_in(inner)


def _digest(path: Path) -> str:
    status = path.stat()
    if status.st_size > _LARGEST_READ or not os.access(path, os.R_OK):
        return f"{status.st_size} bytes, written at {status.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

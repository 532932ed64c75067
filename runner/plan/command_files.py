"""Finds the files that a user's command reads in place, so that a run is not resumed after one of them changed."""

from __future__ import annotations

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.config.settings import CommandSettings

_MAX_FILES = 10_000
_MAX_READ_BYTES = 1 << 24  # a larger file, such as a data set, is identified by its size and modification time
_SHELL_SUFFIXES = (".sh", ".bash")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".gin", ".ini", ".cfg", ".env")
_WORD = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|(>|(?:\\.|[^\s"'<>|&;(),=\[\]])+)""")
_PLACEHOLDER = re.compile(r"\{\{\s*\w+\s*\}\}")
# What follows one of these is written by the job: a redirection, tee, or an option or key such as --output_dir.
_BEFORE_AN_OUTPUT = re.compile(r">|tee|-o|(?:[-\w.]*[-_.])?(?:out|output|log|logging|save|cache|metrics)(?:[-_]\w+)?:?")


def input_files(command: CommandSettings) -> list[Path]:
    """Lists the files that the command names, and those that its shell scripts and configs name."""
    paths: dict[Path, None] = {}  # an ordered set
    unsearched_texts = [command.run, command.prepare or "", command.resume or ""]
    if command.config:
        unsearched_texts.append(read_text(Path(command.config).expanduser()))
    metrics = Path(command.metrics).absolute() if command.metrics else None
    while unsearched_texts and len(paths) < _MAX_FILES:
        for path in itertools.islice(_files_named_in(unsearched_texts.pop()), _MAX_FILES):
            is_metrics = metrics is not None and path.is_relative_to(metrics)
            if path in paths or is_metrics:
                continue
            paths[path] = None
            if path.suffix in (*_SHELL_SUFFIXES, ".yaml", ".yml", ".toml"):
                unsearched_texts.append(read_text(path))
    return list(paths)


def digests(command: CommandSettings) -> dict[str, str]:
    """Returns a digest, by path, of each input file of the command and each Python module beside its scripts."""
    files = input_files(command)
    roots = {path.parent for path in files if path.suffix == ".py"}
    for module in re.findall(r"(?<!\S)-m\s+(\w+)", command.run):
        if Path(module).is_dir() or Path(f"{module}.py").is_file():
            roots.add(Path.cwd())
    modules = itertools.islice((path for root in sorted(roots) for path in _modules_in(root)), _MAX_FILES)
    return {str(path): _digest(path) for path in (*files, *modules)}


def changes(stored: Mapping[str, str]) -> list[str]:
    """Describes each file that has changed since `digests` returned `stored`.

    New files are ignored, since a job can write modules into its checkpoints.
    """
    descriptions = []
    for name, digest in stored.items():
        if not os.path.isfile(name):  # noqa: PTH113
            descriptions.append(f"{name} has been deleted since")
        elif _digest(Path(name)) != digest:
            descriptions.append(f"{name} has been edited since")
    return descriptions


def read_text(path: Path) -> str:
    """Returns a file's text, or an empty string if it is unreadable or too large."""
    if not os.access(path, os.R_OK) or path.stat().st_size > _MAX_READ_BYTES:
        return ""
    return path.read_text(encoding="utf-8", errors="replace")


def without_comments(text: str) -> str:
    """Removes those of a shell script, a Python script or YAML."""
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def _files_named_in(text: str) -> Iterator[Path]:
    """Finds the existing files that the words of a command or a config name.

    It uses os.path, since pathlib raises for a word that cannot be a path, such as a long sentence.
    """
    words = ["".join(groups) for groups in _WORD.findall(_PLACEHOLDER.sub("*", text))]
    folders = [str(Path.cwd())]
    for previous_word, word in itertools.pairwise(["", *words]):
        unescaped = re.sub(r"\\(.)", r"\1", word)
        pattern = os.path.expanduser(os.path.expandvars(unescaped))  # noqa: PTH111
        if _is_output(previous_word, pattern):
            continue
        if pattern.startswith("*") or not pattern.strip("./") or "\0" in pattern:
            continue
        for match in _glob(pattern, folders):
            if previous_word == "cd":
                folders.append(match)
            elif os.path.isfile(match) and not match.startswith(("/proc/", "/sys/")):  # noqa: PTH113
                yield Path(match)
            elif os.path.isdir(match) and re.search("conf|cfg", previous_word):  # noqa: PTH112
                yield from _configs_in(Path(match))


def _is_output(previous_word: str, pattern: str) -> bool:
    if previous_word == ">":
        return True
    if "conf" in previous_word or pattern.endswith((".py", *_SHELL_SUFFIXES)):
        return False
    return _BEFORE_AN_OUTPUT.fullmatch(previous_word) is not None


def _glob(pattern: str, folders: list[str]) -> list[str]:
    """Matches the pattern in each folder, with `*` as the only wildcard."""
    matches = []
    for folder in folders:
        escaped = glob.escape(os.path.join(folder, pattern))  # noqa: PTH118
        matches += glob.glob(escaped.replace("[*]", "*"))  # noqa: PTH207
    return matches


def _configs_in(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix in _CONFIG_SUFFIXES and path.is_file())


def _modules_in(folder: Path) -> Iterator[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    yield from sorted(path for path in folder.glob("*.py") if path.is_file() and path.name != "zero_to_fp32.py")
    for child in sorted(folder.iterdir()):
        if child.name.isidentifier() and not child.is_symlink() and any(child.glob("*.py")):
            yield from _modules_in(child)


def _digest(path: Path) -> str:
    status = path.stat()
    if status.st_size > _MAX_READ_BYTES or not os.access(path, os.R_OK):
        return f"{status.st_size} bytes, written at {status.st_mtime_ns}"
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]

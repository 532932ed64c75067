"""The files that a user's command reads where they lie, so that a run is not carried on over an edit to one."""

from __future__ import annotations

import contextlib
import itertools
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from runner.plan.settings import Command
from runner.stacks.local_sources import file_digest

_MOST_MODULES = 10_000
_SCRIPTS, _CONFIGS = (".py", ".sh"), (".yaml", ".yml", ".toml")


def digests(command: Command) -> dict[str, str]:
    """Of the scripts and configs that it names, and the modules beside them."""
    found = {}
    with contextlib.suppress(ValueError, OSError):
        running, preparing = _words(command.run), _words(command.prepare or "")
        named = [word for word in (*running, *preparing) if word.endswith(_SCRIPTS)]
        named += [word for word in running if word.endswith(_CONFIGS) and word not in preparing]  # which may write it
        files = list(filter(Path.is_file, map(Path, named)))
        modules = [Path(name.partition(".")[0]) for flag, name in itertools.pairwise(running) if flag == "-m"]
        roots = {path.parent for path in files if path.suffix == ".py"}
        roots |= {Path() for module in modules if module.is_dir() or module.with_suffix(".py").is_file()}
        beside = (path for root in sorted(roots) for path in _modules_in(root))
        for path in itertools.chain(files, itertools.islice(beside, _MOST_MODULES)):
            found[str(path.absolute())] = file_digest(path)[:16]
    return found


def edited(stored: Mapping[str, str]) -> list[str]:
    """Only of those that were there at the start, since a job can write modules into its checkpoints."""
    return [name for name, known in stored.items() if Path(name).is_file() and file_digest(Path(name))[:16] != known]


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    return [word.rpartition("=")[2] for word in lexer]


def _modules_in(folder: Path) -> Iterator[Path]:
    yield from sorted(path for path in folder.glob("*.py") if path.is_file() and path.name != "zero_to_fp32.py")
    for inner in sorted(folder.iterdir()):
        if inner.name.isidentifier() and not inner.is_symlink() and any(inner.glob("*.py")):
            yield from _modules_in(inner)

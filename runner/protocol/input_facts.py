"""`facts.json`, which describes a folder of weights, batches or compiled ops, and marks it as complete."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .files import has_entry, write_atomically
from .version import FORMAT

FACTS_FILE = "facts.json"  # written last into a folder of weights or batches, so its presence says that it is whole


def write_facts(folder: Path, **facts: Any) -> None:
    """Marks the folder as complete, and records the size of each of its files."""
    sizes = {path.name: path.stat().st_size for path in input_files(folder) if not path.is_symlink()}
    write_atomically(folder / FACTS_FILE, json.dumps({"format": FORMAT, **facts, "sizes": sizes}, indent=1))


def input_files(folder: Path) -> list[Path]:
    """The folder's files, without the facts and temporary files."""
    files = (path for path in folder.iterdir() if not path.is_dir())
    return sorted(path for path in files if path.name != FACTS_FILE and not path.name.startswith("."))


def is_whole(folder: Path) -> bool:
    """Whether an input was finished, and has not been cut short since."""
    try:
        sizes = has_entry(folder, FACTS_FILE) and read_facts(folder).get("sizes", {})
        return sizes is not False and all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, AttributeError):
        return False


def read_facts(folder: Path) -> dict[str, Any]:
    """What `write_facts` stored. Raises OSError or ValueError if it is missing or damaged."""
    facts: dict[str, Any] = json.loads((folder / FACTS_FILE).read_bytes())
    return facts

"""A parsed config file: its values, where each key is, and which syntax slips were tolerated."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import UsageError

MOST_BYTES = 1 << 20
MAX_DEPTH = 32
MOST_VALUES = 100_000
PLACEHOLDER = re.compile(r"\$\{[^}\n]*\}?|\{\{[^}\n]*\}\}|\$[A-Za-z_]\w*")
Keys = tuple[str, ...]


@dataclass
class Document:
    """A config file's text, and what a parser has learnt about it. Every offset is an index into `text`.

    Attributes:
        content: The parsed values.
        key_offsets: Where each key is, by its path from the top level.
        tolerated: Warnings about slips that did not stop parsing, each with the offset of its first occurrence.
    """

    path: Path
    text: str
    content: Any = None
    key_offsets: dict[Keys, int] = field(default_factory=dict)
    tolerated: dict[str, int] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Document:
        """Read and decode a file, without parsing it. Raises UsageError if it is unreadable, too large or not text."""
        try:
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a file. Name a DeepSpeed config, as JSON or YAML.")
            raw = read_within_limit(path)
        except OSError as error:
            raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
        text, tolerated = _decode(raw)
        if "\0" in text:
            raise UsageError(f"{path} is not text. Name a DeepSpeed config, saved as UTF-8.")
        return cls(path, re.sub(r"\r\n?", "\n", text), tolerated={tolerated: 0} if tolerated else {})

    def line(self, offset: int) -> int:
        """Return the line number of an offset."""
        return self.text.count("\n", 0, offset) + 1

    def position(self, offset: int) -> str:
        """Word an offset as "FILE, line L, column C"."""
        column = offset - self.text.rfind("\n", 0, offset)
        return f"{self.path}, line {self.line(offset)}, column {column}"

    def key_position(self, keys: Keys) -> str:
        """Word where a key is, or name only the file if it has no such key."""
        return self.position(self.key_offsets[keys]) if keys in self.key_offsets else str(self.path)

    def error_at(self, offset: int, problem: str) -> UsageError:
        """Make the error for a problem at an offset."""
        return UsageError(f"{self.position(offset)}: {problem}")

    def tolerate(self, offset: int, sentence: str) -> None:
        """Note a warning about a slip. Only its first occurrence is kept."""
        self.tolerated.setdefault(sentence, offset)

    def record_key(self, keys: Keys, offset: int) -> None:
        """Note where a key is. Raises UsageError if it is a duplicate."""
        if keys in self.key_offsets and not is_a_comment(keys[-1]):
            first = self.line(self.key_offsets[keys])
            raise self.error_at(offset, f"the key {keys[-1]} is a duplicate of the one on line {first}. Keep one.")
        self.key_offsets[keys] = offset

    def placeholder_error(self, offset: int, placeholder: str) -> UsageError:
        """Make the error for a template placeholder such as ${stage}."""
        return self.error_at(offset, f"{placeholder} is a placeholder that was never filled in. Write its value.")

    def depth_error(self, offset: int) -> UsageError:
        """Make the error for values that nest too deeply."""
        return self.error_at(offset, f"it nests deeper than the limit of {MAX_DEPTH}. Check that it is the right file.")


def read_within_limit(path: Path) -> bytes:
    """Read a config file's bytes. Raises UsageError if there are more than MOST_BYTES."""
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise UsageError(f"{path} is above the limit of 1 MiB for a config. Check that it is the right file.")
    return raw


def is_a_comment(key: str) -> bool:
    """Tell whether a key, such as "_comment", only stands in for the comments that JSON lacks."""
    return re.match(r"_|//|#|\$?comments?$|\$schema$", key) is not None


def _decode(raw: bytes) -> tuple[str, str]:
    """Return the text, and a warning about its encoding, which is empty for plain UTF-8."""
    if json.detect_encoding(raw) == "utf-16":
        return raw.decode("utf-16", errors="replace"), "it is UTF-16, which DeepSpeed and transformers reject."
    if raw.startswith(codecs.BOM_UTF8):
        return raw.decode("utf-8-sig", errors="replace"), "transformers rejects its byte-order mark."
    try:
        return raw.decode(), ""
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace"), "it is not UTF-8, which DeepSpeed rejects; read as Windows-1252."

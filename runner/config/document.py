"""A config file as parsed: its values, where each key stands, and what was forgiven."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import UsageError

MOST_BYTES = 1 << 20
MOST_DEPTH = 32
MOST_VALUES = 100_000
PLACEHOLDER = re.compile(r"\$\{[^}\n]*\}?|\{\{[^}\n]*\}\}|\$[A-Za-z_]\w*")
Keys = tuple[str, ...]


@dataclass
class Document:
    path: Path
    text: str
    content: Any = None
    places: dict[Keys, int] = field(default_factory=dict)  # offsets into the text
    forgiven: dict[str, int] = field(default_factory=dict)  # a sentence, and the first offset that it is about

    @classmethod
    def load(cls, path: Path) -> Document:
        try:
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a file. Name a DeepSpeed config, as JSON or YAML.")
            raw = read_within_limit(path)
        except OSError as error:
            raise UsageError(f"{path} cannot be read ({error.strerror}). Check the path.") from None
        text, forgiven = _decoded(raw)
        if "\0" in text:
            raise UsageError(f"{path} is not text. Name a DeepSpeed config, saved as UTF-8.")
        return cls(path, re.sub(r"\r\n?", "\n", text), forgiven={forgiven: 0} if forgiven else {})

    def line(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def at(self, offset: int) -> str:
        column = offset - self.text.rfind("\n", 0, offset)
        return f"{self.path}, line {self.line(offset)}, column {column}"

    def of(self, keys: Keys) -> str:
        return self.at(self.places[keys]) if keys in self.places else str(self.path)

    def refuse(self, offset: int, problem: str) -> UsageError:
        return UsageError(f"{self.at(offset)}: {problem}")

    def forgive(self, offset: int, sentence: str) -> None:
        self.forgiven.setdefault(sentence, offset)

    def place(self, keys: Keys, offset: int) -> None:
        if keys in self.places and not is_a_comment(keys[-1]):
            first = self.line(self.places[keys])
            raise self.refuse(offset, f"the key {keys[-1]} is a duplicate of the one on line {first}. Keep one.")
        self.places[keys] = offset

    def unfilled(self, offset: int, placeholder: str) -> UsageError:
        return self.refuse(offset, f"{placeholder} is a placeholder that was never filled in. Write its value.")

    def too_deep(self, offset: int) -> UsageError:
        return self.refuse(offset, f"it nests deeper than the limit of {MOST_DEPTH}. Check that it is the right file.")


def read_within_limit(path: Path) -> bytes:
    with path.open("rb") as file:
        raw = file.read(MOST_BYTES + 1)
    if len(raw) > MOST_BYTES:
        raise UsageError(f"{path} is above the limit of 1 MiB for a config. Check that it is the right file.")
    return raw


def is_a_comment(key: str) -> bool:
    return re.match(r"_|//|#|\$?comments?$|\$schema$", key) is not None


def _decoded(raw: bytes) -> tuple[str, str]:
    if json.detect_encoding(raw) == "utf-16":
        return raw.decode("utf-16", errors="replace"), "it is UTF-16, which DeepSpeed and transformers reject."
    if raw.startswith(codecs.BOM_UTF8):
        return raw.decode("utf-8-sig", errors="replace"), "transformers rejects its byte-order mark."
    try:
        return raw.decode(), ""
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace"), "it is not UTF-8, which DeepSpeed rejects; read as Windows-1252."

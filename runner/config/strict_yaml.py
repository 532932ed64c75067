"""YAML, without its surprises: `5e8` is a number, `010` is not 8, and a key that is given twice is refused."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import yaml

from runner.config.document import MAX_DEPTH, MOST_BYTES, MOST_VALUES, PLACEHOLDER, Document, Keys

_WORDS: dict[str, Any] = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_WORDS |= dict.fromkeys(("null", "~", ""))


def parse(document: Document) -> None:
    """Parse a document's text as YAML into its `content`. Raises UsageError, with the position, if it is invalid."""
    check_limits(document)
    try:
        root = yaml.compose(document.text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        offset = error.problem_mark.index if error.problem_mark else 0
        if placeholder := PLACEHOLDER.search(document.text, max(0, offset - 1), offset + 80):
            raise document.placeholder_error(placeholder.start(), placeholder[0]) from None
        advice = "Indent with spaces." if "\\t" in str(error.problem) else "Check the indentation, commas and brackets."
        raise document.error_at(offset, f"not valid YAML ({error.problem}). {advice}") from None
    except yaml.reader.ReaderError as error:
        raise document.error_at(error.position, "a control character. Remove it.") from None
    document.content = _value(document, root, ()) if root else None


@dataclass
class _Size:
    """The size of a YAML node, with its aliases expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0


@dataclass
class _OpenCollection:
    start: yaml.CollectionStartEvent
    size: _Size
    children: int = 0

    def add(self, child: _Size) -> None:
        is_key = isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0
        self.children += 1
        self.size.values += child.values - 1 if is_key else child.values
        self.size.characters += child.characters
        self.size.depth = max(self.size.depth, child.depth + 1)


def check_limits(document: Document) -> None:
    """Refuses YAML that is too deep or too large once its aliases are expanded. Syntax errors are left to the parser.

    It works on the stream of events, since a parser recurses, and what it builds may be too large to walk.
    """
    anchors: dict[str | None, _Size] = {}
    opened: list[_OpenCollection] = []
    with contextlib.suppress(yaml.YAMLError):
        for event in yaml.parse(document.text, yaml.BaseLoader):
            offset = event.start_mark.index if event.start_mark else 0
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append(_OpenCollection(event, _Size(depth=1)))
                anchors[event.anchor] = _Size(depth=MAX_DEPTH)  # an alias inside its own anchor nests without end
                if len(opened) > MAX_DEPTH:
                    raise document.depth_error(offset)
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                closed = opened.pop()
                size = anchors[closed.start.anchor] = closed.size
            elif isinstance(event, yaml.ScalarEvent):
                size = anchors[event.anchor] = _Size(characters=len(event.value))
            elif isinstance(event, yaml.AliasEvent):
                size = anchors.get(event.anchor, _Size())
            else:
                continue
            if len(opened) + size.depth > MAX_DEPTH:
                raise document.depth_error(offset)
            if opened:
                opened[-1].add(size)
                _check_size(document, opened[-1].size, offset)


def _check_size(document: Document, size: _Size, offset: int) -> None:
    for amount, limit, unit in ((size.values, MOST_VALUES, "values"), (size.characters, MOST_BYTES, "characters")):
        if amount > limit:
            problem = f"with its aliases it has over {limit:,} {unit}, which is the limit."
            raise document.error_at(offset, f"{problem} Repeat less, or check that it is the right file.")


def _value(document: Document, node: yaml.Node, keys: Keys) -> Any:
    offset = node.start_mark.index
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _unquoted_scalar(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(document, item, (*keys, str(index))) for index, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    explicit = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise document.placeholder_error(offset, document.text[offset : node.end_mark.index][:40])
        if not key.style and re.search(r'["]|^/', key.value):
            raise document.error_at(key.start_mark.index, "a stray character before this key. Comments begin with #.")
        document.record_key((*keys, key.value), key.start_mark.index)
        explicit[key.value] = _value(document, item, (*keys, key.value))
    sources = explicit.pop("<<", [])
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise document.error_at(
                document.key_offsets[(*keys, "<<")], "<< merges mappings only. Give it an alias of one."
            )
        merged = source | merged
    return merged | explicit


def _unquoted_scalar(text: str) -> Any:
    if re.fullmatch(r"[-+]?[0-9][0-9_]{0,30}", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)

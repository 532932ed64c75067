"""YAML, without its surprises: `5e8` is a number, `010` is not 8, and a key that is given twice is refused."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from runner.plan.configs.document import MOST_DEPTH, MOST_VALUES, PLACEHOLDER, Document, Keys

_WORDS: dict[str, Any] = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_WORDS |= dict.fromkeys(("null", "~", ""))


def parse(document: Document) -> None:
    try:
        _check_depth(document)
        root = yaml.compose(document.text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        offset = error.problem_mark.index if error.problem_mark else 0
        if placeholder := PLACEHOLDER.search(document.text, max(0, offset - 1), offset + 80):
            raise document.unfilled(placeholder.start(), placeholder[0]) from None
        cure = "Indent with spaces." if "\\t" in str(error.problem) else "Check the indentation, commas and brackets."
        raise document.refuse(offset, f"not valid YAML ({error.problem}). {cure}") from None
    except yaml.reader.ReaderError as error:
        raise document.refuse(error.position, "a control character. Remove it.") from None
    document.content = _value(document, root, (), itertools.count()) if root else None


def _check_depth(document: Document) -> None:
    """On the stream of events, since composing recurses."""
    depth = 0
    for event in yaml.parse(document.text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise document.too_deep(event.start_mark.index if event.start_mark else 0)


def _value(document: Document, node: yaml.Node, keys: Keys, counter: Iterator[int]) -> Any:
    offset = node.start_mark.index
    if len(keys) > MOST_DEPTH:
        raise document.too_deep(offset)
    if next(counter) > MOST_VALUES:
        raise document.refuse(offset, f"with its aliases it has over {MOST_VALUES:,} values, which is the limit.")
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style else _plain(node.value)
    if isinstance(node, yaml.SequenceNode):
        return [_value(document, item, (*keys, str(at)), counter) for at, item in enumerate(node.value)]
    merged: dict[str, Any] = {}
    own = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise document.unfilled(offset, document.text[offset : node.end_mark.index][:40])
        if not key.style and re.search(r'["]|^/', key.value):
            raise document.refuse(key.start_mark.index, "a stray character before this key. Comments begin with #.")
        document.place((*keys, key.value), key.start_mark.index)
        own[key.value] = _value(document, item, (*keys, key.value), counter)
    sources = own.pop("<<", [])
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise document.refuse(document.places[(*keys, "<<")], "<< merges mappings only. Give it an alias of one.")
        merged = source | merged
    return merged | own


def _plain(text: str) -> Any:
    if re.fullmatch(r"[-+]?[0-9][0-9_]{0,30}", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return _WORDS.get(text.lower(), text)

"""One JSON document: Trainer's trainer_state.json, a list of entries, or columns."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..errors import LogError
from ..log_file import LogFile
from ..names import EVALUATION_WORDS, meaning
from ..table import NAME_COLUMNS, Entry
from .base import LogFormat

_MAX_DEPTH = 100
_TOO_DEEP = f"it nests deeper than the limit of {_MAX_DEPTH}. Check that it is the right file"
_MAX_SEARCH_DEPTH = 4
_COMMENT = re.compile(r"^[ \t]*(?://|#).*", re.M)  # it leaves the line, so that errors count lines as an editor does
_DECODER = json.JSONDecoder(parse_int=float)
_WRAPPERS = ("metrics", "data", "logs")  # keys that add nothing to the names under them
_SETTINGS = ("config", "args", "hparams", "params", "hyperparameters")

_Fields = dict[str, Any]


class JsonDocument(LogFormat):
    """Lines that are only a comment are allowed."""

    order = 40
    may_drop_nans = True
    file_names = ("trainer_state.json",)
    preference = 10

    def recognises(self, file: LogFile) -> bool:
        if file.is_printed:
            return False
        first_line, _, rest = _COMMENT.sub("", file.head).lstrip().partition("\n")
        first_line = first_line.strip()
        if rest.strip() and object_on_a_line(first_line) is not None:  # JSON Lines
            return False
        return first_line in ("{", "[") or re.match(r'\{\s*"|\[\s*[{\[]', first_line) is not None

    def entries(self, file: LogFile) -> Iterator[Entry]:
        document = load(file)
        if isinstance(document, dict) and "log_history" in document:
            document = document["log_history"]
        found = False
        for fields in _entries(document, "", 0):
            found = True
            yield None, fields
        if not found and isinstance(document, dict):
            yield None, fields_of(document)


def load(file: LogFile) -> Any:
    """The whole document. Raises `LogError`, with the line, if it is not JSON."""
    text = _COMMENT.sub("", file.text) if "//" in file.text or "#" in file.text else file.text
    if re.search(rf"(?:[\[{{]\s*){{{_MAX_DEPTH}}}", text[:10_000]):
        raise LogError(_TOO_DEEP)
    try:
        return parse(text)
    except json.JSONDecodeError as error:
        cure = "Mend that line" if re.search(r"[\n\]}]", text[error.pos :].strip()) else "Was it cut short?"
        raise LogError(f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). {cure}") from None


def parse(text: str) -> Any:
    """JSON, with every number a float. Raises `LogError` if it nests too deeply."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise LogError(_TOO_DEEP) from None


def object_on_a_line(line: str) -> _Fields | None:
    """None unless the line is one JSON object."""
    if not line.startswith("{"):
        return None
    try:
        entry: _Fields = parse(line.removesuffix(","))
    except json.JSONDecodeError:
        return None
    return entry


def fields_of(entry: _Fields) -> _Fields:
    """Values by name: `{"eval": {"loss": 2}}` and `{"key": "eval/loss", "value": 2}` are both `eval/loss`."""
    if "value" in entry and (key := next((key for key in NAME_COLUMNS if key in entry), None)):
        rest = {name: value for name, value in entry.items() if name not in (key, "value")}
        return rest | {str(entry[key]): entry["value"]}
    if dict not in map(type, entry.values()):
        return entry
    fields = {}
    for name, value in entry.items():
        if not isinstance(value, dict):
            fields[name] = value
        elif name in _WRAPPERS:
            fields |= value
        else:
            fields |= {f"{name}/{inner_name}": inner for inner_name, inner in value.items()}
    return fields


def _entries(node: Any, name: str, depth: int) -> Iterator[_Fields]:
    """The entries in a part of the document, which is under the key `name`."""
    if isinstance(node, list):
        yield from _of_a_list(node, name)
    elif not isinstance(node, dict) or depth > _MAX_SEARCH_DEPTH:
        return
    elif isinstance(node.get("columns"), list) and isinstance(node.get("data"), list):  # pandas' and W&B's tables
        header = [str(column) for column in node["columns"]]
        yield from (dict(zip(header, row, strict=False)) for row in node["data"] if isinstance(row, list))
    elif _is_numbered(node):
        for step, value in node.items():
            yield {"step": step} | (fields_of(value) if isinstance(value, dict) else {name: value})
    else:
        yield from _of_an_object(node, name, depth)


def _of_a_list(items: list[Any], name: str) -> Iterator[_Fields]:
    label = _split_label(name)
    for item in items:
        if isinstance(item, dict) and "value" in item and item.keys().isdisjoint(NAME_COLUMNS):
            yield {name if key == "value" else key: value for key, value in item.items()}
        elif isinstance(item, dict):
            yield label | fields_of(item) if label else fields_of(item)
        elif isinstance(item, list) and len(item) == 2:
            yield {"step": item[0], name: item[1]}


def _of_an_object(node: _Fields, name: str, depth: int) -> Iterator[_Fields]:
    columns = {key: value for key, value in node.items() if _is_a_column(value)}
    if any(_is_the_step(key) and _is_numbered(value) for key, value in node.items()):  # pandas numbers the rows
        columns |= {key: list(value.values()) for key, value in node.items() if _is_numbered(value)}
    if columns:
        yield from _of_columns(columns, _split_label(name))
    for key, value in node.items():
        if key not in columns and key not in _SETTINGS:
            yield from _entries(value, key, depth + 1)


def _of_columns(columns: dict[str, list[Any]], label: _Fields) -> Iterator[_Fields]:
    """A shorter column, such as of evaluations, is taken to be evenly spaced and to end with the others."""
    length = max(map(len, columns.values()))
    counter = next((key for key in columns if _is_the_step(key)), None)
    for key, values in columns.items():
        is_the_loss = (found := meaning(key)) is not None and found.measure == "loss"
        if counter and is_the_loss and len(values) != len(columns[counter]):
            raise LogError(f"it has {len(values):,} values of {key} for {len(columns[counter]):,} steps. Give one each")
    rows = [dict(label) for _ in range(length)]
    for key, values in columns.items():
        for count, value in enumerate(values, start=1):
            rows[count * length // len(values) - 1][key] = value
    return iter(rows)


def _is_a_column(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and not isinstance(value[0], (dict, list))


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and len(value) > 0 and all(key.isdecimal() for key in value)


def _is_the_step(name: str) -> bool:
    found = meaning(name)
    return found is not None and found.measure == "step"


def _split_label(name: str) -> _Fields:
    """What is under a key such as `eval` or `val_history` is an evaluation's."""
    split = re.split(r"[\W_]", name.lower())[0]
    return {"split": split} if split in (*EVALUATION_WORDS, "test") else {}

"""Finds the keys of this DeepSpeed's config, by watching which ones it reads.

Half of them are fields of pydantic models, and the rest are read one by one from the dictionary. No list has them all.
This file imports nothing of ours, since the controller also runs it by itself in a stack.
"""

from __future__ import annotations

import contextlib
import enum
import inspect
import re
import typing
from typing import Any

_PASSED_ON = ("optimizer.params", "scheduler.params", "sequence_parallel_size")  # read outside the config's class
_SAYS_IT_IS_GONE = re.compile(r"removed|no longer", re.IGNORECASE)
_NEEDED = {"train_micro_batch_size_per_gpu": 1}


class _Watcher:
    """Collects the keys that are read while DeepSpeed builds its config."""

    def __init__(self) -> None:
        self.keys: dict[str, dict[str, Any]] = {}
        self.last_section = ""

    def note(self, path: str, default: Any) -> None:
        if isinstance(default, dict):
            self.keys.setdefault(path, {})
            for name, value in default.items():
                self.note(f"{path}.{name}", value)
        else:
            self.keys[path] = self.keys.get(path, {}) | {"default": _as_json(default)}

    def note_model(self, path: str, model: Any) -> None:
        """Notes the fields of a pydantic model, of either major version."""
        for name, field in _fields(model).items():
            key = f"{path}.{field.alias or name}".lstrip(".")
            kinds = _kinds(field.annotation)
            if inner := next((kind for kind in kinds if _fields(kind)), None):
                self.note_model(key, inner)
                continue
            extra = getattr(field, "json_schema_extra", None) or getattr(getattr(field, "field_info", {}), "extra", {})
            entry = {"default": _as_json(field.default), "choices": _choices(kinds)}
            entry["deprecated"] = bool(extra.get("deprecated"))
            if field.alias and field.alias != name:
                entry["alias"] = f"{path}.{name}"
            self.keys[key] = {fact: value for fact, value in entry.items() if value or fact == "default"}


class _Section(dict[str, Any]):
    """A part of a config that tells the watcher of each key that is looked up in it."""

    def __init__(self, content: dict[str, Any], path: str, watcher: _Watcher) -> None:
        super().__init__(content)
        self._path = path
        self._watcher = watcher

    def _looked_up(self, key: Any) -> str:
        path = f"{self._path}.{key}".lstrip(".")
        self._watcher.keys.setdefault(path, {})
        self._watcher.last_section = path
        return path

    def get(self, key: str, default: Any = None) -> Any:
        self._watcher.note(self._looked_up(key), default)
        return super().get(key, default)

    def __contains__(self, key: Any) -> bool:
        self._looked_up(key)
        return super().__contains__(key)

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        return _Keys(self)

    def __copy__(self) -> _Section:
        return self


class _Keys:
    """For `key in section.keys()`."""

    def __init__(self, section: _Section) -> None:
        self._section = section

    def __contains__(self, key: Any) -> bool:
        return key in self._section

    def __iter__(self) -> Any:
        return iter(self._section)


def read() -> dict[str, Any]:
    """Returns `keys`, which has what is known of each dotted key, and the names of `optimizers` and `schedulers`."""
    from deepspeed.runtime import config, lr_schedules

    watcher = _Watcher()
    _build_config({}, watcher)
    removed = _look_into([key for key in watcher.keys if "." not in key], watcher)
    removed += _look_into([key for key, facts in watcher.keys.items() if key.count(".") == 1 and not facts], watcher)
    for name in [key.removesuffix(".enabled") for key in watcher.keys if re.fullmatch(r"\w+\.enabled", key)]:
        for _ in range(2):  # the keys that the first pass finds can lead to more
            _turn_on(name, watcher)
    watcher.keys = {key: facts for key, facts in watcher.keys.items() if key not in removed}
    keys = {key.replace("bfloat16.", "bf16."): facts for key, facts in watcher.keys.items()}
    sections = {key[:end] for key in (*keys, *watcher.keys) for end, letter in enumerate(key) if letter == "."}
    return {
        "keys": {key: facts for key, facts in sorted(keys.items()) if key not in sections},
        "optimizers": sorted(config.DEEPSPEED_OPTIMIZERS),
        "schedulers": {name: _parameters(getattr(lr_schedules, name)) for name in lr_schedules.VALID_LR_SCHEDULES},
    }


def _look_into(keys: list[str], watcher: _Watcher) -> list[str]:
    """A key with no default may be a section, whose own keys are read only if it is there.

    Returns the keys that DeepSpeed looks for only to say that it has removed them.
    """
    removed = []
    for key in (key for key in keys if watcher.keys[key].get("default") is None):
        section, _, name = key.rpartition(".")
        content = {name: _Section({}, key, watcher)}
        try:
            _build_config({section: _Section(content, section, watcher)} if section else content, watcher)
        except Exception as error:  # most are no sections
            if _SAYS_IT_IS_GONE.search(str(error)):
                removed.append(key)
    return removed


def _turn_on(section: str, watcher: _Watcher) -> None:
    """Some keys are read only once their section is on, and holds others."""
    prefix = f"{section}."
    known = {key.removeprefix(prefix): facts for key, facts in watcher.keys.items() if key.startswith(prefix)}
    content = {name: facts.get("default") or 1 for name, facts in known.items() if "." not in name}
    with contextlib.suppress(Exception):
        _build_config({section: _Section(content | {"enabled": True}, section, watcher)}, watcher)


def lacks(schema: dict[str, Any], dotted: str) -> bool:
    """Whether DeepSpeed would refuse or ignore this key. It may name a section, or a part of a key's value."""
    if dotted.startswith(_PASSED_ON):
        return False
    for name, facts in schema["keys"].items():
        for known in (name, facts.get("alias", name)):
            if f"{known}.".startswith(f"{dotted}.") or (dotted.startswith(f"{known}.") and not facts.get("default")):
                return False
    return True


def _parameters(scheduler: Any) -> dict[str, Any]:
    parameters = inspect.signature(scheduler).parameters
    return {name: _as_json(parameter.default) for name, parameter in parameters.items() if name != "optimizer"}


def _build_config(content: dict[str, Any], watcher: _Watcher) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig
    from deepspeed.runtime.config_utils import DeepSpeedConfigModel

    construct = DeepSpeedConfigModel.__init__
    depth = 0

    def note_and_construct(model: Any, *arguments: Any, **values: Any) -> None:
        nonlocal depth
        if depth == 0:
            # A model is made from the section that was last looked up, unless its fields are themselves sections.
            is_top_level = _fields(type(model)).keys() <= watcher.keys.keys()
            watcher.note_model("" if is_top_level else watcher.last_section, type(model))
        depth += 1
        try:
            construct(model, *arguments, **values)
        finally:
            depth -= 1

    DeepSpeedConfigModel.__init__ = note_and_construct
    try:
        DeepSpeedConfig(_Section(_NEEDED | content, "", watcher))
    finally:
        DeepSpeedConfigModel.__init__ = construct


def _fields(kind: Any) -> dict[str, Any]:
    if not isinstance(kind, type):
        return {}
    return dict(getattr(kind, "model_fields", None) or getattr(kind, "__fields__", {}))


def _kinds(annotation: Any) -> list[Any]:
    """The types or literal values that an annotation allows."""
    if typing.get_origin(annotation) in (None, list, dict, tuple):
        return [annotation]
    return [kind for argument in typing.get_args(annotation) for kind in _kinds(argument)]


def _choices(kinds: list[Any]) -> list[Any]:
    choices: list[Any] = []
    for kind in kinds:
        if kind is bool:
            choices += [False, True]
        elif isinstance(kind, str):
            choices.append(kind)
        elif isinstance(kind, enum.EnumMeta):
            choices += map(_as_json, kind)
    return choices


def _as_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, bool | str) or value is None:
        return value
    if isinstance(value, int | float):
        return int(value) if float(value).is_integer() else value
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else None

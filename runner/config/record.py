"""The base of every typed record on the controller's side, and errors about them in the user's terms."""

from __future__ import annotations

import hashlib
import json
import typing
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runner.errors import UsageError, choose_from


class Record(BaseModel):
    """A frozen model that refuses unknown fields."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        validate_by_name=True,
        serialize_by_alias=True,
    )


def stored_as(key: str) -> Any:
    """Declares a required field whose key in a run folder differs from its name."""
    return Field(validation_alias=key, serialization_alias=key)


_R = TypeVar("_R", bound=Record)


def digest(value: Any) -> str:
    """Return a short, stable hash of a JSON-like value, for use as a cache key."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def validate(kind: type[_R], fields: Any, where: str = "") -> _R:
    """Build a record from the user's input. Raises UsageError for its first fault, prefixed with `where`."""
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        *parents, last = [str(part) for part in error["loc"]] or [""]
        prefix = "".join(f"{part}." for part in parents)
        owner = _nested_record_type(kind, parents)
        if error["type"] == "extra_forbidden":
            problem = f"{prefix}{last} is not a setting. {choose_from(last, owner.model_fields, prefix)}"
        elif error["type"] == "missing":
            problem = f"{prefix}{last} is missing. Add it."
        elif error["type"] == "literal_error" and last in owner.model_fields:
            choices = _literals(owner.model_fields[last].annotation)
            problem = f"{prefix}{last}={error['input']} is not valid. {choose_from(error['input'], choices)}"
        elif error["type"] == "value_error":
            problem = error["msg"].removeprefix("Value error, ")
        else:
            problem = f"{prefix}{last}={error['input']!r:.200} is not valid. {error['msg']}.".lstrip("=")
        raise UsageError(f"{where}: {problem}" if where else problem) from None


def _nested_record_type(kind: type[Record], path: list[str]) -> type[Record]:
    for name in path:
        annotation = kind.model_fields[name].annotation if name in kind.model_fields else None
        if isinstance(annotation, type) and issubclass(annotation, Record):
            kind = annotation
    return kind


def _literals(annotation: Any) -> list[str]:
    if isinstance(annotation, str):
        return [annotation]
    return [value for argument in typing.get_args(annotation) for value in _literals(argument)]

"""What the settings and the sections of a site file have in common."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from runner.config.record import Record
from runner.protocol.redaction import SECRET_NAME


def _reject_secrets(text: str) -> str:
    for name in re.findall(r"(\w+)=[\"']?[^\s$`\"']", text):
        if SECRET_NAME.search(name):
            raise ValueError(f"{name} is set where scripts would show it. Move it to site.env, or export it.")
    if re.search(r"https?://[^/\s$`]+@", text):
        raise ValueError("A URL holds a login where scripts would show it. Put it in a variable, as https://$TOKEN@.")
    return text


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Public = Annotated[str, AfterValidator(_reject_secrets)]
ANY_CASE = BeforeValidator(_in_lower_case)  # for a setting with a fixed set of choices


class Section(Record):
    """A section of a site file. A key that is left empty takes its default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None or key not in cls.model_fields}


def check_variable_names(variables: dict[str, Any], where: str) -> dict[str, Any]:
    """Return `variables`, or raise ValueError if a key is not a valid environment variable name."""
    if bad := [name for name in variables if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]:
        raise ValueError(f"{where}: '{bad[0]}' cannot name an environment variable. Use letters, digits and _.")
    return variables

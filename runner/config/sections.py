"""What the settings and the sections of a site file have in common."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from runner.config.record import Record
from runner.protocol.redaction import SECRET_NAME


def _holds_no_secret(text: str) -> str:
    for name in re.findall(r"(\w+)=[\"']?[^\s$`\"']", text):
        if SECRET_NAME.search(name):
            raise ValueError(f"{name} is set where scripts would show it. Move it to site.env, or export it.")
    if re.search(r"https?://[^/\s$`]+@", text):
        raise ValueError("A URL holds a login where scripts would show it. Put it in a variable, as https://$TOKEN@.")
    return text


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Public = Annotated[str, AfterValidator(_holds_no_secret)]
ANY_CASE = BeforeValidator(_in_lower_case)  # for a setting with a fixed set of choices


class Section(Record):
    @model_validator(mode="before")
    @classmethod
    def _an_empty_key_is_left_out(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None or key not in cls.model_fields}


def variable_names(given: dict[str, Any], where: str) -> dict[str, Any]:
    if bad := [name for name in given if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]:
        raise ValueError(f"{where}: '{bad[0]}' cannot name an environment variable. Use letters, digits and _.")
    return given

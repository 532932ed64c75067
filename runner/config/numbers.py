"""The kinds of number that settings take."""

from __future__ import annotations

from typing import Annotated

from pydantic import BeforeValidator, Field

# YAML reads `yes` as true, which must not pass for 1.
Whole = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

"""The keys of one DeepSpeed's config, as worker/compat/config_schema.py finds them."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from runner.config.record import Record


class ConfigKey(Record):
    """What is known of one key. Of one that is only looked for, nothing is."""

    default: Any = None
    choices: list[Any] = Field(default_factory=list)
    deprecated: bool = False
    alias: str | None = None  # another dotted name for it

    @property
    def has_a_default(self) -> bool:
        """Whether its default is known. That may be None."""
        return "default" in self.model_fields_set


class ConfigSchema(Record):
    """All that a config can hold."""

    keys: dict[str, ConfigKey]  # by dotted name
    optimizers: list[str]
    schedulers: dict[str, dict[str, Any]]  # the default of each parameter, or None if it has none

    def names(self) -> set[str]:
        """Every dotted name that it accepts."""
        return {*self.keys, *(key.alias for key in self.keys.values() if key.alias)}

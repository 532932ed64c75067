"""What the user asked of the baseline and of each candidate, before anything is resolved."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from packaging.utils import InvalidName, canonicalize_name
from pydantic import Field

from runner.config.record import Record
from runner.config.secrets import mask_secrets
from runner.config.site import Site
from runner.errors import UsageError
from runner.plan.overrides import split_values

BASELINE = "baseline"
WHOLE_STACK_KEYS = ("image", "python", "requirements")  # each can change any number of packages
_SOURCES = (*WHOLE_STACK_KEYS, "torch_index", "ds_config")
MAX_CANDIDATES = 100


class Side(Record):
    """One stack as the user described it.

    Attributes:
        name: The name of its folders: baseline, candidate, or candidate-1 and so on.
        pins: By package, a version, a git ref or a path.
        sources: Its other keys: image, python, requirements, torch_index and ds_config.
        env: Its environment variables.
        label: What sets a candidate apart, as the user typed it, without secrets.
    """

    name: str
    pins: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    label: str = BASELINE

    @property
    def named(self) -> dict[str, str]:
        """Its keys as on the command line, secrets included."""
        return self.pins | self.sources | {f"env.{name}": value for name, value in self.env.items()}

    @property
    def role(self) -> str:
        """Its prefix on the command line."""
        return self.name.partition("-")[0]


def parse(baseline: Mapping[str, Any], candidate: Mapping[str, Any]) -> list[Side]:
    """Returns the baseline, and then one candidate for each combination of the candidate's values.

    A candidate holds only the keys that were named for it. Raises UsageError for an invalid key or value.
    """
    return [_parse_baseline(baseline), *_parse_candidates(candidate)]


def _parse_baseline(raw: Mapping[str, Any]) -> Side:
    values_by_key = _flatten(raw, BASELINE)
    for key, values in values_by_key.items():
        if len(values) > 1:
            raise UsageError(f"baseline.{key} has {len(values)} values, but there is one baseline. Keep one.")
    return _make_side(BASELINE, {key: values[0] for key, values in values_by_key.items()})


def _parse_candidates(raw: Mapping[str, Any]) -> list[Side]:
    values_by_key = _flatten(raw, "candidate")
    if not values_by_key:
        return []
    total = math.prod(len(values) for values in values_by_key.values())
    if total > MAX_CANDIDATES:
        raise UsageError(
            f"That makes {total:,} candidates, above the limit of {MAX_CANDIDATES}. Use `bisect`, or fewer."
        )
    candidates = []
    for number, values in enumerate(itertools.product(*values_by_key.values()), start=1):
        name = "candidate" if total == 1 else f"candidate-{number}"
        candidates.append(_make_side(name, dict(zip(values_by_key, values, strict=True))))
    return candidates


def expand_site(side_keys: Mapping[str, Any], role: str, side_site: Site, run_site: Site) -> dict[str, Any]:
    """Replaces a side's `site` key with that site's environment variables and base image.

    Both sides share their jobs, so UsageError is raised if the site differs from the run's in anything else.
    """
    may_differ: Any = {"env": True, "containers": {"base"}}
    run_fields = run_site.model_dump(exclude=may_differ)
    for name, value in side_site.model_dump(exclude=may_differ, exclude_unset=True).items():
        merged = run_fields[name] | value if isinstance(value, dict) else value
        if merged != run_fields[name]:
            raise UsageError(
                f"{role}.site={side_keys['site']} differs from the run's site in {name}. Both sides share their jobs, "
                "so only env and containers.base can differ. Run once on each site, and `compare` the two folders."
            )
    side_env = side_keys.get("env", {})
    from_site = {f"env.{name}": str(value) for name, value in side_site.env.items() if name not in side_env}
    if side_site.containers.base:
        from_site["image"] = side_site.containers.base
    return from_site | {key: value for key, value in side_keys.items() if key != "site"}


def default_pins(stack: Mapping[str, Any]) -> dict[str, str]:
    """Reads the `stack` settings as a version for each package."""
    return {_package_name(name, "stack"): _require_text(value, f"stack.{name}") for name, value in stack.items()}


def _flatten(raw: Mapping[str, Any], role: str) -> dict[str, list[str]]:
    """Returns the values of each key, with keys as on the command line, such as `deepspeed` and `env.NAME`."""
    flat: dict[str, list[str]] = {}
    for key, value in raw.items():
        if key == "env" and isinstance(value, dict):
            for name, env_value in value.items():  # not split at commas, which are common in variables
                flat[f"env.{name}"] = [str(item) for item in _as_list(env_value)]
        elif key.startswith("env."):
            flat[key] = [str(value)]
        elif key == "env":
            raise UsageError(f"{role}.env needs a variable's name. Write {role}.env.NAME=VALUE.")
        else:
            values = []
            for item in _as_list(value):
                values += split_values(_require_text(item, f"{role}.{key}"))
            if not values:
                raise UsageError(f"{role}.{key} has no value. Give one, or leave the key out.")
            name = key if key in _SOURCES else _package_name(key, role)
            flat[name] = list(dict.fromkeys(values))
    return flat


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _make_side(name: str, named: dict[str, str]) -> Side:
    env = {key.removeprefix("env."): value for key, value in named.items() if key.startswith("env.")}
    sources = {key: value for key, value in named.items() if key in _SOURCES}
    pins = {key: value for key, value in named.items() if key not in _SOURCES and not key.startswith("env.")}
    for variable in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
            raise UsageError(f"'{variable}' cannot name an environment variable. Use letters, digits and _.")
    label = name if name == BASELINE else " ".join(f"{key}={value}" for key, value in mask_secrets(named).items())
    return Side(name=name, pins=pins, sources=sources, env=env, label=label)


def _package_name(name: str, role: str) -> str:
    try:
        return canonicalize_name(name, validate=True)
    except InvalidName:
        raise UsageError(f"{role}.{name} does not name a package. Write it as pip does, without extras.") from None


def _require_text(value: Any, where: str) -> str:
    if value is None:
        raise UsageError(f"{where} has no value. Give one, or leave the key out.")
    if not isinstance(value, str):
        raise UsageError(f'{where}: {value} was not read as text, and YAML turns 5.10 into 5.1. Quote it: "5.10".')
    return value

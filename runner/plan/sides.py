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
from runner.config.secrets import public
from runner.config.site import Site
from runner.errors import UsageError
from runner.plan.overrides import several

BASELINE = "baseline"
_SOURCES = ("image", "python", "requirements", "torch_index", "ds_config")
MOST_CANDIDATES = 100


class Side(Record):
    name: str  # names its folders: baseline, candidate, or candidate-1 and so on
    pins: dict[str, str] = Field(default_factory=dict)
    sources: dict[str, str] = Field(default_factory=dict)  # image, python, requirements, torch_index, ds_config
    env: dict[str, str] = Field(default_factory=dict)
    label: str = BASELINE  # what sets a candidate apart, as the user typed it

    @property
    def named(self) -> dict[str, str]:
        """Its keys as on the command line, secrets included."""
        return self.pins | self.sources | {f"env.{name}": value for name, value in self.env.items()}

    @property
    def role(self) -> str:
        """Its prefix on the command line."""
        return self.name.partition("-")[0]


def parse(baseline: Mapping[str, Any], candidate: Mapping[str, Any]) -> list[Side]:
    """The baseline, then each candidate. A candidate's fields hold only what was named for it."""
    named = _flatten(baseline, BASELINE)
    for key, values in named.items():
        if len(values) > 1:
            raise UsageError(f"baseline.{key} has {len(values)} values, but there is one baseline. Keep one.")
    sides = [_side(BASELINE, {key: values[0] for key, values in named.items()})]
    named = _flatten(candidate, "candidate")
    if (size := math.prod(map(len, named.values()))) > MOST_CANDIDATES:
        raise UsageError(
            f"That makes {size:,} candidates, above the limit of {MOST_CANDIDATES}. Use `bisect`, or fewer."
        )
    choices = list(itertools.product(*named.values())) if named else []
    for number, choice in enumerate(choices, start=1):
        name = "candidate" if len(choices) == 1 else f"candidate-{number}"
        sides.append(_side(name, dict(zip(named, choice, strict=True))))
    return sides


def on_a_site(given: Mapping[str, Any], role: str, own: Site, shared: Site) -> dict[str, Any]:
    """A side's keys, with what its own site sets apart. Its cells share their jobs with the other side's."""
    apart = {"env": True, "containers": {"base"}}
    ours, theirs = own.model_dump(exclude=apart, exclude_unset=True), shared.model_dump(exclude=apart)  # type: ignore[arg-type]
    for name, value in ours.items():
        if (theirs[name] | value if isinstance(value, dict) else value) != theirs[name]:
            raise UsageError(
                f"{role}.site={given['site']} differs from the run's site in {name}. Both sides share their jobs, so "
                "only env and containers.base can differ. Run once on each site, and `compare` the two folders."
            )
    changed = {f"env.{name}": str(value) for name, value in own.env.items() if name not in given.get("env", {})}
    changed |= {"image": own.containers.base} if own.containers.base else {}
    return changed | {key: value for key, value in given.items() if key != "site"}


def default_pins(stack: Mapping[str, Any]) -> dict[str, str]:
    return {_package(name, "stack"): _text(value, f"stack.{name}") for name, value in stack.items()}


def _flatten(given: Mapping[str, Any], role: str) -> dict[str, list[str]]:
    flat: dict[str, list[str]] = {}
    for key, value in given.items():
        if key == "env" and isinstance(value, dict):
            for name, setting in value.items():  # only a list makes several, since commas are common in variables
                flat[f"env.{name}"] = [str(one) for one in (setting if isinstance(setting, list) else [setting])]
        elif key.startswith("env."):
            flat[key] = [str(value)]
        elif key == "env":
            raise UsageError(f"{role}.env needs a variable's name. Write {role}.env.NAME=VALUE.")
        else:
            items = value if isinstance(value, list) else [value]
            values = [part for item in items for part in several(_text(item, f"{role}.{key}"))]
            if not values:
                raise UsageError(f"{role}.{key} has no value. Give one, or leave the key out.")
            flat[key if key in _SOURCES else _package(key, role)] = list(dict.fromkeys(values))
    return flat


def _side(name: str, named: dict[str, str]) -> Side:
    env = {key.removeprefix("env."): value for key, value in named.items() if key.startswith("env.")}
    sources = {key: value for key, value in named.items() if key in _SOURCES}
    pins = {key: value for key, value in named.items() if key not in _SOURCES and not key.startswith("env.")}
    for variable in env:
        if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
            raise UsageError(f"'{variable}' cannot name an environment variable. Use letters, digits and _.")
    label = name if name == BASELINE else " ".join(f"{key}={value}" for key, value in public(named).items())
    return Side(name=name, pins=pins, sources=sources, env=env, label=label)


def _package(name: str, role: str) -> str:
    try:
        return canonicalize_name(name, validate=True)
    except InvalidName:
        raise UsageError(f"{role}.{name} does not name a package. Write it as pip does, without extras.") from None


def _text(value: Any, where: str) -> str:
    if value is None:
        raise UsageError(f"{where} has no value. Give one, or leave the key out.")
    if not isinstance(value, str):
        raise UsageError(f'{where}: {value} was not read as text, and YAML turns 5.10 into 5.1. Quote it: "5.10".')
    return value

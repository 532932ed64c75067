"""What each stack is to hold, once a candidate has been laid over the baseline. Nothing here needs a network."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.secrets import mask_secrets, without_credentials
from runner.errors import UsageError
from runner.plan.sides import Side
from runner.stacks import interpreter, local_sources, pins
from runner.stacks.images import reference
from runner.stacks.interpreter import Interpreter
from runner.stacks.pins import Pin

_DEFAULT_PYTHON = "QUALIFY_PYTHON"  # the default of baseline.python=, which a bundle sets


@dataclass(frozen=True)
class StackSpec:
    """What the user asked one stack to hold.

    `base` is an existing interpreter whose packages the stack builds on. `requirements` is a pip requirements file, and
    `env` holds environment variables for the stack's ranks.
    """

    name: str
    role: str
    label: str
    pins: dict[str, Pin]
    base: Interpreter | None
    requirements: Path | None
    torch_index: str | None
    env: dict[str, str]
    image: str | None = None  # as named, until `prepare` pins it and fills in `base`
    python_in_image: str | None = None

    def identity(self) -> dict[str, Any]:
        """What must be the same for stored results to be this stack's. Local sources count by their content."""
        named = {
            package: local_sources.content_digest(Path(pin.value)) if pin.kind == "local" else pin.value
            for package, pin in self.pins.items()
        }
        named |= {f"env.{name}": value for name, value in mask_secrets(self.env).items()}
        if self.image:
            named |= {"image": self.image, "python": self.python_in_image or "the image's"}
        elif self.base:
            named["python"] = f"{self.base.path} ({self.base.digest})"
        if self.requirements:
            named["requirements"] = local_sources.content_digest(self.requirements)
        if self.torch_index:
            named["torch_index"] = self.torch_index
        return {key: without_credentials(value) for key, value in named.items()}


def read(sides: list[Side], site_image: str | None = None) -> list[StackSpec]:
    """Build each side's spec. The first side is the baseline, and each candidate inherits what it does not set."""
    site_default = StackSpec(
        name="", role="", label="", pins={}, base=None, requirements=None, torch_index=None, env={}, image=site_image
    )
    has_a_base = site_image or sides[0].sources.keys() & {"image", "python"}
    if (python := os.environ.get(_DEFAULT_PYTHON)) and not has_a_base:
        site_default = replace(site_default, base=interpreter.inspect(interpreter.locate(python, _DEFAULT_PYTHON)))
    baseline = _spec(sides[0], site_default)
    return [baseline, *(_spec(side, baseline) for side in sides[1:])]


def _spec(side: Side, parent: StackSpec) -> StackSpec:
    base = parent.base
    requirements = parent.requirements
    image = parent.image
    python_in_image = parent.python_in_image
    if named := side.sources.get("image"):  # a side that names an image inherits no interpreter
        image = None if named.lower() == "none" else named
        base = None
        python_in_image = None
    if image:
        parsed = reference.parse(image)
        if parsed.kind == "file":
            image = str(parsed)  # an absolute path
        python_in_image = side.sources.get("python", python_in_image)
    elif python := side.sources.get("python"):
        base = interpreter.inspect(interpreter.locate(python, f"{side.role}.python"))
    if file := side.sources.get("requirements"):
        requirements = Path(file).expanduser().absolute()
        if not requirements.is_file():
            raise UsageError(f"{side.role}.requirements={file} is not a file. Name a pip requirements file.")
    return StackSpec(
        name=side.name,
        role=side.role,
        label=side.label,
        pins=parent.pins | {package: pins.parse(package, value, side.role) for package, value in side.pins.items()},
        base=base,
        requirements=requirements,
        torch_index=side.sources.get("torch_index", parent.torch_index),
        env=parent.env | side.env,
        image=image,
        python_in_image=python_in_image,
    )

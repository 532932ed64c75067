"""Builds stacks from command-line pins, and looks inside them."""

import os
import subprocess

from runner.plan import overrides, sides
from runner.stacks import prepare, specs

DEFAULTS = {"torch": "2.0", "engine": "1.0"}


def read_specs(*arguments):
    return specs.read(sides.parse(**overrides.split(arguments).sides))


def build(*arguments, allow_same=False):
    return prepare.from_pins(read_specs(*arguments), DEFAULTS, allow_same, say=lambda message: None)


def value(ready, expression, module="engine"):
    command = [ready.environment.python, "-I", "-c", f"import {module}; print({module}.{expression})"]
    environment = os.environ | ready.environment.variables
    return subprocess.run(
        [*command[:1], "-B", *command[1:]], env=environment, capture_output=True, text=True
    ).stdout.strip()

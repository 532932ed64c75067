"""Asks a stack which model types its transformers has."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from runner.errors import UsageError
from runner.stacks.environment import Environment
from runner.stacks.images import runtimes, tools
from runner.stacks.images.provider import Images

_MARK = "model types: "
_LISTING = f"""
import json, sys, transformers
classes = [getattr(transformers, name) for name in sys.argv[1:] if hasattr(transformers, name)]
print({_MARK!r} + json.dumps([name for one in classes for name in one._model_mapping._model_mapping]))
"""


def of(environment: Environment, auto_classes: Sequence[str], images: Images) -> set[str]:
    """Those that any of these `AutoModelFor...` classes can build. Raises UsageError if the stack cannot tell."""
    command = [str(environment.python), "-I", "-c", _LISTING, *auto_classes]
    failure = "The stack's transformers cannot list its model types."
    container = environment.container
    if container and images.remote:
        printed = images.remote(container.image, command)
    else:
        variables = runtimes.environment(container.outside_a_job(), os.environ, ()) if container else None
        printed = tools.call([*environment.within(), *command], failure, variables)
    if _MARK not in printed:
        raise UsageError(f"{failure} It said: {printed[-500:]}")
    return set(json.loads(printed.partition(_MARK)[2].splitlines()[0]))

"""Asks a stack what planning must know of it: its transformers' model types, and its DeepSpeed's config keys."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.dsconfig.schema import ConfigSchema
from runner.errors import UsageError
from runner.stacks.environment import Environment
from runner.stacks.images import runtimes, tools
from runner.stacks.images.provider import Images

_MARK = "the answer: "
_MODEL_TYPES = f"""
import json, sys, transformers
classes = [getattr(transformers, name) for name in sys.argv[1:] if hasattr(transformers, name)]
print({_MARK!r} + json.dumps([name for one in classes for name in one._model_mapping._model_mapping]))
"""
_SCHEMA_READER = Path(__file__).parents[1] / "worker" / "compat" / "config_schema.py"


def model_types(environment: Environment, auto_classes: Sequence[str], images: Images) -> set[str]:
    """Those that any of these `AutoModelFor...` classes can build. Raises UsageError if the stack cannot tell."""
    failure = "The stack's transformers cannot list its model types."
    return set(_ask(environment, [_MODEL_TYPES, *auto_classes], images, failure))


def config_schema(environment: Environment, images: Images) -> ConfigSchema:
    """Raises UsageError if the stack cannot tell."""
    program = f"{_SCHEMA_READER.read_text(encoding='utf-8')}\nimport json\nprint({_MARK!r} + json.dumps(read()))"
    failure = "The stack's DeepSpeed cannot list the keys of its config."
    return ConfigSchema.model_validate(_ask(environment, [program], images, failure))


def _ask(environment: Environment, program_and_arguments: list[str], images: Images, failure: str) -> Any:
    command = [str(environment.python), "-I", "-c", *program_and_arguments]
    container = environment.container
    if container and images.remote:
        printed = images.remote(container.image, command)
    else:
        variables = runtimes.environment(container.outside_a_job(), os.environ, ()) if container else None
        printed = tools.call([*environment.within(), *command], failure, variables)
    if _MARK not in printed:
        raise UsageError(f"{failure} It said: {printed[-500:]}")
    return json.loads(printed.rpartition(_MARK)[2].splitlines()[0])

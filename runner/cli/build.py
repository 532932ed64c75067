"""The `build` verb."""

from __future__ import annotations

import argparse

from runner.cli import run_options
from runner.cli.console import say, show
from runner.plan.request import RunRequest
from runner.stacks import prepare
from runner.stacks.prepare import PreparedStack
from runner.stacks.specs import StackSpec


def main(options: argparse.Namespace) -> int:
    """Builds each stack, and prints where it is."""
    request = run_options.read(options, needs_cells=False)
    for ready in build(request, run_options.stacks(request)):
        stack = ready.stack
        show(f"{stack.name}: {', '.join(f'{name} {stack.describe(name)}' for name in stack.pinned)}")
        if stack.image:
            show(f"  {stack.image}")
        show(f"  {ready.environment.python}")
    return 0


def build(request: RunRequest, specs: list[StackSpec]) -> list[PreparedStack]:
    """Resolves and builds the stacks of a new run, and prints their warnings."""
    allow_same = request.settings.allow_same or bool(request.plan.changed)
    stacks = prepare.from_pins(specs, request.default_pins, allow_same, say, run_options.images(request))
    for ready in stacks:
        for warning in ready.stack.warnings:
            say(f"warning: in the {ready.stack.name} stack, {warning}")
    return stacks

"""The `build` verb."""

from __future__ import annotations

import argparse

from runner.cli import run_options
from runner.cli.console import say, show
from runner.plan.request import Request
from runner.stacks import prepare
from runner.stacks.prepare import Ready
from runner.stacks.specs import Spec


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


def build(request: Request, specs: list[Spec]) -> list[Ready]:
    """Resolves and builds the stacks of a new run, and prints their warnings."""
    allow_same = request.settings.allow_same or bool(request.plan.changed)
    stacks = prepare.new(specs, request.default_pins, allow_same, say, run_options.images(request))
    for ready in stacks:
        for warning in ready.stack.warnings:
            say(f"warning: in the {ready.stack.name} stack, {warning}")
    return stacks

"""The `build` verb."""

from __future__ import annotations

import argparse

from runner.cli import plan
from runner.cli.console import say, show
from runner.plan.request import Request
from runner.stacks import prepare, specs
from runner.stacks.prepare import Ready
from runner.stacks.specs import Spec


def main(options: argparse.Namespace) -> int:
    request = plan.read_request(options, needs_cells=False)
    for ready in build(request, specs.read(request.sides)):
        stack = ready.stack
        show(f"{stack.name}: {', '.join(f'{name} {stack.describe(name)}' for name in stack.pinned)}")
        show(f"  {ready.environment.python}")
    return 0


def build(request: Request, asked: list[Spec]) -> list[Ready]:
    stacks = prepare.new(asked, request.default_pins, request.settings.allow_same, say)
    for ready in stacks:
        for warning in ready.stack.warnings:
            say(f"warning: in the {ready.stack.name} stack, {warning}")
    return stacks

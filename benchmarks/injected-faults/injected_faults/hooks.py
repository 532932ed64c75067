"""The places where a fault can take hold."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import deepspeed
import torch

Hook = Callable[..., Any]
FAULTS: dict[str, tuple[str, Hook]] = {}


def _register(place: str) -> Callable[[Hook], Hook]:
    def register(hook: Hook) -> Hook:
        FAULTS[hook.__name__] = (place, hook)
        return hook

    return register


at_import = _register("import")  # ()
on_model = _register("model")  # (model, optimizer), before the engine is built
on_engine = _register("engine")  # (engine), once it is built
on_inputs = _register("inputs")  # (engine, inputs), which it edits, before each forward pass in training
on_loss = _register("loss")  # (engine, loss), returning the loss to go backward from
around_update = _register("update")  # (engine, optimizer), a generator around the optimizer's own step
after_step = _register("step")  # (engine), after each whole step


def step_of(engine: Any) -> int:
    return int(engine.global_steps) + 1


def apply(names: list[str]) -> None:
    for module in ("dear", "harmless", "in_a_script", "in_one_module", "silent", "staged"):
        import_module(f"injected_faults.{module}")
    for name, *settings in (text.split("@") for text in names):
        place, hook = FAULTS[name]
        hook = functools.partial(hook, *settings)
        if place == "import":
            hook()
        else:
            deepspeed.initialize = functools.partial(_initialize, deepspeed.initialize, place, hook)


def _initialize(initialize: Hook, place: str, hook: Hook, **arguments: Any) -> Any:
    optimizer = arguments.get("optimizer")
    if place == "model":
        hook(arguments["model"], optimizer)
    built = initialize(**arguments)
    engine = built[0]
    if place == "engine":
        hook(engine)
    elif place == "inputs":
        engine.module.register_forward_pre_hook(
            lambda module, _, inputs: hook(engine, inputs) if module.training else None, with_kwargs=True
        )
    elif place == "loss":
        backward = engine.backward
        engine.backward = lambda loss, **options: backward(hook(engine, loss), **options)
    elif place == "update" and optimizer is not None:
        optimizer.step = _around(optimizer.step, contextlib.contextmanager(hook), engine, optimizer)
    elif place == "step":
        engine.step = _around(engine.step, _then(hook), engine)
    return built


def _around(call: Hook, context: Hook, *arguments: Any) -> Hook:
    @functools.wraps(call)
    def wrapped(*given: Any, **options: Any) -> Any:
        with context(*arguments):
            return call(*given, **options)

    return wrapped


def _then(hook: Hook) -> Hook:
    @contextlib.contextmanager
    def context(engine: Any) -> Iterator[None]:
        boundary = engine.is_gradient_accumulation_boundary()
        yield
        if boundary:
            with torch.no_grad():
                hook(engine)

    return context

"""Hooks on every module's call, which record what goes in and out of it, forward and backward."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...protocol.module_points import Kind
from ..state.fingerprint import fingerprint

_ELEMENTS_AT_ONCE = 1 << 21
_BINS = 4096  # in which token ids are counted


class Key(NamedTuple):
    """A point of a module that has no name yet. In a user's job, the model is known only at the first update."""

    kind: Kind
    module_id: int
    parameter: str = ""
    call: int = 1


@functools.cache
def install() -> ModuleHooks:
    """Hooks every module of this process, including those that do not exist yet."""
    hooks = ModuleHooks()
    original = torch.nn.Module.__call__

    def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not hooks.enabled:
            return original(module, *arguments, **options)
        return hooks.call(original, module, arguments, options)

    torch.nn.Module.__call__ = call
    # A global hook runs before the module's own, which at ZeRO stage 3 and in FSDP let the gathered weights go.
    torch.nn.modules.module.register_module_forward_hook(hooks.read_weights)
    return hooks


class ModuleHooks:
    """Adds up each point over a step's micro-batches. The sums do not depend on how the rows are split among those."""

    def __init__(self) -> None:
        self.enabled = True
        self._values: dict[Key, list[float]] = {}
        self._depth = 0
        self._is_training = False  # the outermost call computes gradients, and so is no evaluation
        self._calls: Counter[int] = Counter()
        # By id. FSDP makes new views of its weights for each forward pass.
        self._hooked_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def take(self) -> dict[Key, list[float]]:
        """What has been recorded since the last call, in the order in which it was first computed."""
        values = self._values
        self._values = {}
        return values

    def call(self, original: Callable[..., Any], module: Any, arguments: tuple[Any, ...], options: Any) -> Any:
        """Takes the place of `torch.nn.Module.__call__`, and so counts the module's own hooks as part of it."""
        if self._depth == 0:
            self._is_training = torch.is_grad_enabled()
            self._calls.clear()
        self._calls[id(module)] += 1
        key = Key("input", id(module), call=self._calls[id(module)])
        if arguments:
            arguments = (self._watch(key, "input_gradient", arguments[0]), *arguments[1:])
        elif "hidden_states" in options:
            options = options | {"hidden_states": self._watch(key, "input_gradient", options["hidden_states"])}
        self._depth += 1
        try:
            output = original(module, *arguments, **options)
        finally:
            self._depth -= 1
        return self._watch_output(key._replace(kind="output"), output)

    def read_weights(self, module: Any, arguments: Any, output: Any) -> None:
        """Records the weights that the module has just computed with, and hooks their gradients."""
        if torch.compiler.is_compiling() or not (self.enabled and self._is_training):
            return
        for name, weight in _weights_of(module):
            key = Key("weight", id(module), name)
            if key not in self._values:
                self._values[key] = [weight.numel(), *fingerprint(weight)[1:]]
            if weight.requires_grad and id(weight) not in self._hooked_weights:
                weight.register_hook(functools.partial(self._add_weight_gradient, key._replace(kind="weight_gradient")))
                self._hooked_weights[id(weight)] = weight

    def _watch_output(self, key: Key, output: Any) -> Any:
        if type(output) is tuple and output:
            return (self._watch(key, "output_gradient", output[0]), *output[1:])
        if isinstance(output, Mapping):  # transformers' outputs begin with the loss, which is no sum over rows
            self._watch(key, "output_gradient", next(filter(_has_rows, output.values()), None))
            return output
        return self._watch(key, "output_gradient", output)

    def _watch(self, key: Key, gradient_kind: Kind, tensor: Any) -> Any:
        """Records a tensor. Returns a view of it to use in its place, so that only that use's gradient is recorded."""
        if not (self._is_training and _has_rows(tensor)):
            return tensor
        is_recomputed = torch._C._current_graph_task_id() != -1
        if not is_recomputed:
            self._add_rows(key, tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        view = tensor.view_as(tensor)
        view.register_hook(functools.partial(self._add_rows, key._replace(kind=gradient_kind)))
        return view

    def _add_rows(self, key: Key, tensor: Any) -> None:
        if tensor is not None:
            added = [tensor.numel(), *fingerprint(_sum_of_rows(tensor.detach()))[1:]]
            self._values[key] = _sum(self._values.get(key), added)

    def _add_weight_gradient(self, key: Key, gradient: Any) -> None:
        if self.enabled and gradient is not None:
            earlier = self._values[key][1:] if key in self._values else None
            self._values[key] = [gradient.numel(), *_sum(earlier, fingerprint(gradient.to_dense())[1:])]


def _weights_of(module: Any) -> Iterator[tuple[str, Any]]:
    """FSDP takes them out of `_parameters` while it runs. Quantised and distributed tensors are left out."""
    attributes = {name: vars(module).get(name) for name in ("weight", "bias")}
    for name, weight in (*module._parameters.items(), *attributes.items()):
        if type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_floating_point() and weight.numel():
            yield name, weight


def _has_rows(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested or value.is_complex():
        return False
    return bool(value.dim() and value.numel())


def _sum_of_rows(tensor: Any) -> Any:
    """A row is a token's vector, or a whole image. Token ids are counted instead."""
    if not tensor.is_floating_point():
        return torch.bincount(tensor.reshape(-1).long().cpu() % _BINS, minlength=_BINS)
    rows = tensor.flatten(1) if tensor.dim() > 3 else tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
    return sum(part.double().sum(0) for part in rows.split(max(1, _ELEMENTS_AT_ONCE // rows.shape[1])))


def _sum(earlier: list[float] | None, added: list[float]) -> list[float]:
    return added if earlier is None else [first + second for first, second in zip(earlier, added, strict=True)]

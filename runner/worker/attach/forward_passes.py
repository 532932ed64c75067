"""Watches every call of a torch module: it hashes the batches, and in a repeat it changes how the layers round."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...protocol.measures import FLOAT_INPUT, INTEGER_INPUT
from ...protocol.probe_request import ProbeRequest
from .. import rounding_noise

_DEEPEST_INPUT = 3  # in nested lists and dicts


class ForwardPasses:
    """What the forward passes of one process have shown."""

    def __init__(self, request: ProbeRequest) -> None:
        self.has_trained = False  # a model has been run for its gradients
        self.dtypes: set[Any] = set()  # that layers computed in, up to the end of the first step
        self._noise_seed = request.noise_seed
        self._hashes_batches = not (request.timed_steps or request.first_step or request.as_production)
        self._is_first_step = True
        self._depth = 0  # shared by all threads, since a GPU's backward pass has a thread of its own
        self._lock = threading.Lock()
        self._adds_noise = False
        self._hashes: Counter[str] = Counter()

    def call(self, original: Callable[..., Any], module: Any, arguments: Any, options: Any) -> Any:
        """Takes the place of `torch.nn.Module.__call__`."""
        if self._depth == 0:
            with contextlib.suppress(Exception):  # a model or a batch of any kind must still run
                self._begin(module, arguments, options)
            with self.nested():
                output = original(module, *arguments, **options)
        else:
            output = original(module, *arguments, **options)
        if (self._is_first_step or self._noise_seed) and _is_a_layers_output(module, output):
            if output.requires_grad and self._is_first_step:
                self.dtypes.add(output.dtype)
            if self._noise_seed and (self._adds_noise or torch.is_grad_enabled()):
                with contextlib.suppress(RuntimeError):  # as under vmap, where a tensor has no plain bits
                    output = rounding_noise.add(output, self._noise_seed)
        return output

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Within it, a module's call is part of something else, and its inputs are no batch."""
        with self._lock:
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1

    def end_step(self) -> dict[str, int]:
        """By input, the sum of the hashes of the step's rows, which does not depend on which rank had which row."""
        hashes = dict(self._hashes)
        self._hashes.clear()
        self._is_first_step = False
        return hashes

    def stop_hashing(self) -> None:
        """For when nothing more is recorded."""
        self._hashes_batches = False
        self._is_first_step = False

    def _begin(self, model: Any, arguments: Any, options: Any) -> None:
        """The script has called a model itself."""
        is_trainable = any(parameter.requires_grad for parameter in model.parameters())
        # A trained model that runs without gradients may be sampling text, where noise would change the data.
        self._adds_noise = torch.is_grad_enabled() or not is_trainable
        if not (is_trainable and torch.is_grad_enabled()):
            return
        self.has_trained = True
        in_a_cuda_graph = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._hashes_batches and not in_a_cuda_graph:
            for name, tensor in _tensors_in({**dict(enumerate(arguments)), **options}, ""):
                kind = FLOAT_INPUT if tensor.is_floating_point() else INTEGER_INPUT
                self._hashes[f"{kind}{name}"] += _sum_of_row_hashes(tensor)
        if self._is_first_step:  # the layers of a compiled model are not seen
            devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
            self.dtypes.update(map(torch.get_autocast_dtype, devices))


def _is_a_layers_output(module: Any, output: Any) -> bool:
    """A layer has weights of its own. FSDP takes them out of `_parameters` while it runs."""
    if type(output) is not torch.Tensor or not output.is_floating_point():
        return False
    return bool(module._parameters) or isinstance(vars(module).get("weight"), torch.Tensor)


def _tensors_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The data among a model's inputs, which leaves out counts and another model's activations."""
    if isinstance(value, torch.Tensor):
        if value.dim() and value.numel() and not value.requires_grad:
            yield name, value
    elif depth < _DEEPEST_INPUT and isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{name}[{key}]" if name else str(key), depth + 1)


def _sum_of_row_hashes(tensor: Any) -> int:
    """Of the values, so that a change of their type is no change of the data."""
    values = tensor.detach().cpu().to(torch.float32 if tensor.is_floating_point() else torch.int64)
    return sum(zlib.crc32(row) for row in values.reshape(len(values), -1).contiguous().numpy())

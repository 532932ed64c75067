"""A stand-in for a GPU. Its tensors are the CPU's, marked, and torch's functions refuse what CUDA's would refuse.

That is mixing them with the host's, making numpy arrays of them, and a collective on the host's, which NCCL lacks.
It has no streams, kernels or memory of its own.
"""

import sys
from unittest import mock

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

NAME = "ipu"  # a device type that autocast knows, and that no library treats specially
_MAY_MIX = {"copy_", "__set__", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_MAY_TAKE_HOST_INDICES = {"__getitem__", "__setitem__"}
_READS = {"item", "tolist", "cpu", "__float__", "__int__", "__bool__"}
_COLLECTIVES = {"all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "broadcast", "reduce"}


class PlacementError(RuntimeError):
    pass


class StandInDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.readers = []  # the file of each call that read a value back, for which a GPU's host must wait

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        name = getattr(function, "__name__", "")
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*arguments, **options)
        if function == torch.Tensor.device.__get__:
            return torch.device(NAME if _is_on_device(arguments[0]) else "cpu")
        if name in _READS and _is_on_device(arguments[0]):
            self.readers.append(sys._getframe(1).f_code.co_filename)
        if function is torch.Tensor.backward:
            return self._backward(*arguments, **options)
        if name in ("to", "cpu", "type_as"):
            return _move(function, arguments, options)

        inputs = _tensors((arguments, options))
        _check(name, inputs)
        target = options.get("device")
        on_device = any(map(_is_on_device, inputs)) if target is None else torch.device(target).type == NAME
        result = function(*arguments, **(options if target is None else options | {"device": "cpu"}))
        if on_device and name not in _MAY_MIX:
            if target is not None and any(result is tensor and not _is_on_device(tensor) for tensor in inputs):
                result = result.clone()
            _mark(result)
        return result

    def _backward(self, loss, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        """torch leaves the mode while it calls a function, and the libraries' hooks must run inside it.

        The gradients that autograd hands to them come from C++, and so have no mark yet.
        """
        gradient = torch.ones_like(loss) if gradient is None else gradient
        engine = torch.autograd.Variable._execution_engine
        apply = BackwardCFunction.apply
        with self, mock.patch.object(BackwardCFunction, "apply", lambda node, *given: apply(node, *_mark(given))):
            engine.run_backward(
                (loss,), (gradient,), bool(retain_graph), create_graph, (), allow_unreachable=True, accumulate_grad=True
            )


def _tensors(nested):
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _mark(nested):
    for tensor in _tensors(nested):
        tensor.untyped_storage().on_device = True
    return nested


def _is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


def _check(name, inputs):
    if name in _COLLECTIVES and not all(map(_is_on_device, inputs)):
        raise PlacementError(f"{name} of a tensor on the host")
    if not any(map(_is_on_device, inputs)) or name in _MAY_MIX:
        return
    if name in ("numpy", "__array__"):
        raise PlacementError("a numpy array of a tensor on the device")
    if name in _MAY_TAKE_HOST_INDICES and _is_on_device(inputs[0]):
        return
    if any(tensor.dim() and not _is_on_device(tensor) for tensor in inputs):
        raise PlacementError(f"{name} of tensors on the device and on the host")


def _move(function, arguments, options):
    tensor, *rest = arguments
    on_device = _is_on_device(tensor) and function.__name__ != "cpu"
    for value in (*rest, options.get("device")):
        if isinstance(value, torch.Tensor):
            on_device = _is_on_device(value)
        elif isinstance(value, str | torch.device):
            on_device = torch.device(value).type == NAME

    def on_the_cpu(value):
        return "cpu" if isinstance(value, str | torch.device) else value

    moved = function(tensor, *map(on_the_cpu, rest), **{key: on_the_cpu(value) for key, value in options.items()})
    if on_device != _is_on_device(tensor):
        moved = moved.clone()
    moved.untyped_storage().on_device = on_device
    return moved

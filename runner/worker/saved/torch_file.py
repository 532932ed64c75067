"""Reads what `torch.save` wrote, and runs nothing that the file names.

`weights_only=True` refuses DeepSpeed's checkpoints, which hold objects of its own classes. Here each such class or
function is replaced by one that only keeps its state.
"""

from __future__ import annotations

import pickle
import types
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

_ALLOWED = {
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_tensor_v3"),
}
_DEEPEST = 32
_MOST_ITEMS = 10_000  # a longer list holds samples or random state


class _Inert(dict[Any, Any]):
    """Stands for any object in the file. Its attributes and items become keys."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: Any, **__: Any) -> _Inert:
        return _Inert()

    def append(self, item: Any) -> None:
        self[len(self)] = item


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # a tensor with attributes
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        return _Inert


def load(path: Path) -> Any:
    """The file's content, with its tensors mapped into memory. Raises ValueError for a file of another kind.

    `torch.load` would pass TorchScript and its own format from before 1.6 to other loaders, so those are refused.
    """
    with path.open("rb") as file:
        begins_as_an_archive = file.read(4) == b"PK\x03\x04"
    if not begins_as_an_archive or not zipfile.is_zipfile(path):
        raise ValueError("it is not a whole file of torch.save")
    with zipfile.ZipFile(path) as archive:
        if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
            raise ValueError("it is TorchScript")
    pickle_module = types.SimpleNamespace(Unpickler=_Unpickler, __name__="restricted_pickle")
    return torch.load(str(path), map_location="cpu", pickle_module=pickle_module, weights_only=False, mmap=True)


def tensors_in(content: Any) -> Iterator[tuple[str, Any]]:
    """Each tensor, named by the keys that lead to it."""
    visited = set()

    def walk(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(value, torch.Tensor):
            yield ".".join(key for key in keys if key not in ("_modules", "_parameters")), value
        elif isinstance(value, (Mapping, list, tuple)) and id(value) not in visited and len(keys) < _DEEPEST:
            visited.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value[:_MOST_ITEMS])
            for key, item in items:
                yield from walk(item, (*keys, str(key)))

    return walk(content, ())

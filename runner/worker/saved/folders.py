"""Describes each folder of saved tensors, in few enough numbers to be stored once the files are deleted."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...protocol.templates import OUTPUT_FOLDER

SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# What only a resume reads. Its layout changes from version to version.
_NOT_WEIGHTS = re.compile(r"(^|[._])(optim\w*|scheduler|scaler|rng_state|random_states|training_args|exp_avg\w*)\b")
_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}  # of the mantissa


def find(output: Path, noted: Mapping[str, int]) -> dict[str, list[Path]]:
    """By a name for their folder, the files in `output` and those that the job was seen to write elsewhere.

    `noted` has the time at which each was written. One that has changed since may be another run's, and is left out.
    """
    inside = [path for path in sorted(output.rglob("*")) if path.suffix in SUFFIXES and path.is_file()]
    outside = [
        path
        for path in map(Path, sorted(noted))
        if not path.resolve().is_relative_to(output.resolve())
        and path.is_file()
        and path.stat().st_mtime_ns == noted[str(path)]
    ]
    folders = defaultdict(list)
    for path in inside:
        folders[str(Path(OUTPUT_FOLDER, path.parent.relative_to(output)))].append(path)
    for path in outside:
        folders[str(path.parent)].append(path)
    return dict(sorted(folders.items(), key=lambda item: max(os.path.getmtime(path) for path in item[1])))  # noqa: PTH204


def describe(files: list[Path], alive: Callable[[], None]) -> dict[str, Any]:
    """The tensors in one folder's files, and why any file cannot be read."""
    from ..state.fingerprint import checksum, fingerprint  # they import torch, which a job that saves nothing spares

    tensors = {}
    unreadable = {}
    for file_name, read in _readers(files).items():
        try:
            for name, tensor in read():
                bits = _BITS.get(str(tensor.dtype).removeprefix("torch."))
                if bits and not _NOT_WEIGHTS.search(name):
                    numbers = {"checksum": checksum(tensor.float()), "fingerprint": fingerprint(tensor)}
                    tensors[name] = {"file": file_name, "shape": list(tensor.shape), "bits": bits, **numbers}
                alive()
        except Exception as error:  # the readers raise many kinds for a damaged file
            unreadable[file_name] = f"{type(error).__name__}: {error}"[:200]
    return {"tensors": tensors, "unreadable": unreadable}


def _readers(files: list[Path]) -> dict[str, Callable[[], Iterable[tuple[str, Any]]]]:
    from . import zero_checkpoint

    readers: dict[str, Callable[[], Iterable[tuple[str, Any]]]] = {}
    for path in files:
        if zero_checkpoint.is_part(path):
            readers["*_optim_states.pt"] = functools.partial(zero_checkpoint.masters, files)
        elif not _NOT_WEIGHTS.search(re.sub(r"_\d+", "", path.stem)):
            readers[path.name] = functools.partial(_read_file, path)
    return readers


def _read_file(path: Path) -> Iterator[tuple[str, Any]]:
    from . import torch_file

    if path.suffix != ".safetensors":
        content = torch_file.load(path)
        is_of_deepspeed = path.name.endswith("_model_states.pt")  # the rest of which differs from version to version
        yield from torch_file.tensors_in({"module": content["module"]} if is_of_deepspeed else content)
        return
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_tensor(name)

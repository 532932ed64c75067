"""A model's own Python files. They run only with `trust_remote_code=true`, which puts an `auto_map` in the facts."""

from __future__ import annotations

import functools
import importlib
import json
import shutil
import sys
import types
from pathlib import Path
from typing import Any

import transformers

from ...protocol.input_facts import read_facts
from ..errors import UnusableError


def adopt(source: Path, folder: Path) -> dict[str, str]:
    """Copies a model's code beside its weights, and registers its classes. Returns its `auto_map`, if any."""
    auto_map = json.loads((source / "config.json").read_bytes()).get("auto_map") or {}
    auto_map = {name: path for name, path in auto_map.items() if name.startswith(("AutoConfig", "AutoModel"))}
    if elsewhere := next((path for path in auto_map.values() if "--" in path), None):
        raise UnusableError(f"its code is in another repository ({elsewhere}). Copy the files into a folder with it.")
    for path in source.glob("*.py") if auto_map else ():
        shutil.copyfile(path, folder / path.name)
    _register(folder, auto_map)
    return auto_map


@functools.cache
def register(weights: str) -> None:
    """Makes transformers' auto classes know the model in a folder of weights, if it was prepared with its own code."""
    _register(Path(weights), read_facts(Path(weights))["auto_map"])


def _register(folder: Path, auto_map: dict[str, str]) -> None:
    """The folder is imported as a package. transformers would first copy it to a cache, which ranks would race for."""
    if not auto_map:
        return
    package = types.ModuleType(f"model_code_{folder.name}".replace(".", "_"))
    package.__path__ = [str(folder.absolute())]
    sys.modules[package.__name__] = package

    def load(path: str) -> Any:
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(f"{package.__name__}.{module}"), name)

    if "AutoConfig" in auto_map:
        config_class = load(auto_map["AutoConfig"])
        transformers.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    for name, path in auto_map.items():
        if name != "AutoConfig" and hasattr(transformers, name):
            model_class = load(path)
            getattr(transformers, name).register(model_class.config_class, model_class, exist_ok=True)

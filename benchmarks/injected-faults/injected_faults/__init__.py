"""Breaks DeepSpeed or transformers from inside a stack, as a bad release would. It knows nothing of the runner.

Python runs `install` at start-up, through a .pth file. INJECTED_FAULT names the faults, joined by `+`. A fault's
settings follow its name, each after an `@`.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module, machinery
from typing import Any

_TRIGGERS = ("deepspeed", "transformers.models.llama.modeling_llama")  # the second, for cells without DeepSpeed


@functools.cache  # a virtual environment reads its .pth files twice
def install() -> None:
    if os.environ.get("INJECTED_FAULT"):
        sys.meta_path.insert(0, _AfterTheFirstTrigger())


class _AfterTheFirstTrigger:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _TRIGGERS:
            return None
        spec: Any = machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_break(module: Any) -> None:
            sys.meta_path.remove(self)  # only now, since a module can be looked up without being loaded
            load(module)
            import_module("injected_faults.hooks").apply(os.environ["INJECTED_FAULT"].split("+"))

        spec.loader.exec_module = load_and_break
        return spec

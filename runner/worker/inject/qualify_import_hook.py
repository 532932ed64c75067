"""Attaches the probes to each training library as soon as a process of the user's command has imported it.

It may run in any Python that the command starts. It loads the worker only once torch is there, and whatever goes wrong
here is noted and leaves the job as it would be without probes.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

# As in protocol/probe_request.py and protocol/messages.py, which cannot be imported yet.
REQUEST_VARIABLE = "QUALIFY_PROBES"
_NOTES_SUFFIX = ".notes"
_PACKAGE = "runner_worker"

# By library module, the module of worker/attach/ whose `install` is called with it.
HOOKS = {
    "torch": "torch_hooks",
    "deepspeed.runtime.engine": "deepspeed_hooks",
    "transformers.trainer": "trainer_hooks",
    "accelerate.accelerator": "accelerate_hooks",
    "safetensors.torch": "safetensors_hooks",
}


class ImportHook:
    """A finder for `sys.meta_path`. It lets the others find a module, and acts once that has been run."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._being_found: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in HOOKS or name in self._being_found or name in sys.modules:
            return None
        self._being_found.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._being_found.remove(name)
        if spec is None or not hasattr(spec.loader, "exec_module"):
            return spec
        run_module = spec.loader.exec_module

        def run_and_attach(module: Any) -> None:
            run_module(module)
            if module.__name__ == name:  # one loader can serve many modules
                self._attach(module)

        spec.loader.exec_module = run_and_attach
        return spec

    def _attach(self, module: Any) -> None:
        try:
            self._load_the_worker()
            importlib.import_module(f"{_PACKAGE}.worker.attach.{HOOKS[module.__name__]}").install(module)
        except Exception as error:
            reason = f"they do not fit this {module.__name__.partition('.')[0]} ({type(error).__name__}: {error})"
            notes = Path(self._request["folder"], f"{os.getpid()}{_NOTES_SUFFIX}")
            with contextlib.suppress(OSError), notes.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"kind": "failed", "value": reason[:400]}) + "\n")

    def _load_the_worker(self) -> None:
        """By its path, since a folder on `sys.path` could hide modules of the user's."""
        if _PACKAGE not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(_PACKAGE, Path(self._request["package"], "__init__.py"))
            sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)


if __name__ == "qualify_import_hook":
    sys.meta_path.insert(0, ImportHook(json.loads(os.environ[REQUEST_VARIABLE])))

"""Starts the process log, and then runs the `sitecustomize` that this one hides, if there is one."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_hidden_one() -> None:
    others = [folder for folder in sys.path if Path(folder).absolute() != Path(__file__).absolute().parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    importlib.import_module("qualify_process_log")
    _run_the_hidden_one()

"""On a stack's PYTHONPATH, it prints each line that runs in the functions of $WATCHED_FUNCTIONS, once."""

import json
import linecache
import os
import sys
from types import FrameType
from typing import Any

_WATCHED: dict[str, list[str]] = json.loads(os.environ.get("WATCHED_FUNCTIONS", "{}"))  # the files, by function name
_printed: set[tuple[int, str, int]] = set()


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    files = _WATCHED.get(frame.f_code.co_name)
    return _on_line if files and frame.f_code.co_filename.endswith(tuple(files)) else None


def _on_line(frame: FrameType, event: str, argument: Any) -> Any:
    code = frame.f_code
    place = (os.getpid(), code.co_filename, frame.f_lineno)
    if event == "line" and place not in _printed:
        _printed.add(place)
        text = linecache.getline(code.co_filename, frame.f_lineno).strip()
        file = code.co_filename.rpartition("site-packages/")[2]
        os.write(2, f"\nLINE RAN {json.dumps([file, code.co_name, text])}\n".encode())
    return _on_line


if _WATCHED:
    sys.settrace(_on_call)

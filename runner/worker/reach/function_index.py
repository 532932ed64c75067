"""Lists the functions of the training code, so that those of two stacks can be compared."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType

from ...protocol.source_lines import line_digest
from . import training_code


def as_json() -> str:
    """By file, each function as its name, its first line, and the digests of its lines of code joined together.

    It reads the compiled files, which is ten times as fast as parsing the source.
    """
    index = {}
    for path, file in training_code.files().items():
        with contextlib.suppress(SyntaxError, ValueError):  # a file for another Python is never run
            module = SourceFileLoader(path, str(file)).get_code(path)
            source = file.read_bytes().splitlines()
            index[path] = [
                [name, code.co_firstlineno, "".join(line_digest(source[line - 1]) for line in _lines_of_code(code))]
                for name, code in (_functions(module, "") if module else ())
            ]
    return json.dumps(index, separators=(",", ":"))


def _inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _functions(code: CodeType, prefix: str) -> Iterator[tuple[str, CodeType]]:
    """Those at any depth, each with a name such as `Class.method.helper`."""
    for inner in _inner_code(code):
        if inner.co_name.startswith("<"):
            yield from _functions(inner, prefix)
            continue
        if inner.co_flags & inspect.CO_OPTIMIZED:  # which the body of a class is not
            yield prefix + inner.co_name, inner
        yield from _functions(inner, f"{prefix}{inner.co_name}.")


def _lines_of_code(code: CodeType) -> list[int]:
    """Without comments, the docstring and inner functions. Lambdas and comprehensions count."""
    lines = {line for _, _, line in code.co_lines() if line}
    for inner in _inner_code(code):
        if inner.co_name.startswith("<"):
            lines.update(_lines_of_code(inner))
    return sorted(lines)

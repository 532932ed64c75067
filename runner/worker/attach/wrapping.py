"""Wraps a library's function in code of ours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]


def replaces(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """A decorator that puts a wrapper in the place of `owner.name`. It is called with the original first.

    The signature and the name stay those of the original, which libraries inspect.
    """

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, replacement)
        return wrapper

    return install

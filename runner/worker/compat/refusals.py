"""Tells a library that refuses a cell on purpose, which is a skip, from one that crashes in it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from pathlib import Path

# The functions in which DeepSpeed checks a config against itself, in each release from 0.14.4 on.
_CHECKS_OF_A_CONFIG = re.compile(r"_do_(\w+_)?(sanity|error)_check|_assert_valid_\w+_config")
_SAYS_IT_REFUSES = re.compile(
    r"\bnot (\w+ ){0,2}(support|compatible|implemented|allowed|available)|unsupported|incompatible|\brequires?\b"
    r"|\bonly (\w+ )?(support|available|work)|supported only|cannot be (\w+ )?(used|enabled|combined)",
    re.IGNORECASE,
)
_NO_TARGET = re.compile(r"not found in the base model|Please specify `target_|No modules were targeted|No target_")


def is_config_rejection(error: Exception) -> bool:
    """Whether one of DeepSpeed's checks raised it on purpose. Any other error in a check is a crash."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    on_purpose = isinstance(error, (AssertionError, NotImplementedError, ValueError))
    return on_purpose and _is_in("deepspeed", last) and bool(_CHECKS_OF_A_CONFIG.fullmatch(last.name))


def is_refusal_of_keys(error: Exception, keys: Sequence[str]) -> bool:
    """Whether DeepSpeed says that it does not support these dotted keys here, or names one as it builds the engine.

    That is too loose for a cell that sets no key of its own, which must work.
    """
    *callers, last = traceback.extract_tb(error.__traceback__)
    if not keys:
        return False
    if type(error).__name__ == "ValidationError":  # pydantic's, which other libraries use too
        return any(_is_in("deepspeed", frame) for frame in callers)
    if not _is_in("deepspeed", last):
        return False
    if isinstance(error, ModuleNotFoundError) and error.name:  # a package that only this feature needs
        return "." not in error.name
    if not (last.line or "").startswith(("raise ", "assert ")):
        return False
    if isinstance(error, ImportError) or _SAYS_IT_REFUSES.search(str(error)):
        return True
    names_a_key = any(re.search(rf"\b{re.escape(_own_name(key))}\b", str(error)) for key in keys)
    return names_a_key and any(frame.name == "initialize" and _is_in("deepspeed", frame) for frame in callers)


def peft_finds_no_layer(error: Exception) -> bool:
    """Whether peft says that the model lacks the layers that were named, or that it knows none for this method."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return isinstance(error, ValueError) and _is_in("peft", last) and bool(_NO_TARGET.search(str(error)))


def _is_in(package: str, frame: traceback.FrameSummary) -> bool:
    return package in Path(frame.filename).parts


def _own_name(key: str) -> str:
    """A section's switch goes by the name of the section."""
    return re.sub(r"\.(enabled|type)$", "", key).rpartition(".")[2]

"""Normalizes a parsed DeepSpeed config: checks its types, updates old key names, and warns about unknown keys."""

from __future__ import annotations

import difflib
import re
from typing import Any

from runner.config.document import PLACEHOLDER, Document, Keys, is_a_comment
from runner.dsconfig import keys as known
from runner.errors import UsageError
from runner.formatting import count, listing

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_NUMBER = re.compile(r"[-+]?[0-9]{1,30}\.?[0-9]*([eE][-+]?[0-9]{1,2})?")
_OLD_OFFLOADS = {"cpu_offload": "optimizer", "cpu_offload_param": "param", "cpu_offload_params": "param"}
# They would report each cell to the user's own dashboards, or choose its batch size.
_DROPPED_SECTIONS = ("wandb", "comet", "tensorboard", "csv_monitor", "autotuning", "elasticity")


class Cleaner:
    """Normalizes one document's config, and collects warnings about it in `warnings`."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self.warnings: list[str] = []

    def clean(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return the normalized config. Raises UsageError, with the key's position, for a value that cannot be used."""
        content = dict(content)
        if "bfloat16" in content and "bf16" not in content:
            content["bf16"] = content.pop("bfloat16")
        if isinstance(content.get("zero_optimization"), bool):
            content["zero_optimization"] = {"stage": int(content["zero_optimization"])}
        for name in _DROPPED_SECTIONS:
            if known.get(content.pop(name, None), "enabled"):
                self._warn((name,), f"{name} is left out of the cells.")
        config = self._clean_section(content, known.KNOWN, ())
        if not config:
            raise UsageError(f"{self._document.path} has none of DeepSpeed's keys. Check that it is the right file.")
        zero = config.setdefault("zero_optimization", {})
        self._replace_old_offload_keys(zero)
        self._add_stage3_prefixes(zero)
        self._normalize_offload_devices(zero)
        self._check_stage_and_precision(config)
        self._check_sizes(config)
        self._check_optimizer_and_scheduler(config)
        return config

    def _clean_section(self, content: dict[str, Any], schema: dict[str, Any], parents: Keys) -> dict[str, Any]:
        section = {}
        unknown = []  # top-level keys that resemble none of DeepSpeed's
        strict = bool(parents) and parents[0] in known.STRICT
        for key, value in content.items():
            keys = (*parents, key)
            if is_a_comment(key):
                if strict:
                    self._warn(keys, f"DeepSpeed rejects the comment key {key} inside {parents[-1]}. It is left out.")
            elif key in schema or not schema:
                if value is not None:
                    section[key] = self._clean_value(value, schema.get(key, object), keys)
                elif schema.get(key) in (int, float, bool):
                    self._warn(keys, f"{'.'.join(keys)} is null, so it takes DeepSpeed's default.")
            elif (hint := _misplaced_key_hint(key, schema, parents)) or parents:
                verb = "rejects" if strict else "ignores"
                self._warn(keys, f"{'.'.join(keys)} is no key that is known, and DeepSpeed {verb} such a key.{hint}")
                section[key] = value  # a release that is newer than this list may know it
            else:
                unknown.append(key)
                section[key] = value
        if unknown:
            named = listing(unknown if len(unknown) <= 4 else [*unknown[:4], "others"])
            self._warn((unknown[0],), f"DeepSpeed ignores {count(len(unknown), 'unknown key')}: {named}.")
        if not parents and len(unknown) == len(section):  # it is no DeepSpeed config at all
            return {}
        return section

    def _clean_value(self, value: Any, kind: Any, keys: Keys) -> Any:
        if isinstance(value, str) and (placeholder := PLACEHOLDER.search(value)):
            raise self._error(keys, f"{placeholder[0]} is a placeholder that was never filled in. Write its value.")
        if isinstance(value, dict) and (kind is object or isinstance(kind, dict)):
            return self._clean_section(value, kind if isinstance(kind, dict) else known.OPEN, keys)
        if isinstance(kind, dict):
            raise self._error(keys, f"{'.'.join(keys)} must be a section in braces, and is {value!r}.")
        if isinstance(value, list) and kind is object:
            return [self._clean_value(item, object, keys) for item in value]
        if isinstance(value, str) and kind is not str and (parsed := _parse_text(value)) != value:
            self._warn(keys, f'{".".join(keys)} is the text "{value}", which DeepSpeed may misread. Read as {parsed}.')
            value = parsed
        if kind is bool and value in (0, 1):
            return bool(value)
        if isinstance(value, float) and value.is_integer() and (kind is int or keys[-1].endswith(("_steps", "_size"))):
            return int(value)
        if kind is object or value == "auto" or type(value) is kind or (kind is float and type(value) is int):
            return value
        raise self._error(keys, f"{'.'.join(keys)} must be {_KINDS[kind]}, and is {value!r}.")

    def _replace_old_offload_keys(self, zero: dict[str, Any]) -> None:
        pinned = {"pin_memory": True} if zero.pop("cpu_offload_use_pin_memory", None) is True else {}
        for old, part in _OLD_OFFLOADS.items():
            if old not in zero:
                continue
            keys = ("zero_optimization", old)
            new = f"offload_{part}"
            verb = "rejects" if old == "cpu_offload_params" else "has deprecated"
            self._warn(keys, f"DeepSpeed {verb} {old}. It is read as {new}.")
            offloads = zero.pop(old) is True
            if new in zero and offloads != (known.get_explicit(zero[new], "device", "none") != "none"):
                raise self._error(keys, f"{old} contradicts {new}. Keep {new} alone.")
            if offloads:
                zero.setdefault(new, {"device": "cpu", **pinned})

    def _add_stage3_prefixes(self, zero: dict[str, Any]) -> None:
        for name in known.STAGE_3_KEYS:
            if name not in zero:
                continue
            value = zero.pop(name)
            if zero.setdefault(f"stage3_{name}", value) != value:
                raise self._error(("zero_optimization", name), f"{name} contradicts stage3_{name}. Keep one.")

    def _normalize_offload_devices(self, zero: dict[str, Any]) -> None:
        for part in ("offload_optimizer", "offload_param"):
            place = ("zero_optimization", part, "device")
            device = known.get_explicit(zero, f"{part}.device", "none")
            if device.lower() not in ("cpu", "nvme", "none"):
                raise self._error(place, f"{part}.device must be cpu, nvme or none, and is {device!r}.")
            if device != device.lower():
                self._warn(place, f"DeepSpeed rejects the device {device}. It is read as {device.lower()}.")
                zero[part]["device"] = device.lower()
            if device.lower() == "none":
                zero.pop(part, None)

    def _check_stage_and_precision(self, config: dict[str, Any]) -> None:
        stage = known.get_explicit(config, "zero_optimization.stage", 0)
        if stage not in (0, 1, 2, 3):
            raise self._error(("zero_optimization", "stage"), f"the stage must be 0, 1, 2 or 3, and is {stage}.")
        if known.get_explicit(config, "bf16.enabled") and known.get_explicit(config, "fp16.enabled"):
            raise self._error(("fp16", "enabled"), "fp16 and bf16 are both enabled. Keep one.")

    def _check_sizes(self, config: dict[str, Any]) -> None:
        minimums = {name: 1 for name, kind in known.KNOWN.items() if kind is int}
        minimums["zero_optimization.zero_hpz_partition_size"] = 0
        for name, minimum in minimums.items():
            if known.get_explicit(config, name, 1) < minimum:
                raise self._error(tuple(name.split(".")), f"{name} must be at least {minimum}.")

    def _check_optimizer_and_scheduler(self, config: dict[str, Any]) -> None:
        params = known.get(config, "optimizer.params", {})
        for name in ("lr", "eps", "weight_decay", "betas"):
            value = params.get(name, "auto")
            if value == "auto":
                continue
            items = value if isinstance(value, list) else [value]
            expected_length = 2 if name == "betas" else 1
            if len(items) != expected_length or any(type(item) not in (int, float) for item in items):
                kind = "a list of two numbers" if name == "betas" else "a number"
                raise self._error(("optimizer", "params", name), f"{name} must be {kind}, and is {value!r}.")
        for name in ("optimizer", "scheduler"):
            if name in config and not known.get_explicit(config, f"{name}.type"):
                raise self._error((name,), f"{name} has no type. Give one, or remove the section.")

    def _warn(self, keys: Keys, sentence: str) -> None:
        self.warnings.append(f"{self._document.key_position(keys)}: {sentence}")

    def _error(self, keys: Keys, problem: str) -> UsageError:
        return UsageError(f"{self._document.key_position(keys)}: {problem}")


def _parse_text(text: str) -> Any:
    word = text.strip().lower()
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return {"true": True, "false": False, "auto": "auto"}.get(word, text)


def _misplaced_key_hint(key: str, schema: dict[str, Any], parents: Keys) -> str:
    if parents and key in known.KNOWN:
        return " It belongs at the top level; check the braces."
    if not parents and key in known.KNOWN["zero_optimization"]:
        return " It belongs inside zero_optimization."
    close = difflib.get_close_matches(key.lower(), list(schema), n=1, cutoff=0.7 if parents else 0.85)
    return f" Did you mean {close[0]}?" if close else ""

"""From a parsed file to the config that its author meant, in one spelling."""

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
_LEFT_OUT = ("wandb", "comet", "tensorboard", "csv_monitor", "autotuning", "elasticity")


class Cleaner:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.warnings: list[str] = []

    def clean(self, content: dict[str, Any]) -> dict[str, Any]:
        content = dict(content)
        if "bfloat16" in content and "bf16" not in content:
            content["bf16"] = content.pop("bfloat16")
        if isinstance(content.get("zero_optimization"), bool):
            content["zero_optimization"] = {"stage": int(content["zero_optimization"])}
        for name in _LEFT_OUT:
            if known.get(content.pop(name, None), "enabled"):
                self._warn((name,), f"{name} is left out of the cells.")
        config = self._section(content, known.KNOWN, ())
        if not config:
            raise UsageError(f"{self._document.path} has none of DeepSpeed's keys. Check that it is the right file.")
        self._respell(config.setdefault("zero_optimization", {}))
        self._check(config)
        return config

    def _section(self, content: dict[str, Any], schema: dict[str, Any], above: Keys) -> dict[str, Any]:
        section, foreign = {}, []
        strict = bool(above) and above[0] in known.STRICT
        for key, value in content.items():
            keys = (*above, key)
            if is_a_comment(key):
                if strict:
                    self._warn(keys, f"DeepSpeed rejects the comment key {key} inside {above[-1]}. It is left out.")
            elif key in schema or not schema:
                if value is not None:
                    section[key] = self._value(value, schema.get(key, object), keys)
                elif schema.get(key) in (int, float, bool):
                    self._warn(keys, f"{'.'.join(keys)} is null, so it takes DeepSpeed's default.")
            elif (hint := _hint(key, schema, above)) or above:
                fate = "rejects" if strict else "ignores"
                self._warn(keys, f"{'.'.join(keys)} is no key that is known, and DeepSpeed {fate} such a key.{hint}")
                section[key] = value  # a release that is newer than this list may know it
            else:
                foreign.append(key)
                section[key] = value
        if foreign:
            named = listing([*foreign[:4], *(["others"] if foreign[4:] else [])])
            self._warn((foreign[0],), f"DeepSpeed ignores {count(len(foreign), 'unknown key')}: {named}.")
        return section if above or len(foreign) < len(section) else {}

    def _value(self, value: Any, kind: Any, keys: Keys) -> Any:
        if isinstance(value, str) and (placeholder := PLACEHOLDER.search(value)):
            raise self._refuse(keys, f"{placeholder[0]} is a placeholder that was never filled in. Write its value.")
        if isinstance(value, dict) and (kind is object or isinstance(kind, dict)):
            return self._section(value, kind if isinstance(kind, dict) else known.OPEN, keys)
        if isinstance(kind, dict):
            raise self._refuse(keys, f"{'.'.join(keys)} must be a section in braces, and is {value!r}.")
        if isinstance(value, list) and kind is object:
            return [self._value(item, object, keys) for item in value]
        if isinstance(value, str) and kind is not str and (meant := _meant(value)) != value:
            self._warn(keys, f'{".".join(keys)} is the text "{value}", which DeepSpeed may misread. Read as {meant}.')
            value = meant
        if kind is bool and value in (0, 1):
            return bool(value)
        if isinstance(value, float) and value.is_integer() and (kind is int or keys[-1].endswith(("_steps", "_size"))):
            return int(value)
        if kind is object or value == "auto" or type(value) is kind or (kind is float and type(value) is int):
            return value
        raise self._refuse(keys, f"{'.'.join(keys)} must be {_KINDS[kind]}, and is {value!r}.")

    def _respell(self, zero: dict[str, Any]) -> None:
        pinned = {"pin_memory": True} if zero.pop("cpu_offload_use_pin_memory", None) is True else {}
        for old, part in _OLD_OFFLOADS.items():
            if old not in zero:
                continue
            keys, new = ("zero_optimization", old), f"offload_{part}"
            fate = "rejects" if old == "cpu_offload_params" else "has deprecated"
            self._warn(keys, f"DeepSpeed {fate} {old}. It is read as {new}.")
            offloads = zero.pop(old) is True
            if new in zero and offloads != (known.given(zero[new], "device", "none") != "none"):
                raise self._refuse(keys, f"{old} contradicts {new}. Keep {new} alone.")
            if offloads:
                zero.setdefault(new, {"device": "cpu", **pinned})
        for name in known.OF_STAGE_3:
            if name in zero and zero.setdefault(f"stage3_{name}", zero[name]) != zero.pop(name):
                raise self._refuse(("zero_optimization", name), f"{name} contradicts stage3_{name}. Keep one.")
        for part in ("offload_optimizer", "offload_param"):
            place = ("zero_optimization", part, "device")
            if (device := known.given(zero, f"{part}.device", "none")).lower() not in ("cpu", "nvme", "none"):
                raise self._refuse(place, f"{part}.device must be cpu, nvme or none, and is {device!r}.")
            if device != device.lower():
                self._warn(place, f"DeepSpeed rejects the device {device}. It is read as {device.lower()}.")
                zero[part]["device"] = device.lower()
            if device.lower() == "none":
                zero.pop(part, None)

    def _check(self, config: dict[str, Any]) -> None:
        if (stage := known.given(config, "zero_optimization.stage", 0)) not in (0, 1, 2, 3):
            raise self._refuse(("zero_optimization", "stage"), f"the stage must be 0, 1, 2 or 3, and is {stage}.")
        if known.given(config, "bf16.enabled") and known.given(config, "fp16.enabled"):
            raise self._refuse(("fp16", "enabled"), "fp16 and bf16 are both enabled. Keep one.")
        counts = [name for name, kind in known.KNOWN.items() if kind is int]
        for name in (*counts, "zero_optimization.zero_hpz_partition_size"):
            if known.given(config, name, 1) < (name in counts):
                raise self._refuse(tuple(name.split(".")), f"{name} must be at least 1.")
        params = known.get(config, "optimizer.params", {})
        for name in ("lr", "eps", "weight_decay", "betas"):
            values = value if isinstance(value := params.get(name, "auto"), list) else [value]
            numbers = all(type(one) in (int, float) for one in values) and len(values) == 1 + (name == "betas")
            if value != "auto" and not numbers:
                kind = "a list of two numbers" if name == "betas" else "a number"
                raise self._refuse(("optimizer", "params", name), f"{name} must be {kind}, and is {value!r}.")
        for name in ("optimizer", "scheduler"):
            if name in config and not known.given(config, f"{name}.type"):
                raise self._refuse((name,), f"{name} has no type. Give one, or remove the section.")

    def _warn(self, keys: Keys, sentence: str) -> None:
        self.warnings.append(f"{self._document.of(keys)}: {sentence}")

    def _refuse(self, keys: Keys, problem: str) -> UsageError:
        return UsageError(f"{self._document.of(keys)}: {problem}")


def _meant(text: str) -> Any:
    word = text.strip().lower()
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return {"true": True, "false": False, "auto": "auto"}.get(word, text)


def _hint(key: str, schema: dict[str, Any], above: Keys) -> str:
    if above and key in known.KNOWN:
        return " It belongs at the top level; check the braces."
    if not above and key in known.KNOWN["zero_optimization"]:
        return " It belongs inside zero_optimization."
    close = difflib.get_close_matches(key.lower(), list(schema), n=1, cutoff=0.7 if above else 0.85)
    return f" Did you mean {close[0]}?" if close else ""

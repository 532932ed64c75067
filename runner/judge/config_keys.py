"""Finds the keys of the libraries' configs that a candidate adds, drops, or gives another default."""

from __future__ import annotations

import re
from collections.abc import Iterable

from runner.dsconfig.keys import sections_of
from runner.dsconfig.schema import ConfigSchema
from runner.judge.verdict import CellVerdict, KeyChange
from runner.protocol.messages import HAS_NO_KEY
from runner.store.attempt import Evidence
from runner.store.manifest import Stack

_LACKS_A_KEY = re.compile(rf"this (?P<config>\w+) {HAS_NO_KEY} (?P<key>\S+)")


def changes(evidence: Evidence, baseline: Stack, candidate: Stack, cells: Iterable[CellVerdict]) -> list[KeyChange]:
    """All of DeepSpeed's, and those of Trainer, TRL and peft that a cell sets."""
    return [*_of_deepspeed(evidence, baseline, candidate), *_gone_from_a_class(evidence, baseline, candidate, cells)]


def _gone_from_a_class(
    evidence: Evidence, baseline: Stack, candidate: Stack, cells: Iterable[CellVerdict]
) -> list[KeyChange]:
    gone = set()
    for cell in cells:
        if any(attempt.status == "ok" for attempt in evidence.of(baseline.name, cell.id)):
            matches = (_LACKS_A_KEY.fullmatch(attempt.summary) for attempt in evidence.of(candidate.name, cell.id))
            gone |= {(match["config"], match["key"]) for match in matches if match and match["config"] != "DeepSpeed"}
    return [KeyChange(candidate=candidate.label, config=config, key=key, change="gone") for config, key in sorted(gone)]


def _of_deepspeed(evidence: Evidence, baseline: Stack, candidate: Stack) -> list[KeyChange]:
    """New defaults come first, since they change a job whose config is left as it is."""
    stored = [evidence.stack_facts(stack.name).get("config_schema") for stack in (baseline, candidate)]
    if None in stored:
        return []
    old, new = map(ConfigSchema.model_validate, stored)
    label = candidate.label
    found = [
        KeyChange(candidate=label, key=name, change="new default", before=old.keys[name].default, after=key.default)
        for name, key in new.keys.items()
        if name in old.keys
        and key.has_a_default
        and old.keys[name].has_a_default
        and old.keys[name].default != key.default
    ]
    found += [KeyChange(candidate=label, key=name, change="gone") for name in _only_in(old, new)]
    found += [KeyChange(candidate=label, key=name, change="new") for name in _only_in(new, old)]
    return found


def _only_in(schema: ConfigSchema, other: ConfigSchema) -> list[str]:
    """A section that the other lacks altogether stands for all its keys. So do optimizers and schedulers."""
    others = other.names()
    sections = {section for name in others for section in sections_of(name)}
    found = []
    for name in schema.keys:
        prefixes = [*sections_of(name), name]
        if others.isdisjoint(prefixes) and name not in sections:
            found.append(next(prefix for prefix in prefixes if prefix not in sections))
    found += [f"optimizer.type={name}" for name in schema.optimizers if name not in other.optimizers]
    found += [f"scheduler.type={name}" for name in schema.schedulers if name not in other.schedulers]
    return list(dict.fromkeys(found))

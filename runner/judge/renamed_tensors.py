"""Pairs the tensors of two releases that name or lay out a model's weights differently."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from runner.judge.noise import Band
from runner.store.attempt import SCALAR, Attempt, Trace


def new_names(before: Attempt, after: Attempt) -> dict[str, str]:
    """By its name in `before`, the name in `after` of each renamed tensor. Both loaded it with the same values."""
    if "weights" not in before.traces or "weights" not in after.traces:
        return {}
    old = _by_fingerprint(before.traces["weights"], without=after.traces["weights"])
    new = _by_fingerprint(after.traces["weights"], without=before.traces["weights"])
    return {old[fingerprint]: new[fingerprint] for fingerprint in old.keys() & new.keys()}


def in_bands(bands: Mapping[str, Band], names: Mapping[str, str]) -> dict[str, Band]:
    """The bands, with their tensors under the new names."""
    return {name: replace(band, tensors=_renamed(band.tensors, names)) for name, band in bands.items()}


def as_in(candidate: Attempt, baseline: Attempt) -> Attempt:
    """The baseline's reference, with its tensors named as the candidate's are.

    Where a release has fused or split tensors, as transformers 5 did the experts', those are left out, provided that
    the model has as many weights as before. Its loss, its gradient norm and its other tensors still depend on them.
    """
    of_candidate = _names(candidate)
    of_baseline = _names(baseline)
    if not of_candidate or of_candidate == of_baseline:
        return baseline
    names = new_names(baseline, candidate)
    is_as_large = sum(candidate.facts["elements"].values()) == sum(baseline.facts["elements"].values())
    traces = dict(baseline.traces)
    for measure, trace in baseline.traces.items():
        if trace.tensors == SCALAR or not of_baseline.issuperset(trace.tensors):
            continue
        renamed = replace(trace, tensors=_renamed(trace.tensors, names))
        kept = [name for name in renamed.tensors if name in of_candidate or not is_as_large]
        traces[measure] = renamed.select(renamed.steps, kept or renamed.tensors)
    return replace(baseline, traces=traces)


def _names(attempt: Attempt) -> set[str]:
    return set(attempt.traces["weights"].tensors) if "weights" in attempt.traces else set()


def _renamed(tensors: tuple[str, ...], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(tensor, tensor) for tensor in tensors)


def _by_fingerprint(weights: Trace, without: Trace) -> dict[bytes, str]:
    """Of the tensors that `without` lacks, those whose values no other of them has."""
    shared = set(without.tensors)
    fingerprints = {
        name: values.astype("float32").tobytes()
        for name, values in zip(weights.tensors, weights.values[0], strict=True)
        if name not in shared
    }
    counts = Counter(fingerprints.values())
    return {fingerprint: name for name, fingerprint in fingerprints.items() if counts[fingerprint] == 1}

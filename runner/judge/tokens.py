"""Greedy tokens against the reference's, as far as they can be held to it."""

from __future__ import annotations

from collections.abc import Mapping

from runner.judge.noise import Band
from runner.store.attempt import Attempt, Check

_CLEAR_LEAD = 3.0  # in bands: two logits move, and the band is for a typical one


def check(attempt: Attempt, reference: Attempt, bands: Mapping[str, Band]) -> dict[str, Check]:
    """A prompt's tokens must match up to the first at which the reference's best two nearly tie."""
    observed = attempt.traces.get("tokens")
    expected = reference.traces.get("tokens")
    if observed is None or expected is None or "logits" not in bands:
        return {}
    near_tie = _CLEAR_LEAD * bands["logits"].direction.max()
    steps, names = expected.shared_with(observed)
    for step in steps:
        chosen, of_the_reference = (trace.select([step], names).values[0] for trace in (observed, expected))
        parted: set[str] = set()
        wrong = []
        for name, (token, _), (wanted, lead) in zip(names, chosen, of_the_reference, strict=True):
            prompt = name.partition(",")[0]
            if token != wanted and prompt not in parted:
                parted.add(prompt)
                if lead > near_tie:
                    wrong.append(f"({name})")
        if wrong:
            return {"tokens": Check(step, tuple(wrong))}
    return {"tokens": Check(max(observed.steps), ())}

"""The verdict on a run as it stands, which is never a pass while any of its work is left."""

from __future__ import annotations

from runner.judge import known_issues
from runner.judge.judge import Criteria, judge, unfinished
from runner.judge.verdict import Verdict
from runner.scheduler import pending
from runner.store.attempt import Evidence
from runner.store.manifest import Manifest


def current_verdict(manifest: Manifest, evidence: Evidence, criteria: Criteria) -> Verdict:
    verdict = judge(manifest, evidence, criteria, known_issues.shipped())
    left = pending.remaining(manifest, evidence, verdict)
    return unfinished(verdict, manifest.plan, left) if left else verdict

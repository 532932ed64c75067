"""What a standalone script can check of a finding, and for which cells there is such a script."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from runner.judge.verdict import Finding
from runner.triage.target import TargetFinding

_MEASURED = ("loss", "initial_loss", "grad_norm", "update", "resumed_loss")
_ON_THE_ENGINE_ALONE = ("resume", "export")
_ANOTHER_MACHINE = 1e-2  # relative; far above its rounding


@dataclass(frozen=True)
class ScriptCheck:
    name: str
    step: int
    expected: float | None  # none for a resume, which is held to the script's own unbroken run
    tolerance: float
    observed: float | None = None  # by the runner

    def is_seen_in(self, printed: str) -> bool:
        """Off by about as much as in the runner, and not merely because the script differs from it."""
        found = re.search(rf"{re.escape(self.name)} at step {self.step} is (\S+), and should be ([^\s;]+)", printed)
        if found is None or self.observed is None or not math.isfinite(self.observed):
            return found is not None and (self.observed is None or not math.isfinite(float(found[1])))
        return abs(float(found[1]) - self.observed) <= abs(float(found[2]) - self.observed) / 2


def of(target: TargetFinding) -> list[ScriptCheck]:
    """The chased finding's comes first. Without one for it, those that went wrong with it stand in."""
    own = [one for one in target.judged.findings if one.stack == target.finding.stack and (one.blocks or target.fixed)]
    checks = filter(None, map(_check, [target.finding, *own]))
    return list({check.name.partition(" of ")[0]: check for check in checks}.values())


def why_no_script(target: TargetFinding) -> str | None:
    axes = target.cell.axes
    written = {
        "parallel": ("zero",),
        "adapter": ("none",),
        "resume_from": ("step",),
        "scenario": ("train", "eval_first", *_ON_THE_ENGINE_ALONE * str(axes["driver"]).startswith("engine")),
    }
    if name := next((name for name, values in written.items() if axes[name] not in values), None):
        return f"there is no standalone script for {name}={axes[name]} with driver={axes['driver']}"
    if not of(target) and target.finding.signal not in ("crash", "hang"):
        return f"a standalone script cannot measure its {target.finding.measure}"
    return None


def _check(finding: Finding) -> ScriptCheck | None:
    if finding.measure == "zero_to_fp32":
        return ScriptCheck("export error", finding.step, 0.0, 1e-6)
    if finding.measure not in _MEASURED or finding.expected is None or not finding.band:
        return None
    apart = abs(finding.observed - finding.expected) if finding.observed is not None else math.nan
    if apart <= finding.band:  # an update of the right size in the wrong direction
        return None
    # Midway between the noise and the fault, on a scale of logarithms.
    tolerance = (
        math.sqrt(finding.band * apart)
        if math.isfinite(apart)
        else max(finding.band, _ANOTHER_MACHINE * abs(finding.expected))
    )
    name = f"update of {finding.tensors[0]}" if finding.measure == "update" else finding.measure
    expected = None if finding.measure == "resumed_loss" else float(f"{finding.expected:.8g}")
    return ScriptCheck(
        name,
        finding.step,
        expected,
        float(f"{tolerance:.2g}"),
        math.nan if finding.shape == "nan" else finding.observed,
    )

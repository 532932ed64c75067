"""What a standalone script can check of a finding, and for which cells there is such a script."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from runner.judge.verdict import Finding
from runner.plan.axes import PEFT_METHODS
from runner.plan.models import Model
from runner.protocol.loops import LOOPS
from runner.protocol.measures import SKETCH_ELEMENTS, SKETCH_ERROR
from runner.triage.reproducer import helpers
from runner.triage.target import TargetFinding

_SCRIPT_MEASURES = ("loss", "initial_loss", "grad_norm", "update", "resumed_loss")
_FALLBACK_TOLERANCE = 1e-2  # relative, and far above the rounding differences between machines


@dataclass(frozen=True)
class ScriptCheck:
    """One value that the script compares with what plain PyTorch gives."""

    name: str
    step: int
    expected: float | None  # None for a resume, which is compared with the script's own uninterrupted run
    tolerance: float
    observed: float | None = None  # the wrong value that the runner saw

    def failed_in(self, output: str) -> bool:
        """Tells whether the script's output has this check failing by about as much as in the runner.

        A failure of another size would only show that the script differs from the runner.
        """
        match = re.search(rf"{re.escape(self.name)} at step {self.step} is (\S+), and should be ([^\s;]+)", output)
        if match is None:
            return False
        if self.observed is None:
            return True
        script_value = float(match[1])
        if not math.isfinite(self.observed):
            return not math.isfinite(script_value)
        expected = float(match[2])
        return abs(script_value - self.observed) <= abs(expected - self.observed) / 2


def for_target(target: TargetFinding) -> list[ScriptCheck]:
    """Lists a check for each measure that went wrong, with that of the target finding first.

    If the script cannot measure the target finding, the cell's other findings are used in its place.
    """
    related = [
        finding
        for finding in target.cell_verdict.findings
        if finding.stack == target.finding.stack and (finding.blocks or target.fixed)
    ]
    has_large_tensors = _may_have_large_tensors(target.manifest.plan.models[target.cell.model])
    by_measure: dict[str, ScriptCheck] = {}
    for finding in (target.finding, *related):
        if finding.measure == "update" and target.cell.axes["parallel"] == "pipeline":  # one stage holds that weight
            continue
        if check := _check_for(finding, has_large_tensors):
            by_measure.setdefault(check.name.partition(" of ")[0], check)
    return list(by_measure.values())


def why_no_script(target: TargetFinding) -> str | None:
    """Returns the reason why there is no standalone script for a finding, or None if there is one."""
    if target.manifest.plan.command:
        return "the job is a command of your own"
    if target.manifest.plan.trust_remote_code:
        return "a standalone script runs no model's own code"
    axes = target.cell.axes
    scenarios = ["train", "eval_first"]
    if str(axes["driver"]).startswith("engine"):
        scenarios += ["resume", "export"]
    strategies = ["zero", "ulysses", "pipeline"]
    if target.finding.signal == "crash":  # the script does not know the names that AutoEP gives to the experts
        strategies.append("autoep")
    if axes["driver"] == "trainer":
        scenarios.append("resume")
        strategies.append("ddp")
    if target.cell.as_production:
        return "it shows only with run_as=production, and a standalone script delays no streams"
    loops = ["plain", "chat_dataset"]
    if axes["driver"] == "engine":
        loops += filter(helpers.has_hooks, LOOPS)
    supported = {
        "parallel": strategies,
        "adapter": ["none", *PEFT_METHODS],
        "optimizer": ["adamw", "sgd", "deepspeed", "own"],
        "resume_from": ["step"],
        "scenario": scenarios,
        "loop": loops,
    }
    for name, values in supported.items():
        if axes[name] not in values:
            return f"there is no standalone script for {name}={axes[name]} with driver={axes['driver']}"
    if not for_target(target) and target.finding.signal not in ("crash", "hang"):
        return f"a standalone script cannot measure its {target.finding.measure}"
    return None


def _may_have_large_tensors(model: Model) -> bool:
    """Whether the runner may have estimated the size of an update, which the script measures."""
    config = {} if model.shrink else model.known_config()
    rows = max(config.get("vocab_size") or math.inf, config.get("intermediate_size") or math.inf)
    return bool(rows * (config.get("hidden_size") or math.inf) > SKETCH_ELEMENTS)


def _check_for(finding: Finding, has_large_tensors: bool) -> ScriptCheck | None:
    if finding.measure == "zero_to_fp32":
        return ScriptCheck("export error", finding.step, expected=0.0, tolerance=1e-6)
    if finding.measure not in _SCRIPT_MEASURES or finding.expected is None or not finding.band:
        return None
    band = finding.band
    if finding.measure == "update" and has_large_tensors:
        band = max(band, SKETCH_ERROR * abs(finding.expected))
    error = abs(finding.observed - finding.expected) if finding.observed is not None else math.nan
    if error <= band:  # an update of the right size in the wrong direction
        return None
    if math.isfinite(error):
        tolerance = math.sqrt(band * error)  # midway between the noise and the fault, on a log scale
    else:
        tolerance = max(band, _FALLBACK_TOLERANCE * abs(finding.expected))
    return ScriptCheck(
        name=f"update of {finding.tensors[0]}" if finding.measure == "update" else finding.measure,
        step=finding.step,
        expected=None if finding.measure == "resumed_loss" else float(f"{finding.expected:.8g}"),
        tolerance=float(f"{tolerance:.2g}"),
        observed=math.nan if finding.shape == "nan" else finding.observed,
    )

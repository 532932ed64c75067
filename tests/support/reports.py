"""Made-up runs and their written reports, for the tests of the reports."""

from dataclasses import replace

from benchmarks.scale import MANY_AXES
from runner.judge.judge import Criteria
from runner.report import files
from runner.store.folder import RunFolder
from tests.support.fake_evidence import Run, ended, healthy, scaled

# Text from a log that would break each form of the report if it were not escaped.
HOSTILE = "=cmd|'/c calc'!A0 </pre><script>alert(1)</script><img src=x> ]]> & @octocat \x1b[31m\x00 é"


def a_thousand_cells():
    """Makes a run in which a third of the cells crash, in many ways, and another third have wrong gradients."""
    run = Run(*MANY_AXES)
    traceback = "".join(f'  File "deepspeed/runtime/{"x" * 100}.py", line {line}\n' for line in range(200))
    for number, cell in enumerate(run.plan.cells):
        error = f"Error{chr(97 + number % 26)}{chr(97 + number % 4)}: {'why ' * 200}"
        crash = replace(ended("crash", error), traceback=traceback)
        wrong = scaled(healthy(), 2, "grad_norm", "measured_grad_norm", "gradients", "update", "loss")
        run.set("candidate", [crash, wrong, healthy(20)][number % 3], task=cell.id)
    return run


def written(run, tmp_path, **criteria):
    """Writes every report of the run into `tmp_path`, and returns the text of report.md."""
    files.write(RunFolder(tmp_path), run.manifest, run.evidence, Criteria(**criteria), run.verdict(**criteria))
    return (tmp_path / "report.md").read_text()

"""What DeepSpeed's monitors, MLflow, Lightning and Trainer really write is read as the curves that they were given."""

import pytest

from runner.logs import discovery
from tests.support.real_runs import ROOT, qualify, verb

pytestmark = [pytest.mark.training, pytest.mark.slow]
OF_LIGHTNING = {"loss", "grad_norm", "lr", "eval_loss"}
OF_TRAINER = {"loss", "grad_norm", "lr", "eval_loss.a", "eval_loss.b", "logged_run_time"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loggers")
    pins = ("baseline.lightning=2.6.6", "baseline.mlflow-skinny=3.19.0", "baseline.tensorboard=2.20.0")
    command = (f"command=python loggers.py {folder}/logs", f"command.metrics={folder}/logs/trainer-state")
    finished = qualify(
        folder / "run", *pins, *command, "command.repeats=0", "procs_per_node=1", cwd=ROOT / "tests/own_job"
    )
    assert (folder / "logs/trainer.jsonl").exists(), finished.stdout + finished.stderr
    return folder / "logs"


@pytest.mark.parametrize(
    ("name", "job", "interval", "measures"),
    [
        ("deepspeed-csv", "deepspeed", 1, {"loss", "lr"}),
        ("deepspeed-events", "deepspeed", 1, {"loss", "lr"}),
        ("mlruns", "deepspeed", 1, {"loss", "lr"}),
        ("lightning-csv", "lightning", 3, OF_LIGHTNING),
        ("lightning-events", "lightning", 3, OF_LIGHTNING),
        ("trainer-state", "trainer", 1, OF_TRAINER),
        ("trainer-events", "trainer", 1, OF_TRAINER),
        ("trainer.log", "trainer", 1, OF_TRAINER),
    ],
)
def test_a_real_log_has_the_true_losses_at_the_true_steps(written, tmp_path, name, job, interval, measures):
    truth = discovery.read(str(written / f"{job}.jsonl")).curves["loss"].points()
    log = discovery.read(str(written / name)).from_step_one()
    expected = {step: loss for step, loss in truth.items() if step % interval == 0}
    assert log.curves["loss"].points() == pytest.approx(expected, rel=1e-3)
    assert set(log.curves) == measures
    status, printed = verb("compare", written / f"{job}.jsonl", written / name, f"out={tmp_path / 'out'}")
    assert status == 0, printed

"""A log reads the same however it was saved, or is refused with the cause."""

import math
import random

import pytest
from tensorboardX import SummaryWriter

from runner.logs import LogError, Options, discovery
from tests.support.logs import as_console, as_lines, as_state, as_table, curves, read, rows, written


def without_the_run_time(found):
    """Only Trainer's own forms have one."""
    return {name: points for name, points in found.items() if name != "logged_run_time"}


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("form", [as_state, as_console, as_lines, as_table])
def test_every_form_gives_the_same_curves_also_after_a_resume(tmp_path, form, seed):
    history = rows(curves(seed))
    if seed % 2:
        history = [*history[:10], *rows(curves(seed + 1))[10:17], *history[10:]]
    assert without_the_run_time(read(written(tmp_path, form, history, seed))) == curves(seed)


@pytest.mark.parametrize("wrapped", ["```text\n{}\n```\n", "// from the nightly\n{}", "# from the nightly\n\n{}"])
@pytest.mark.parametrize("form", [as_state, as_console, as_lines, as_table])
def test_a_log_in_a_fence_or_under_a_comment_reads_like_the_bare_one(tmp_path, form, wrapped):
    name, text = form(rows(curves(0)), random.Random(0))
    (tmp_path / name).write_text(wrapped.format(text))
    assert without_the_run_time(read(tmp_path / name)) == curves(0)


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_log_is_read_or_refused_and_never_crashes(tmp_path, seed):
    chance = random.Random(seed)
    name, text = chance.choice([as_state, as_console, as_lines, as_table])(rows(curves(0, 3)), chance)
    text = list(text)
    for _ in range(3):
        text[chance.randrange(len(text))] = chance.choice([*'{}[]",;:.-e\n\0', "nan", "null", "1e999"])
    (tmp_path / name).write_text("".join(text))
    try:
        assert read(tmp_path / name)["loss"]
    except LogError as error:
        assert name in str(error)


def test_tensorboard_events_over_a_resume(tmp_path):
    for suffix, steps, loss in (("a", (1, 2, 3), 9.0), ("b", (2, 3, 4), 0.5)):
        with SummaryWriter(str(tmp_path / "runs"), filename_suffix=suffix) as writer:
            writer.add_text("args", "text")
            for step in steps:
                writer.add_scalar("train/loss", loss, step)
            writer.add_scalar("train/train_loss", 7.0, 4)
    assert read(tmp_path) == {"loss": {1: 9.0, 2: 0.5, 3: 0.5, 4: 0.5}}


def test_a_pattern_and_a_table_with_a_row_for_each_value(tmp_path):
    (tmp_path / "a.log").write_text("it 1 | l=2.5, ok\nnoise\nit 2 | l=nan, ok\n")
    losses = read(tmp_path / "a.log", pattern=r"it (?P<step>\d+) \| l=(?P<loss>\S+)")["loss"]
    assert losses[1] == 2.5
    assert math.isnan(losses[2]) is True
    (tmp_path / "b.csv").write_text("run_id,key,value,step\nx,loss,2.5,1\nx,lr,0.1,1\nx,loss,2.25,2\n")
    assert read(tmp_path / "b.csv") == {"loss": {1: 2.5, 2: 2.25}, "lr": {1: 0.1}}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "step,loss\n1,2,5\n", "more cells than the header"),
        ("a.csv", "step;loss\n1;2,5\n2;2.4\n", "decimal comma and others a point"),
        ("a.csv", "Step,a - loss,b - loss\n1,2,3\n", "could be its loss"),
        ("a.csv", "step,loss\n1,#DIV/0!\n", "line 2 is not a number"),
        ("a.csv", "step,accuracy\n1,2\n", "Its series are: step, accuracy. Pick one with series.loss=NAME"),
        ("a.csv", "Wall time,Step,Value\n1,1,2\n", "series are: .*Value"),
        ("a.csv", "run_id,key,value,step\na,loss,3,1\nb,loss,2,1\n", "several runs"),
        ("run-tag-train_loss_scale.csv", "Wall time,Step,Value\n1,1,2\n", "series are: .*Value"),
        ("a.jsonl", '{"loss": 1}\nbroken\n{"loss": 2}', "line 2 is not JSON"),
        ("a.json", '{\n"log_history": [', "cut short"),
        ("a.json", '{\n"log_history": [{"lo', "cut short"),
        ("a.json", '// mine\n{\n"log_history": [{"loss": 1 "step": 1}]}', "line 3, column 28 .* Mend that line"),
        ("a.json", "[" * 100_000, "nests deeper"),
        ("a.log", "{'loss': 0.0}\n{'loss': 0.0}", "0 throughout"),
        ("a.log", "", "no training loss"),
    ],
    ids=lambda value: value[:20],
)
def test_what_could_be_misread_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(LogError, match=cause):
        discovery.read(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "step;loss\n1.0;2,5\n2.0;2,25\n"),
        ("a.csv", "step,split,loss\n1,train,2.5\n2,train,2.25\n2,val,9\n"),
        ("a.csv", "Step,Loss (train),Loss (val)\n1,2.5,\n2,2.25,9\n"),
        ("a.csv", "key,value,step\nloss,2.5,1\nloss,2.25,2\ntrain_loss,9,2\n"),
        ("run-a-tag-train_loss.csv", "Wall time,Step,Value\n7,1,2.5\n8,2,2.25\n"),
        ("a.log", "{'loss': 'infonce'}\n" + "{'loss': 2.5, 'epoch': 0.1}\n" * 2 + "{'loss': 2.25, 'epoch': 0.2}"),
    ],
)
def test_what_is_not_the_training_loss_stays_out_of_it(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name)["loss"] == {1: 2.5, 2: 2.25}


def test_a_folder_with_two_runs_is_refused(tmp_path):
    for seed in (0, 1):
        written(tmp_path / f"version_{seed}", as_table, rows(curves(seed, 10 + seed)))
    with pytest.raises(LogError, match="different runs"):
        discovery.read(str(tmp_path))


def test_a_damaged_log_that_another_stands_in_for_is_named(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{\n "log_history": [{"step": 1, ')
    (tmp_path / "metrics.csv").write_text("step,loss\n1,2.5\n")
    log = discovery.read(str(tmp_path))
    assert log.curves["loss"].points() == {1: 2.5}
    assert log.notes[0][:50] == "A log was passed over. trainer_state.json: line 2,"


def test_a_later_line_for_the_same_step_does_not_undo_a_nan(tmp_path):
    (tmp_path / "a.log").write_text("step 1 loss nan\nstep 1 loss 2.5\nstep 2 loss 2.4\nstep 2 loss 2.25\n")
    losses = read(tmp_path / "a.log", pattern=r"step (?P<step>\d+) loss (?P<loss>\S+)")["loss"]
    assert math.isnan(losses[1])
    assert losses[2] == 2.325


def test_reading_long_output_counts_as_progress(tmp_path):
    path = tmp_path / "rank-0.log"
    path.write_text("step 1 loss 2.5\n" + f"{'x' * 1023}\n" * 4096 + "step 2 loss 2.4\n")
    reports = []
    log = discovery.read(str(path), Options(report_progress=lambda: reports.append(1)))
    assert log.curves["loss"].points() == {1: 2.5, 2: 2.4}
    assert len(reports) >= 4

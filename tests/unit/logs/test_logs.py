"""The readers of logs, and `compare` on them."""

import json
import math
import random

import pytest
from tensorboardX import SummaryWriter

from runner.logs import LogError, discovery


def curves(seed, steps=30):
    chance = random.Random(seed)
    return {
        name: {step: round(size * chance.uniform(0.9, 1.1), 4) for step in range(1, steps + 1)}
        for name, size in (("loss", 3), ("grad_norm", 1))
    }


def rows(given):
    return [
        {name: given[name][step] for name in given} | {"epoch": step / 1000, "step": step} for step in given["loss"]
    ]


def as_state(history, chance=None):
    return "trainer_state.json", json.dumps(
        {"log_history": [*history, {"train_loss": 9, "train_runtime": 1, "step": 99}]}, indent=2
    )


def as_console(history, chance):
    shown = chance.choice([float, str])
    lines = [f"\r 1%|# | 1/9 [00:01]{ ({key: shown(row[key]) for key in row if key != 'step'}) }" for row in history]
    return "job.out", "\n".join(["[INFO] config {'lr': 1}", *lines, "{'train_runtime': 1.0, 'train_loss': 9.0}"])


def as_lines(history, chance):
    lines = [json.dumps({f"train/{key}" if key != "step" else "_step": row[key] for key in row}) for row in history]
    return "metrics.jsonl", "\n".join([*lines, chance.choice(["", '{"train/lo'])])


def as_table(history, chance):
    delimiter, comma, quote = chance.choice(",;\t"), chance.random() < 0.5, chance.choice(["", '"'])
    quote = '"' if comma and delimiter == "," else quote
    names = {
        "step": chance.choice(["Step", "global_step", "train/global_step", "iteration"]),
        "loss": chance.choice(["Loss", "train/loss", "Training Loss", "run 7 - train/loss", "train_loss"]),
        "grad_norm": chance.choice(["grad_norm", "Gradient Norm", "train/grad_norm"]),
        "idle": "eval/loss",
    }
    order = chance.sample(list(names), len(names))
    table = [[names[key] for key in order]]
    table += [[str(row.get(key, "")).replace(".", "," if comma else ".") for key in order] for row in history]
    lines = [delimiter.join(f"{quote}{cell}{quote}" for cell in row) for row in table]
    return "export.csv", chance.choice(["\n", "\r\n"]).join(
        [*chance.choice([[], ["Loss"], ["My run", ""]]), *lines, delimiter * 3]
    )


def written(folder, form, history, seed=0):
    chance = random.Random(seed)
    name, text = form(history, chance)
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))
    return str(folder / name)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("form", [as_state, as_console, as_lines, as_table])
def test_every_form_gives_the_same_curves_also_after_a_resume(tmp_path, form, seed):
    history = rows(curves(seed))
    if seed % 2:
        history = [*history[:10], *rows(curves(seed + 1))[10:17], *history[10:]]
    assert discovery.read(written(tmp_path, form, history, seed)).curves == curves(seed)


@pytest.mark.parametrize("wrapped", ["```text\n{}\n```\n", "// from the nightly\n{}", "# from the nightly\n\n{}"])
@pytest.mark.parametrize("form", [as_state, as_console, as_lines, as_table])
def test_a_log_in_a_fence_or_under_a_comment_reads_like_the_bare_one(tmp_path, form, wrapped):
    name, text = form(rows(curves(0)), random.Random(0))
    (tmp_path / name).write_text(wrapped.format(text))
    assert discovery.read(str(tmp_path / name)).curves == curves(0)


@pytest.mark.parametrize("seed", range(200))
def test_a_damaged_log_is_read_or_refused_and_never_crashes(tmp_path, seed):
    chance = random.Random(seed)
    name, text = chance.choice([as_state, as_console, as_lines, as_table])(rows(curves(0, 3)), chance)
    text = list(text)
    for _ in range(3):
        text[chance.randrange(len(text))] = chance.choice([*'{}[]",;:.-e\n\0', "nan", "null", "1e999"])
    (tmp_path / name).write_text("".join(text))
    try:
        assert discovery.read(str(tmp_path / name)).curves["loss"]
    except LogError as error:
        assert name in str(error)


def test_tensorboard_events_over_a_resume(tmp_path):
    for suffix, steps, loss in (("a", (1, 2, 3), 9.0), ("b", (2, 3, 4), 0.5)):
        with SummaryWriter(str(tmp_path / "runs"), filename_suffix=suffix) as writer:
            writer.add_text("args", "text")
            for step in steps:
                writer.add_scalar("train/loss", loss, step)
            writer.add_scalar("train/train_loss", 7.0, 4)
    assert discovery.read(str(tmp_path)).curves == {"loss": {1: 9.0, 2: 0.5, 3: 0.5, 4: 0.5}}


def test_a_pattern_and_a_table_with_a_row_for_each_value(tmp_path):
    (tmp_path / "a.log").write_text("it 1 | l=2.5, ok\nnoise\nit 2 | l=nan, ok\n")
    losses = discovery.read(str(tmp_path / "a.log"), r"it (?P<step>\d+) \| l=(?P<loss>\S+)").curves["loss"]
    assert losses[1] == 2.5
    assert math.isnan(losses[2]) is True
    (tmp_path / "b.csv").write_text("run_id,key,value,step\nx,loss,2.5,1\nx,lr,0.1,1\nx,loss,2.25,2\n")
    assert discovery.read(str(tmp_path / "b.csv")).curves == {"loss": {1: 2.5, 2: 2.25}}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "step,loss\n1,2,5\n", "more cells than the header"),
        ("a.csv", "step;loss\n1;2,5\n2;2.4\n", "decimal comma and others a point"),
        ("a.csv", "Step,a - loss,b - loss\n1,2,3\n", "could be its loss"),
        ("a.csv", "step,loss\n1,#DIV/0!\n", "line 2 is not a number"),
        ("a.csv", "step,accuracy\n1,2\n", "no column"),
        ("a.csv", "Wall time,Step,Value\n1,1,2\n", "Rename that column"),
        ("a.csv", "epoch,step,loss\n0,1,3\n0,2,2\n1,1,1\n", "begin again in each epoch"),
        ("a.csv", "run_id,key,value,step\na,loss,3,1\nb,loss,2,1\n", "several runs"),
        ("run-tag-train_loss_scale.csv", "Wall time,Step,Value\n1,1,2\n", "Rename that column"),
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
    assert discovery.read(str(tmp_path / name)).curves["loss"] == {1: 2.5, 2: 2.25}


def test_a_folder_with_two_runs_is_refused(tmp_path):
    for seed in (0, 1):
        written(tmp_path / f"version_{seed}", as_table, rows(curves(seed, 10 + seed)))
    with pytest.raises(LogError, match="different runs"):
        discovery.read(str(tmp_path))


def test_a_damaged_log_that_another_stands_in_for_is_named(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{\n "log_history": [{"step": 1, ')
    (tmp_path / "metrics.csv").write_text("step,loss\n1,2.5\n")
    log = discovery.read(str(tmp_path))
    assert log.curves["loss"] == {1: 2.5}
    assert log.notes[0][:50] == "A log was passed over. trainer_state.json: line 2,"


def changed(given, name, factor, steps):
    return given | {name: {step: value * (factor if step in steps else 1) for step, value in given[name].items()}}


def every_fifth(given):
    means = {
        step: sum(given["loss"][at] for at in range(step - 4, step + 1)) / 5 for step in given["loss"] if step % 5 == 0
    }
    return given | {"loss": means}


@pytest.mark.parametrize(
    ("second", "form", "status"),
    [
        (curves(0), as_table, 0),
        (curves(0), as_console, 0),
        (every_fifth(curves(0)), as_state, 0),
        (changed(curves(0), "loss", 1.001, range(99)), as_state, 0),
        (changed(curves(0), "grad_norm", 3, [20]), as_state, 0),  # honest runs spike at different steps
        (changed(curves(0), "grad_norm", 3, [1]), as_state, 1),
        (changed(curves(0), "grad_norm", 0.25, range(15, 99)), as_lines, 1),
        (changed(curves(0), "loss", 15 / 16, range(99)), as_console, 1),
        (changed(curves(0), "loss", math.nan, [30]), as_state, 1),
        ({name: dict(list(curve.items())[:20]) for name, curve in curves(0).items()}, as_state, 3),
        (
            curves(0) | {"loss": curves(0)["loss"] | {31: math.nan}, "grad_norm": curves(0)["grad_norm"] | {31: 1}},
            as_state,
            1,
        ),
        ({"loss": curves(0)["loss"]}, as_state, 3),
    ],
)
def test_compare_judges_two_logs_and_writes_the_same_reports(cli, tmp_path, second, form, status):
    logs = written(tmp_path / "a", as_state, rows(curves(0))), written(tmp_path / "b", form, rows(second))
    got, printed, said = cli("compare", *logs, "out=judged")
    assert got == status, printed + said
    assert "Noise was not measured" in printed, printed + said
    assert all((tmp_path / "judged" / name).exists() for name in ("report.html", "junit.xml", "metrics.parquet"))


def test_repeats_widen_the_bands_and_the_folder_is_judged_again(cli, tmp_path):
    shifts = {"a": 1, "b": 1.03, "c": 0.99}
    a, b, c = (
        written(tmp_path / name, as_state, rows(changed(curves(0), "loss", by, range(99))))
        for name, by in shifts.items()
    )
    assert [cli("compare", a, b, "out=one")[0], cli("compare", a, b, f"repeats={c}")[0]] == [1, 0]
    assert [cli("report", "one")[0], cli("report", "one", "bands.loss=0.1")[0]] == [1, 0]


def test_a_second_log_that_goes_on_beyond_the_first_is_undecided(cli, tmp_path):
    short = {name: dict(list(curve.items())[:5]) for name, curve in curves(0).items() if name != "eval_loss"}
    logs = written(tmp_path / "a", as_state, rows(short)), written(tmp_path / "b", as_state, rows(curves(0)))
    assert cli("compare", *logs)[0] == 3


def test_a_later_line_for_the_same_step_does_not_undo_a_nan(tmp_path):
    (tmp_path / "a.log").write_text("step 1 loss nan\nstep 1 loss 2.5\nstep 2 loss 2.4\nstep 2 loss 2.25\n")
    losses = discovery.read(str(tmp_path / "a.log"), r"step (?P<step>\d+) loss (?P<loss>\S+)").curves["loss"]
    assert math.isnan(losses[1])
    assert losses[2] == 2.25


def test_the_scope_of_two_logs_names_only_the_curves_that_both_hold(cli, tmp_path):
    for name, norm_name in (("a", "grad_norm"), ("b", "grad_norm"), ("c", "unknown_name")):
        lines = [json.dumps({"step": step, "loss": 3 - step / 10, norm_name: 1.5}) for step in range(1, 9)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    assert "two logs, on their loss and gradient norm." in cli("compare", "a.jsonl", "b.jsonl", "out=both")[1]
    assert "two logs, on their loss." in cli("compare", "a.jsonl", "c.jsonl", "out=one")[1]

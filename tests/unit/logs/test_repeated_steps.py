"""Ranks, epochs and resumes all repeat steps, and each is read as what it is."""

import math

import pytest

from tests.support.logs import read

PATTERN = r"step (?P<step>\d+).*loss (?P<loss>\S+)"


def loss(step):
    return round(2 + 8 / step, 4)


def expected(last):
    return {step: loss(step) for step in range(1, last + 1)}


@pytest.fixture(params=[None, PATTERN], ids=["plain", "pattern"])
def curves_of(request, tmp_path):
    def of_lines(lines):
        (tmp_path / "a.log").write_text("\n".join(lines))
        return read(tmp_path / "a.log", pattern=request.param)

    return of_lines


@pytest.mark.parametrize("prefix", ["[rank{}] ", "[rank{}]:", "[default{}]:", " {}: ", "[1,{}]<stdout>:"])
@pytest.mark.parametrize("order", [lambda pair: pair, lambda pair: pair[::-1]], ids=["by step", "by rank"])
def test_ranks_that_are_named(curves_of, prefix, order):
    pairs = sorted(((step, rank) for step in range(1, 7) for rank in (0, 1)), key=order)
    curves = curves_of(f"{prefix.format(rank)}step {step} loss {loss(step) + rank}" for step, rank in pairs)
    assert curves["loss"] == expected(6)
    assert curves["mean_rank_loss"] == pytest.approx({step: loss(step) + 0.5 for step in range(1, 7)})


def test_a_nan_of_any_rank_counts(curves_of):
    lines = [
        f"[rank{rank}] step {step} loss {'nan' if (step, rank) == (2, 1) else 2.5}"
        for step in (1, 2)
        for rank in (0, 1, 2)
    ]
    assert math.isnan(curves_of(lines)["loss"][2])


@pytest.mark.parametrize("steps", [[1, 1, 2, 2, 3, 3, 4, 4], [1, 2, 1, 2, 3, 4, 3, 4], [1, 2, 3, 1, 2, 4, 3, 4]])
def test_ranks_that_are_not_named_are_averaged_in_whatever_order_they_print(curves_of, steps):
    lines = [f"step {step} loss {loss(step) + steps[:index].count(step)}" for index, step in enumerate(steps)]
    assert curves_of(lines)["loss"] == pytest.approx({step: loss(step) + 0.5 for step in range(1, 5)})


@pytest.mark.parametrize("label", ["epoch {} ", "Epoch [{}/9] ", ""])
def test_steps_that_begin_again_in_each_epoch_are_counted_on(curves_of, label):
    lines = [f"{label.format(index // 5)}step {index % 5 + 1} loss {loss(index + 1)}" for index in range(13)]
    assert curves_of(lines)["loss"] == expected(13)


def test_epochs_whose_steps_count_from_zero_with_their_evaluations(tmp_path):
    rows = ["0,0,4,", "0,10,3,", "0,10,,9", "1,0,2,", "1,10,1,", "1,10,,8"]
    (tmp_path / "a.csv").write_text("\n".join(["epoch,step,loss,val_loss", *rows]))
    assert read(tmp_path / "a.csv") == {"loss": {0: 4, 10: 3, 20: 2, 30: 1}, "eval_loss": {10: 9, 30: 8}}


def test_a_resume_within_a_later_epoch(curves_of):
    indices = [*range(9), *range(6, 15)]
    lines = [
        f"epoch {index // 5} step {index % 5 + 1} loss {99 if 6 <= at < 9 else loss(index + 1)}"
        for at, index in enumerate(indices)
    ]
    assert curves_of(lines)["loss"] == expected(15)


@pytest.mark.parametrize("broken_off", [range(1, 9), range(1, 4)], ids=["resumed", "started again"])
def test_a_broken_off_run_does_not_count(curves_of, broken_off):
    again = range(6, 21) if len(broken_off) > 5 else range(1, 21)
    lines = [f"step {step} loss {99 if step in again else loss(step)}" for step in broken_off]
    assert curves_of([*lines, *(f"step {step} loss {loss(step)}" for step in again)])["loss"] == expected(20)


def test_named_ranks_over_a_resume(curves_of):
    steps = [*range(1, 9), *range(6, 21)]
    lines = [
        f"[rank{rank}] step {step} loss {99 if 5 <= at < 8 else loss(step)}"
        for at, step in enumerate(steps)
        for rank in (0, 1)
    ]
    assert curves_of(lines) == {"loss": expected(20), "mean_rank_loss": expected(20)}


@pytest.mark.parametrize(
    "summary", [["Best: step 12, loss 9"], ["Saved: step 20, loss 9"], ["1st: step 5, loss 9", "2nd: step 9, loss 9"]]
)
@pytest.mark.parametrize("last", [20, 30], ids=["at the end", "on the way"])
def test_lines_that_name_an_earlier_step_are_no_resume(curves_of, summary, last):
    lines = [f"step {step} loss {loss(step)}" for step in range(1, last + 1)]
    assert curves_of([*lines[:20], *summary, *lines[20:]])["loss"] == expected(last)


@pytest.mark.parametrize("name", ["", "rank*.log"])
def test_a_file_for_each_rank(tmp_path, name):
    for rank, second_loss in enumerate((2.25, "nan")):
        (tmp_path / f"rank{rank}.log").write_text(
            f"step 1 loss {2.5 + rank} mem {1 + rank} GB\nstep 2 loss {second_loss}"
        )
    curves = read(tmp_path / name)
    assert curves["loss"][1] == 2.5
    assert math.isnan(curves["loss"][2])
    assert curves["logged_memory"] == {1: 2 * 2**30}


def test_a_run_that_was_started_again_and_stopped_short_is_the_one_that_counts(curves_of):
    assert curves_of(f"step {step} loss {loss(step)}" for step in [*range(1, 21), *range(1, 6)])["loss"] == expected(5)


@pytest.mark.parametrize("measure", ["grad_norm", "eval_loss"])
def test_a_nan_on_a_second_line_for_a_step_counts(tmp_path, measure):
    lines = [f"step {step} loss {loss(step)} {measure} 1.5" for step in range(1, 21)]
    (tmp_path / "a.log").write_text("\n".join([*lines[:10], f"step 10 {measure} nan", *lines[10:]]))
    assert math.isnan(read(tmp_path / "a.log")[measure][10])

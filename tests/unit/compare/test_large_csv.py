"""A large CSV file reads the same through Arrow as through the reader that a stack has."""

import pytest

from runner.compare import large_csv
from runner.logs import LogError
from tests.support.logs import read

STEPS = range(1, 20_001)


def loss(step):
    return 2 + 1 / (step + 7)


@pytest.mark.parametrize(
    ("header", "line", "is_tidy"),
    [
        ("step,loss,note", lambda step: f"{step},{loss(step)},fine", True),
        ("My run\n\nstep;loss", lambda step: f"{10 * step};{loss(step)}", True),
        (
            "step,loss,val_loss",
            lambda step: f"{step},{loss(step)}," + (f"\n{step},,3.5" if step % 100 == 0 else ""),
            True,
        ),
        ("step,loss", lambda step: f"{step if step < 9000 else step - 500},{loss(step)}", True),
        ("step,loss", lambda step: f"{step},{'inf' if step == 7 else loss(step)}", True),
        ("step;loss", lambda step: f"{step};{loss(step)}".replace(".", ","), False),
        ("step;loss", lambda step: f"{step:,}".replace(",", ".") + f";{loss(step)}".replace(".", ","), False),
        ("step,loss", lambda step: f"{step},{'n/a' if step == 7 else loss(step)}", False),
    ],
)
def test_both_readers_give_the_same_curves(tmp_path, header, line, is_tidy):
    (tmp_path / "a.csv").write_text("\n".join([header, *map(line, STEPS)]))
    answers = []

    def read_numbers(layout):
        answers.append(large_csv.read_numbers(layout))
        return answers[-1]

    assert read(tmp_path / "a.csv", read_numbers=read_numbers) == read(tmp_path / "a.csv")
    assert (answers[0] is not None) == is_tidy


def test_a_bad_cell_is_named_by_its_line(tmp_path):
    lines = [f"{step},{'#REF!' if step == 15_000 else loss(step)}" for step in STEPS]
    (tmp_path / "a.csv").write_text("\n".join(["step,loss", *lines]))
    with pytest.raises(LogError, match="line 15001"):
        read(tmp_path / "a.csv", read_numbers=large_csv.read_numbers)

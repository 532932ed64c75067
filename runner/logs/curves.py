"""From a log's rows, however they are spelt, to curves by step."""

from __future__ import annotations

import functools
import itertools
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

MOST_ROWS = 2_000_000
EMPTY = ("", "-", "n/a", "na", "#n/a", "null", "none")
# Each measure's spellings, the surest first, as `plain` gives them.
_SPELLINGS = {
    "step": ("global step", "trainer global step", "step", "steps", "current steps", "iteration", "iter", "update"),
    "loss": ("loss", "lm loss", "loss step"),
    "grad_norm": ("grad norm", "gradient norm", "gradnorm", "gnorm", "global grad norm"),
    "eval_loss": (
        "eval loss",
        "val loss",
        "valid loss",
        "validation loss",
        "loss val",
        "loss validation",
        "loss eval",
        "evaluation loss",
    ),
    "epoch": ("epoch",),
}
_REPEATED = "A log repeats steps, as after a resume. The later ones count, and the broken-off tail does not."
_WHOSE, _SPLITS = ("run_id", "run_uuid", "run id", "run", "run_name", "rank"), ("split", "mode", "phase", "stage")
_LABELS = {*_WHOSE, *_SPLITS}
Row = dict[str, float]


class LogError(Exception):
    """The message names the cause and the cure."""


@dataclass(frozen=True)
class Log:
    curves: dict[str, dict[int, float]]
    notes: list[str] = field(default_factory=list)  # what was assumed
    counted: bool = False  # it names no steps, so its rows were counted
    epochs: dict[int, float] = field(default_factory=dict)  # where Trainer wrote it
    resolution: dict[str, float] = field(default_factory=dict)  # by measure, the last decimal place that is shown

    def renumbered(self, steps: Mapping[int, int]) -> Log:
        curves = {name: {steps[at]: curve[at] for at in curve if at in steps} for name, curve in self.curves.items()}
        return replace(self, curves=curves)

    def from_step_one(self) -> Log:
        if 0 not in self.curves["loss"]:
            return self.renumbered({step: step for curve in self.curves.values() for step in curve if step})
        shifted = self.renumbered({step: step + 1 for curve in self.curves.values() for step in curve})
        return replace(shifted, notes=[*self.notes, "A log that begins at step 0 is counted from 1."])


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> tuple[str, int] | None:
    """The measure that a column or key stands for, and how far down its spelling ranks."""
    if name.endswith(("__MIN", "__MAX")):  # a tracker's export, in which `run - train/loss` is the value
        return None
    words = re.sub(
        r"\((?![Tt]rain|[Vv]al|[Ee]val|[Tt]est).*?\)|(?<=[a-z])(?=[A-Z])", " ", name.rpartition(" - ")[2]
    ).lower()
    plain = re.sub(r"^train(ing)? | train(ing)?$", "", " ".join(re.findall(r"[a-z0-9]+", words)), count=1)
    return next(((measure, own.index(plain)) for measure, own in _SPELLINGS.items() if plain in own), None)


def row_of(fields: Mapping[str, object]) -> Row:
    """Nothing for Trainer's closing summary, whose train_loss is the mean of the whole run."""
    if "train_runtime" in fields:
        return {}
    row = {}
    for _, measure, value in sorted(
        ((*found[::-1], value) for name, value in fields.items() if (found := meaning(str(name)))),
        key=lambda one: one[0],
        reverse=True,
    ):
        if str(value).lower() in EMPTY or isinstance(value, (dict, list)):
            continue
        try:
            row[measure] = float(str(value))
        except ValueError:
            raise LogError(f"its {measure} {str(value)[:40]!r} is not a number") from None
    return labelled(row, fields)


def labelled(row: Row, fields: Mapping[str, object]) -> Row:
    """By the fields that say whose row it is, and whether it is of training."""
    texts = {str(name).lower(): str(value).lower() for name, value in fields.items() if str(name).lower() in _LABELS}
    if whose := [texts[name] for name in _WHOSE if name in texts]:
        row = row | {"whose": float(zlib.crc32(repr(whose).encode()))}
    split = next((texts[name] for name in _SPLITS if name in texts), "")
    if not split.startswith(("val", "eval", "dev", "test")):
        return row
    held_out = {"eval_loss": row["loss"]} if "loss" in row and split != "test" else {}
    return {name: value for name, value in row.items() if name not in ("loss", "grad_norm")} | held_out


def gather(rows: Iterable[Row]) -> Log:
    kept = list(itertools.islice((row for row in rows if row.keys() - {"step", "epoch", "whose"}), MOST_ROWS + 1))
    if len(kept) > MOST_ROWS:
        raise LogError(f"it has more rows than the limit of {MOST_ROWS:,}. Cut it short")
    trained = [row for row in kept if "loss" in row]
    if not trained:
        raise LogError("no training loss was found in it")
    if len({row.get("whose") for row in trained}) > 1:
        raise LogError("it holds the losses of several runs or ranks. Keep those of one")
    if _restarts_each_epoch(trained):
        raise LogError("its steps begin again in each epoch. Log the global step")
    notes: set[str] = set()
    counted = not any("step" in row for row in trained)
    if counted:
        kept = _counted(kept, notes)
    elif not all("step" in row for row in trained):
        raise LogError("some of its losses have a step and others none. Keep one kind of line")
    if odd := [
        row["step"] for row in kept if "step" in row and not (row["step"].is_integer() and 0 <= row["step"] < 1e12)
    ]:
        raise LogError(f"its step {odd[0]:g} is not a whole number from 0")
    points = {
        name: [(int(row["step"]), row[name]) for row in kept if name in row and "step" in row] for name in _SPELLINGS
    }
    curves = {name: _curve(own, notes) for name, own in points.items() if own and name != "step"}
    epochs = curves.pop("epoch", {})
    curves["loss"] = _with_every_nan(curves["loss"], points["loss"])
    for step, loss in curves["loss"].items():
        if loss == 0 and not math.isfinite(curves.get("grad_norm", {}).get(step, 0)):
            curves["loss"][step] = math.nan
            notes.add("A loss of 0 beside a gradient norm that is not finite is read as NaN, which Trainer logs as 0.")
    if not any(curves["loss"].values()):
        raise LogError("its loss is 0 throughout, which is how Trainer logs NaN")
    return Log(curves, sorted(notes), counted, epochs, {name: _resolution(curve) for name, curve in curves.items()})


def _restarts_each_epoch(rows: list[Row]) -> bool:
    placed = [(row["step"], row["epoch"]) for row in rows if "step" in row and "epoch" in row]
    back = any(after[0] <= before[0] and after[1] >= before[1] + 1 for before, after in itertools.pairwise(placed))
    return back and len(dict(placed)) < len(placed)


def _counted(rows: list[Row], notes: set[str]) -> list[Row]:
    """An epoch that goes back marks a resume."""
    notes.add("A log names no steps, so its lines are counted.")
    kept: list[Row] = []
    for row in rows:
        if kept and "epoch" in row and row | {"step": kept[-1]["step"]} == kept[-1]:
            continue
        if kept and row.get("epoch", math.inf) < kept[-1].get("epoch", 0):
            notes.add(_REPEATED)
            kept = [one for one in kept if one.get("epoch", 0) < row["epoch"]]
        kept.append(row | {"step": (kept[-1]["step"] if kept else 0.0) + ("loss" in row)})
    return kept


def _curve(points: list[tuple[int, float]], notes: set[str]) -> dict[int, float]:
    if len(curve := dict(points)) == len(points):
        return dict(sorted(curve.items()))
    kept: list[tuple[int, float]] = []
    for step, value in points:
        if kept and kept[-1][0] >= step:
            notes.add(_REPEATED)
        while kept and kept[-1][0] >= step:
            kept.pop()
        kept.append((step, value))
    return dict(kept)


def _with_every_nan(losses: dict[int, float], points: list[tuple[int, float]]) -> dict[int, float]:
    """A later line for the same step may be another rank's, or a retry's. Neither undoes a loss that is not finite."""
    not_finite = {step: loss for step, loss in points if not math.isfinite(loss)}
    return dict(sorted((losses | not_finite).items()))


def _resolution(curve: Mapping[int, float]) -> float:
    """Whole numbers and halves are likelier exact than rounded, so it is never taken for coarser than a hundredth."""
    places = (int(Decimal(repr(value)).as_tuple().exponent) for value in curve.values() if math.isfinite(value))
    return 10.0 ** min(-2, *itertools.islice(places, 1000), -2)

"""Says which measure a logged series is, however its name is spelt."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

# Each measure's spellings, the most certain first, as `words` gives them.
SPELLINGS = {
    "step": (
        *("global step", "trainer global step", "step", "steps", "current steps", "iteration", "iter", "update"),
        *("iter num", "num updates", "optimizer step"),
    ),
    "epoch": ("epoch",),
    "loss": (
        *("loss", "lm loss", "loss step", "reduced train loss", "loss metrics global avg loss", "samples train loss"),
        *("total loss", "batch loss", "step loss", "avg loss", "average loss", "mean loss", "loss epoch"),
    ),
    "grad_norm": (
        *("grad norm", "gradient norm", "gradnorm", "gnorm", "global grad norm", "total grad norm"),
        *("grad 2 0 norm total", "grad 2 norm total", "grad 2 0 norm total step", "norm"),
    ),
    "lr": ("learning rate", "lr", "samples lr"),
    "logged_step_time": (
        *("step time", "iteration time", "iter time", "elapsed time per iteration", "time metrics end to end"),
        *("step timing", "time per step", "time per iteration", "time step", "step duration", "batch time", "dt"),
        *("seconds per step", "sec per step", "s step", "s it"),
    ),
    "logged_tokens_per_second": (
        *("tokens per second", "tokens per sec", "tokens per s", "tokens sec", "tokens s", "tok s", "tok sec"),
        "throughput tokens per sec",
    ),
    "logged_tokens_per_device": (
        *("tokens per second per gpu", "tokens per sec per gpu", "tokens per second per device", "tokens s gpu"),
        *("tokens sec gpu", "tps"),
    ),
    "logged_samples_per_second": (
        *("samples per second", "samples per sec", "curr samples per sec", "samples sec", "samples s"),
        *("throughput samples per sec", "examples per second", "images per second"),
    ),
    "logged_steps_per_second": ("steps per second", "steps per sec", "steps sec", "steps s", "it s"),
    "logged_throughput": ("throughput", "throughput per gpu", "tflops", "tflops per gpu"),
    "logged_peak_memory": (
        *("peak memory", "mem max allocated", "max memory allocated", "max mem allocated", "peak memory alloc"),
        *("peak memory allocated", "memory max allocated", "peak memory active", "memory max active", "peak mem"),
        *("max memory", "max mem", "peak memory usage", "peak gpu memory", "max allocated"),
    ),
    "logged_reserved_memory": ("peak memory reserved", "memory max reserved", "max memory reserved", "max reserved"),
    "logged_memory": ("memory", "mem", "gpu memory", "gpu mem"),
    "logged_run_time": ("runtime",),
    # These hold text, and say whose the other values of an entry are.
    "run": ("run id", "run uuid", "run", "run name"),
    "rank": ("rank", "global rank", "local rank"),
    "split": ("split", "mode", "phase", "stage"),
    "dataset": ("dataset", "eval dataset", "eval set", "dataset name"),
}
LABELS = ("run", "rank", "split", "dataset")
COUNTERS = ("step", "epoch")
EVALUATION_WORDS = ("eval", "evaluation", "evaluate", "val", "valid", "validation", "validate", "dev")

# Some names need their exact spelling: without `train` or the brackets they would mean something else.
_EXACT = {
    "throughput(tps)": "tps",
    "throughput_tps_": "tps",  # as tensorboardX writes it
    "iteration-time": "iteration time (s)",
    "time (ms)": "step time (ms)",
    "train_runtime": "runtime (s)",
    "train/train_runtime": "runtime (s)",
    "runtime": "",
    "_runtime": "",
}
_SECONDS = {"s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "ms": 1e-3}
# Training code nearly always divides by powers of 1024, whichever prefix it prints.
_BYTES = {"bytes": 1.0, "mb": 2.0**20, "mib": 2.0**20, "gb": 2.0**30, "gib": 2.0**30}
_NOT_OF_A_SET = {*EVALUATION_WORDS, "loss", "lm", "metrics", "epoch", "samples", "avg", "average", "mean"}
_DERIVED = {"vs", "ppl", "best", "min", "max", "std", "scale", "step", "steps", "momentum", "decay", "scheduler"}


class Meaning(NamedTuple):
    """What a column or key stands for."""

    measure: str  # one of SPELLINGS, or `eval_loss`, `eval_loss.SET` or `lr.GROUP`
    priority: int = 0  # of its spelling. Where two names stand for one measure, the lower number wins
    unit: float | None = None  # in seconds or bytes, where the name gives one


@functools.lru_cache(maxsize=4096)
def meaning(name: str) -> Meaning | None:
    """None for a name that is not one of the measures."""
    if name.endswith(("__MIN", "__MAX", "(%)", "___")):  # a tracker's range around `run - train/loss`, or a share
        return None
    name = name.rpartition(" - ")[2]
    name = _EXACT.get(name.lower(), name)
    spelling = words(name)
    for measure, spellings in SPELLINGS.items():
        if spelling in spellings:
            return Meaning(measure, spellings.index(spelling), _unit(measure, name))
    return _with_a_unit(spelling) or _of_an_evaluation(spelling.split()) or _of_a_parameter_group(spelling.split())


def is_a_loss_or_norm(measure: str) -> bool:
    """Whether it is the training loss, an evaluation's loss or the gradient norm. A NaN in these always counts."""
    return measure.partition(".")[0] in ("loss", "eval_loss", "grad_norm")


def words(name: str) -> str:
    """Lower-case words, without units in brackets or the word `train` at either end."""
    spaced = re.sub(r"\((?![Tt]rain|[Vv]al|[Ee]val|[Tt]est).*?\)|(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    joined = " ".join(re.findall(r"[^\W_]+", spaced.lower()))
    return re.sub(r"^train(ing)? | train(ing)?$", "", joined, count=1)


def _units_of(measure: str) -> dict[str, float]:
    if measure.endswith("_time"):
        return _SECONDS
    return _BYTES if measure.endswith("_memory") else {}


def _unit(measure: str, name: str) -> float | None:
    in_brackets = re.search(r"\((\w+)\)", name)
    return _units_of(measure).get(in_brackets[1].lower()) if in_brackets else None


def _with_a_unit(spelling: str) -> Meaning | None:
    """Such as `step_time_ms`, or NeMo's `train_step_timing in s`."""
    quantity, _, unit = spelling.rpartition(" ")
    quantity = quantity.removesuffix(" in")
    for measure, spellings in SPELLINGS.items():
        if quantity in spellings and unit in _units_of(measure):
            return Meaning(measure, spellings.index(quantity), _units_of(measure)[unit])
    return None


def _of_an_evaluation(parts: list[str]) -> Meaning | None:
    """Such as `val_loss`, or `eval_wiki_loss` for the set `wiki`."""
    if "loss" not in parts or _DERIVED.intersection(parts) or not {*EVALUATION_WORDS, "test"}.intersection(parts):
        return None
    set_name = "_".join(part for part in parts if part not in _NOT_OF_A_SET)
    return Meaning(f"eval_loss.{set_name}" if set_name else "eval_loss", len(parts))


def _of_a_parameter_group(parts: list[str]) -> Meaning | None:
    """Such as Lightning's `lr-AdamW/pg1`."""
    if len(parts) < 2 or parts[0] != "lr" or _DERIVED.intersection(parts):
        return None
    return Meaning(f"lr.{'_'.join(parts[1:])}")

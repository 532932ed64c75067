"""Made-up training curves, the ways in which people save them, and `compare` on them."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np

from runner.compare import log_files
from runner.judge.judge import Criteria, judge
from runner.logs import Options, discovery
from runner.store.collect import Collector
from runner.store.folder import RunFolder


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


def read(path, **options):
    """By measure, its values by step."""
    log = discovery.read(str(path), Options(**options))
    return {name: curve.points() for name, curve in log.curves.items()}


def training(steps, seed=0, parting=0.0, data=0, interval=1):
    """A falling loss on noisy batches. Runs of other seeds part from step 50, until they scatter by `parting`."""
    step = np.arange(1, steps + 1)
    batches = np.random.default_rng(1000 + data).normal(size=(2, steps))
    chance = np.random.default_rng(seed)
    apart = parting * ((step - 50) / 100).clip(0, 1)
    wander = np.sin(step / steps * chance.uniform(5, 15) + chance.uniform(0, 6))
    loss = (2 + 8 * step**-0.4) * np.exp(0.02 * batches[0] + apart * (chance.normal(size=steps) + wander))
    norm = np.exp(0.2 * batches[1] + 30 * apart * chance.normal(size=steps))
    logged = step % interval == 0
    return {"step": step[logged], "loss": loss[logged], "grad_norm": norm[logged]}


def times(run, name, factor):
    """`factor` is a number, or a function of the steps."""
    return run | {name: run[name] * (factor(run["step"]) if callable(factor) else factor)}


def between(run, first, last):
    return {name: values[(run["step"] >= first) & (run["step"] <= last)] for name, values in run.items()}


def as_json_lines(run):
    """A value of None is left out."""
    entries = (
        dict(zip(run, values, strict=True))
        for values in zip(*(np.asarray(one).tolist() for one in run.values()), strict=True)
    )
    return "".join(
        f"{json.dumps({name: value for name, value in entry.items() if value is not None})}\n" for entry in entries
    )


def judged(baseline, candidate, repeats=(), bands=None, **settings):
    """The verdict on the one cell. Each log is a run as `training` gives it, or a file's name and text."""
    with tempfile.TemporaryDirectory() as folder:
        names = []
        for number, log in enumerate((baseline, candidate, *repeats)):
            name, text = log if isinstance(log, tuple) else ("log.jsonl", as_json_lines(log))
            names.append(f"{folder}/{number}-{name}")
            Path(names[-1]).write_text(text)
        run = RunFolder(Path(folder, "run"))
        manifest = log_files.store(run, names[:2], log_files.LogSettings(repeats=names[2:], **settings))
        (cell,) = judge(manifest, Collector(run).evidence(), Criteria(bands=bands or {}), ()).cells
    return cell


def series_of(cell, measure):
    (found,) = [series for series in cell.series if series.measure == measure]
    return found

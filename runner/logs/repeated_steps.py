"""Tells apart the reasons why a log has a step more than once: several ranks, new epochs, and resumes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from .table import Column

RESUMED = "A log repeats steps, as after a resume. The later ones count, and the broken-off tail does not."
AVERAGED = "A log has several losses for each step, as from several ranks. Their mean is judged."
EPOCHS = "A log's steps begin again in each epoch, so they are counted on."

_MOST_STEPS = 0.9
_MOST_SUMMARY_LINES = 10
_SAME_LOSS = 0.005  # relative. A run that starts again repeats its first loss this nearly


def count_on_through_epochs(steps: Sequence[int], loss: Column, epochs: Mapping[int, float]) -> list[int] | None:
    """The step of each row, counted on through the epochs. None if the steps do not begin again in each.

    `steps` and `epochs` are by row.
    """
    passes = _passes(steps, loss, epochs)
    if len(passes) == 1 or len({steps[row] for row in loss.rows}) == len(loss.rows):
        return None
    losses = dict(zip(loss.rows, loss.values, strict=True))
    offsets = [0]
    offset_of_epoch: dict[int, int] = {}
    for before, after in itertools.pairwise(passes):
        end = steps[before[-1]] + offsets[-1]
        # Steps that count from 0 end one interval short of the epoch's length.
        next_offset = end + _last_gap(steps, before) if steps[after[0]] == 0 else end
        if before[-1] in epochs and after[0] in epochs:
            epoch = math.floor(epochs[after[0]])
            if epoch > math.floor(epochs[before[-1]]):
                offset_of_epoch[epoch] = next_offset
            offsets.append(offset_of_epoch.get(epoch, 0))
        else:
            is_new = _is_a_new_epoch(steps, losses, passes[0], after)
            offsets.append(next_offset if is_new else offsets[-1])
    if not any(offsets):
        return None
    starts = [_first_row(steps, before[-1], after[0]) for before, after in itertools.pairwise(passes)]
    return [step + offsets[bisect.bisect_right(starts, row)] for row, step in enumerate(steps)]


def _passes(steps: Sequence[int], loss: Column, epochs: Mapping[int, float]) -> list[list[int]]:
    """The rows of the loss, split wherever the step goes back, or stays as a new epoch begins."""
    passes = [[loss.rows[0]]]
    for before, after in itertools.pairwise(loss.rows):
        new_epoch = epochs.get(after, 0) >= epochs.get(before, math.inf) + 1
        if steps[after] < steps[before] or (steps[after] == steps[before] and new_epoch):
            passes.append([])
        passes[-1].append(after)
    return passes


def _last_gap(steps: Sequence[int], rows: list[int]) -> int:
    distinct = sorted({steps[row] for row in rows})
    return distinct[-1] - distinct[-2] if len(distinct) > 1 else 1


def _is_a_new_epoch(steps: Sequence[int], losses: Mapping[int, float], first: list[int], later: list[int]) -> bool:
    """In a log that names no epochs: it goes back to the first step, is no longer, and has other losses."""
    if steps[later[0]] != steps[first[0]] or steps[later[-1]] > steps[first[-1]]:
        return False
    first_losses = zip(first[:3], later[:3], strict=False)
    return not all(math.isclose(losses[one], losses[other], rel_tol=_SAME_LOSS) for one, other in first_losses)


def _first_row(steps: Sequence[int], last_loss_before: int, first_loss: int) -> int:
    """Where a pass begins. Other series of its first step may be logged before its loss."""
    between = range(last_loss_before + 1, first_loss)
    return next((row for row in between if steps[row] < steps[last_loss_before]), first_loss)


def one_value_for_each_step(steps: Sequence[int], values: Sequence[float]) -> tuple[dict[int, float], str | None]:
    """One series by step, and the note that says how its repeated steps were read, if it has any."""
    counts = Counter(steps)
    if len(counts) == len(steps):
        return dict(zip(steps, values, strict=True)), None
    copies, steps_with_as_many = Counter(counts.values()).most_common(1)[0]
    side_by_side = sum(before == after for before, after in itertools.pairwise(steps))
    if copies > 1 and (steps_with_as_many >= _MOST_STEPS * len(counts) or side_by_side >= len(counts) / 2):
        return _means(steps, values, copies), AVERAGED

    return _after_resumes(steps, values)


def _after_resumes(steps: Sequence[int], values: Sequence[float]) -> tuple[dict[int, float], str | None]:
    """What a resume logs again replaces the broken-off tail. A line such as `Best: step 150, loss 2.1` does not."""
    kept: dict[int, float] = {}
    last = -1
    note = None
    for index, (step, value) in enumerate(zip(steps, values, strict=True)):
        if step <= last:
            if not _is_a_resume(last, steps, index):
                kept.setdefault(step, value)
                continue
            note = RESUMED
            while kept and next(reversed(kept)) >= step:
                kept.popitem()
        kept[step] = value
        last = step
    return kept, note


def _is_a_resume(last: int, steps: Sequence[int], start: int) -> bool:
    """Whether the lines from `start` on, which go back from step `last`, are many or go on step by step."""
    upcoming = steps[start : start + _MOST_SUMMARY_LINES + 1]
    repeated = list(itertools.takewhile(lambda step: step <= last, upcoming))
    if len(repeated) > _MOST_SUMMARY_LINES:
        return True
    interval = steps[start - 1] - steps[max(0, start - 2)]
    gaps = {after - before for before, after in itertools.pairwise(repeated)}
    return gaps == {interval} or (len(repeated) > 1 and repeated[0] < repeated[-1] == last)


def _means(steps: Sequence[int], values: Sequence[float], copies: int) -> dict[int, float]:
    """Where a step has more values than the usual `copies`, the run was also resumed, so the last ones count."""
    by_step = defaultdict(list)
    for step, value in zip(steps, values, strict=True):
        by_step[step].append(value)
    return {step: mean(of_step[-copies:]) for step, of_step in by_step.items()}


def mean(values: Sequence[float]) -> float:
    """The same in any order, and exactly the value where all are equal. NaN and infinity are passed on."""
    if not math.isfinite(total := sum(values)):
        return total
    return values[0] if len(set(values)) == 1 else math.fsum(values) / len(values)

"""Train, and generate halfway and at the end, as on-policy training does."""

from __future__ import annotations

from typing import Any

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..context import Context
from ..drivers.driver import Driver
from ..inputs.rows import Rows
from ..state.fingerprint import fingerprint
from .train import train_and_evaluate

_PROMPTS = 4
_NEW_TOKENS = 4


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""

    def sample(step: int) -> None:
        if step in (spec.steps // 2, spec.steps):
            with context.recorder.doing("generating"):
                _generate(driver, step)

    driver = drivers.create(context, spec, rows)
    driver.start()
    train_and_evaluate(driver, sample)


def _generate(driver: Driver, step: int) -> None:
    text = driver.rows.held_out(_PROMPTS)
    length = text.shape[1] // 2
    count = min(_NEW_TOKENS, length)
    options = {"max_new_tokens": count, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def allow_only_the_text(row: int, so_far: Any) -> list[int]:
        return [int(text[row, len(so_far)])]

    # Held to given text, the logits stay comparable past a near tie that would send greedy decoding another way.
    forced = driver.generate(text[:, :length], prefix_allowed_tokens_fn=allow_only_the_text, **options)
    greedy = driver.generate(text[:, :length], **options)

    logits = {f"new token {index}": fingerprint(scores) for index, scores in enumerate(forced.logits, start=1)}
    tokens = {
        f"prompt {row + 1}, new token {index + 1}": [float(greedy.sequences[row, length + index]), _margin(scores[row])]
        for index, scores in enumerate(greedy.logits)
        for row in range(len(text))
    }
    for measure, tensors in (("logits", logits), ("tokens", tokens)):
        reported = tensors if driver.context.rank == driver.context.world_size - 1 else {}
        driver.context.recorder.write("tensors", measure=measure, step=step, tensors=reported)


def _margin(scores: Any) -> float:
    """By how much the best token leads, in units of a typical logit."""
    best, second = scores.float().topk(2).values.tolist()
    return float((best - second) / scores.float().square().mean().sqrt())

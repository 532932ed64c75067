"""Records the live optimizer: its settings at each step, and its state after the last."""

from __future__ import annotations

from typing import Any

import torch

from ..context import Context
from ..state.fingerprint import chunks, fingerprint
from .base import Probe, ProbeConfig

_FEWEST_NONZERO = 8  # fewer elements can fit in half precision by chance


class OptimizerSettingsProbe(Probe):
    """The learning rate and other settings that each parameter group is about to step with, and the step count."""

    name = "optimizer"
    order = 30

    def __init__(self, context: Context, config: ProbeConfig) -> None:
        super().__init__(context, config)
        self._settings: dict[str, float] = {}

    def on_step_begin(self) -> None:
        self._settings = {}

    def before_update(self) -> None:
        for number, group in enumerate(self.state.optimizer.param_groups):
            values = {key: group[key] for key in ("lr", "eps", "weight_decay") if key in group}
            values |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
            self._settings |= {f"{key}.{number}": float(value) for key, value in values.items()}

    def on_step_end(self, step: int, applied: bool) -> None:
        self.record_values(step, same=self._settings)
        optimizer = self.state.optimizer
        # torch counts steps for each parameter, and DeepSpeed's optimizers may count them for each group.
        holders = [*optimizer.state.values(), *optimizer.param_groups]
        count = max((float(holder["step"]) for holder in holders if "step" in holder), default=0)
        if count:
            self.record_values(step, same={"optimizer_steps": count})


class OptimizerStateProbe(Probe):
    """Adam's second moments, and whether any state has been rounded to half precision."""

    name = "second_moment"
    order = 60

    def on_finish(self, step: int) -> None:
        second = self.summarise(
            self.state.moments("exp_avg_sq"), lambda moment: (fingerprint(moment, torch.sqrt), _is_rounded(moment))
        )
        first_is_rounded = self.summarise(self.state.moments("exp_avg"), _is_rounded)
        master_is_rounded = self.summarise(self.state.masters(), _is_rounded)
        fingerprints = {}
        rounded = []
        for name, is_rounded in first_is_rounded.items():
            if name not in second:
                continue
            fingerprints[name], second_is_rounded = second[name]
            has_had_a_gradient = fingerprints[name][0] != 0
            if has_had_a_gradient and (is_rounded or second_is_rounded or master_is_rounded[name]):
                rounded.append(name)
        self.record_tensors("second_moment", step, fingerprints)
        self.record_check("state_precision", step, rounded)


def _is_rounded(tensor: Any) -> bool:
    """Whether it fits in half precision. It goes by the values, since state can be rounded and stored as fp32."""
    if sum(torch.count_nonzero(chunk) for chunk in chunks(tensor)) < _FEWEST_NONZERO:
        return False
    return any(
        all(torch.equal(chunk, chunk.to(half).to(chunk.dtype)) for chunk in chunks(tensor))
        for half in (torch.bfloat16, torch.float16)
    )

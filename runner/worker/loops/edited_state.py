"""A loop that changes gradients, weights and moments through the functions that DeepSpeed offers for it."""

from __future__ import annotations

from typing import Any

from deepspeed import utils

from .base import CHANGE_AFTER, Loop, needed

_FACTOR = 0.5
_EDITED = 3  # the last so many matrices, each through other functions where the stage has them


class EditedState(Loop):
    """Before one update, it halves the gradients of some weights, their first moments, and those weights."""

    def change_model(self, model: Any) -> None:
        matrices = [
            name
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and len(getattr(parameter, "ds_shape", parameter.shape)) == 2
        ]
        self._names = matrices[-_EDITED:]

    def before_update(self, engine: Any, step: int) -> None:
        if step != CHANGE_AFTER + 1:
            return
        for index, name in enumerate(self._names):
            parameter = engine.module.get_parameter(name)
            scope = "local" if index == 1 and engine.zero_optimization_stage() == 3 else "full"
            if index == 2 and hasattr(utils, "safe_update_full_grad_vectorized"):
                utils.safe_update_full_grad_vectorized([parameter], lambda gradient, _: gradient * _FACTOR)
            else:
                _scale(parameter, f"{scope}_grad")
            _scale(parameter, f"{scope}_fp32_param")
            _scale(parameter, f"{scope}_optimizer_state", "exp_avg")

    def twin_before_update(self, masters: dict[str, Any], optimizer: Any, step: int) -> None:
        if step != CHANGE_AFTER + 1:
            return
        for name in self._names:
            master = masters[name]
            for tensor in (master.grad, master.data, optimizer.state[master]["exp_avg"]):
                tensor.mul_(_FACTOR)


def _scale(parameter: Any, what: str, *key: str) -> None:
    value = needed(utils, f"safe_get_{what}")(parameter, *key)
    needed(utils, f"safe_set_{what}")(parameter, value * _FACTOR, *key)

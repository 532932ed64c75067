"""Gives an adapter the same first weights on every stack and rank."""

from __future__ import annotations

from typing import Any

from .base import fixed_noise, gathered

_OF_THE_ADAPTER = ("default", "prompt_encoder")
# These begin as copies of the model's own weights, or are computed from them.
_FROM_THE_MODEL = ("modules_to_save", "trainable_tokens", "lora_magnitude_vector", "ln_tuning")
_SPREAD_OF_A_CONSTANT = 0.02


def set_initial_weights(model: Any, keeps_constants: bool) -> None:
    """Replaces what peft drew at random by values that depend only on the name.

    It can also move the weights that begin as a constant. While LoRA's B is zero, so are A's gradients.
    """
    if isinstance(getattr(model.active_peft_config, "init_lora_weights", None), str):  # PiSSA and its like
        return
    for name, parameter in model.named_parameters():
        is_new = parameter.requires_grad and any(part in name for part in _OF_THE_ADAPTER)
        if not is_new or any(part in name for part in _FROM_THE_MODEL):
            continue
        with gathered([parameter], to_change=True):
            weights = parameter.data
            noise = fixed_noise(name, weights.shape).to(weights.device) / weights.shape[-1] ** 0.5
            if not (weights == weights.flatten()[0]).all():
                weights.copy_(noise.bfloat16())
            elif not keeps_constants:
                weights.copy_((weights + _SPREAD_OF_A_CONSTANT * noise).bfloat16())

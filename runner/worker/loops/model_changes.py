"""Loops that change the model that was loaded."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .base import CHANGE_AFTER, Loop, fixed_noise, gathered, require_equal

_ADDED_TOKENS = 5
_ROUNDING_OF_A_MERGE = 1e-6  # in fp32, for weights of up to about 8


class FrozenLayers(Loop):
    """The first third of the model is frozen, and one weight in five of the rest."""

    def change_model(self, model: Any) -> None:
        parameters = list(model.parameters())
        for index, parameter in enumerate(parameters):
            if index < len(parameters) // 3 or index % 5 == 3:
                parameter.requires_grad_(False)
        if model.is_gradient_checkpointing:
            model.enable_input_require_grads()


class ExtraParameters(Loop):
    """The script adds a head that is never used, and a learnt temperature, of fewer elements than there are ranks."""

    def change_model(self, model: Any) -> None:
        dtype = model.dtype
        model.unused_head = torch.nn.Linear(model.config.hidden_size, 3, bias=False, dtype=dtype)
        model.unused_head.weight.data.copy_(fixed_noise("unused_head", model.unused_head.weight.shape))
        norm = model.model.norm
        norm.temperature = _Scale(dtype)
        norm.register_forward_hook(lambda module, arguments, output: module.temperature(output))


class _Scale(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((1,), 0.75, dtype=dtype))

    def forward(self, hidden: Any) -> Any:
        return hidden * self.weight


class AddedTokens(Loop):
    """`resize_token_embeddings`, after the model is loaded and at stage 3 already split."""

    def change_model(self, model: Any) -> None:
        model.resize_token_embeddings(model.config.vocab_size + _ADDED_TOKENS)
        for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
            with gathered([embedding.weight], to_change=True):
                new_rows = embedding.weight.data[-_ADDED_TOKENS:]
                new_rows.copy_(fixed_noise("added tokens", new_rows.shape) / 16)


class LateModule(Loop):
    """Partway through training, a layer is wrapped in a module that the engine has not seen."""

    def after_step(self, engine: Any, step: int) -> Any:
        if step == CHANGE_AFTER:
            mlp = engine.module.model.layers[-1].mlp
            mlp.act_fn = torch.nn.Sequential(mlp.act_fn, torch.nn.Identity())
        return engine


class SecondAdapter(Loop):
    """A second adapter is never trained. The script scores each batch with it and with none, as DPO and PPO do."""

    def change_model(self, model: Any) -> None:
        self._model = model
        config = copy.deepcopy(model.peft_config["default"])
        model.add_adapter("default_copy", config)
        for name, parameter in model.named_parameters():
            if "default_copy" in name:
                original = model.get_parameter(name.replace("default_copy", "default"))
                with gathered([original]), gathered([parameter], to_change=True):
                    parameter.data = original.detach().clone()
        model.set_adapter("default")

    def loss(self, wrapped: Any, inputs: dict[str, Any]) -> Any:
        with torch.no_grad():
            with self._model.disable_adapter():
                wrapped(**inputs)
            self._model.set_adapter("default_copy")
            wrapped(**inputs)
            self._model.set_adapter("default")
        return wrapped(**inputs).loss


class MergedAdapter(Loop):
    """After each step the adapter is merged and taken out again, as RLHF does to hand the weights to a generator."""

    def after_step(self, engine: Any, step: int) -> Any:
        model = engine.module
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        with gathered(list(model.parameters())):
            before = [parameter.clone() for parameter in frozen]
            model.merge_adapter()
            model.unmerge_adapter()
            for parameter, original in zip(frozen, before, strict=True):
                is_restored = torch.allclose(parameter, original, rtol=0, atol=_ROUNDING_OF_A_MERGE)
                require_equal("whether unmerge_adapter() restored a weight", is_restored, True)
                parameter.data.copy_(original)  # or the rounding would add up
        return engine


class OwnRate(Loop):
    """The script sets the learning rate itself, in the parameter groups of the optimizer that it was handed back."""

    def before_update(self, engine: Any, step: int) -> None:
        self.twin_before_update({}, engine.optimizer, step)

    def twin_before_update(self, masters: dict[str, Any], optimizer: Any, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] / step


class GroupRates(Loop):
    """Each half of each parameter group has a learning rate of its own, as with layer-wise decay."""

    def change_groups(self, groups: list[dict[str, Any]], lr: float) -> list[dict[str, Any]]:
        halves = []
        for group in groups:
            middle = len(group["params"]) // 2
            halves.append(group | {"params": group["params"][:middle], "lr": lr / 4})
            halves.append(group | {"params": group["params"][middle:], "lr": lr})
        return [group for group in halves if group["params"]]

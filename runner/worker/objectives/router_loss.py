"""The reference's own load-balancing loss for a mixture of experts, as the Switch Transformer paper defines it.

It starts from the routers' inputs and weights, so that a fault in what a model reports as their logits is not shared.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..inputs.row_format import configs_within, setting

_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")
_EXPERTS = ("num_local_experts", "num_experts", "moe_num_experts", "n_routed_experts")
_EXPERTS_OF_A_TOKEN = ("num_experts_per_tok", "moe_top_k", "moe_k")
_ROUTER = re.compile(r"(^|\.)(gate|router)(\.layer)?$")


def is_asked_for(config: Any) -> bool:
    """Whether the config turns the router loss on, and gives it a weight."""
    is_on = any(getattr(section, "output_router_logits", False) for section in configs_within(config))
    return is_on and _coefficient(config) > 0


def forward(model: Any, inputs: dict[str, Any], dtype: Any) -> tuple[Any, Any]:
    """The model's outputs, and the term to add to its loss. That is None if the model adds none."""
    if not is_asked_for(model.config):
        return model(**inputs), None
    with _router_logits(model) as by_layer:
        outputs = model(**inputs)
    if getattr(outputs, "encoder_aux_loss", None) is not None:
        return outputs, _as_an_encoder_decoder_reports_it(model.config, outputs)
    if getattr(outputs, "aux_loss", None) is None:
        return outputs, None
    tokens = outputs.logits.shape[:-1].numel()
    if {len(logits) for logits in by_layer} != {tokens}:  # its routers are not linear maps of every token
        return outputs, _coefficient(model.config) * outputs.aux_loss
    logits = torch.cat(by_layer).to(dtype)
    if (mask := inputs.get("attention_mask")) is not None:
        logits = logits[mask.flatten().bool().repeat(len(by_layer))]
    return outputs, _coefficient(model.config) * load_balancing(logits, setting(model.config, *_EXPERTS_OF_A_TOKEN))


def load_balancing(logits: Any, experts_of_a_token: int) -> Any:
    """The number of experts, times the sum over them of their share of the tokens times their mean probability."""
    probabilities = logits.softmax(dim=-1)
    tokens, experts = probabilities.shape
    chosen = probabilities.topk(experts_of_a_token, dim=-1).indices
    shares = torch.nn.functional.one_hot(chosen, experts).sum(dim=(0, 1)).to(logits.dtype) / tokens
    return experts * (shares * probabilities.mean(dim=0)).sum()


def _coefficient(config: Any) -> float:
    return float(setting(config, *_COEFFICIENTS) or 0)


def _as_an_encoder_decoder_reports_it(config: Any, outputs: Any) -> Any:
    balancing = _coefficient(config) * (outputs.encoder_aux_loss + outputs.decoder_aux_loss)
    if getattr(outputs, "encoder_z_loss", None) is None:
        return balancing
    return balancing + config.router_z_loss_coef * (outputs.encoder_z_loss + outputs.decoder_z_loss)


@contextlib.contextmanager
def _router_logits(model: Any) -> Iterator[list[Any]]:
    """A list that gets the logits of each router that runs within the block, by token and expert."""
    experts = setting(model.config, *_EXPERTS)
    by_layer: list[Any] = []

    def keep(router: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if hasattr(router, "out_features"):  # a linear layer, maybe with an adapter
            logits = output[0] if isinstance(output, tuple) else output
        else:
            hidden = arguments[0].to(router.weight.dtype)
            logits = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None))
        by_layer.append(logits.reshape(-1, experts))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            weight = getattr(module, "weight", None)
            if _ROUTER.search(name) and weight is not None and weight.ndim == 2 and len(weight) == experts:
                hooks.enter_context(module.register_forward_hook(keep))
        yield by_layer

"""Build the model from its config alone, which at stage 3 is under `zero.Init`, and measure how it was initialised."""

from __future__ import annotations

import torch

from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..compat import deepspeed_api, transformers_api
from ..context import Context
from ..drivers import recipe
from ..inputs.rows import Rows

_FEWEST_DRAWS = 256  # a smaller random tensor says too little about its distribution


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Runs this rank's part of the scenario."""
    driver = drivers.create(context, spec, rows)
    # Sharding changes which random numbers a tensor gets, so the reference's repeats vary the seed.
    torch.manual_seed(spec.seed + spec.row_order)
    with context.recorder.doing("building the model from its config"):
        dtype = transformers_api.dtype_argument(recipe.weights_dtype(spec))
        model = recipe.auto_class(spec).from_config(recipe.load_config(spec), **dtype)
    sizes = {}
    for name, parameter in model.named_parameters():
        whole = deepspeed_api.gather_shards(parameter, context.device) if hasattr(parameter, "ds_id") else parameter
        if context.rank == 0 and (whole.ndim == 1 or whole.numel() >= _FEWEST_DRAWS):
            sizes[name] = [whole.detach().double().square().mean().sqrt().item(), 0.0]
        context.recorder.alive()
    context.recorder.write("tensors", measure="initialised", step=1, tensors=sizes)
    del driver  # until here, since transformers forgets DeepSpeed's config with it

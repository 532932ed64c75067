"""Train, save the model in each way that people do, and check the files.

A fresh process reads them back, without DeepSpeed's engine, and compares them with the weights that were live.
"""

from __future__ import annotations

import json
from typing import Any

import torch

from ...protocol.drivers import ON_TRAINER
from ...protocol.task_specs import TrainingSpec
from .. import drivers
from ..compat import deepspeed_api, patches, transformers_api
from ..context import Context
from ..drivers import adapters, recipe
from ..drivers.driver import Driver
from ..inputs.row_format import as_batch
from ..inputs.rows import Rows
from ..state.fingerprint import checksum
from ..state.reader import StateReader
from .train import train_and_evaluate


def run(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    """Phase 1 trains and saves. Phase 2 reads the files back."""
    if context.phase == 1:
        _train_and_save(drivers.create(context, spec, rows))
    else:
        _read_back(context, spec, rows)


def _has_zero_shards(spec: TrainingSpec) -> bool:
    return spec.parallel == "zero" and (spec.ds_config or {})["zero_optimization"]["stage"] > 0


def _train_and_save(driver: Driver) -> None:
    context = driver.context
    spec = driver.spec

    def save_at_the_end(step: int) -> None:
        if step == spec.steps and _has_zero_shards(spec):
            with context.recorder.doing("saving a checkpoint"):
                driver.save_checkpoint(step)

    driver.start()
    train_and_evaluate(driver, save_at_the_end)
    with context.recorder.doing("saving the model"):
        driver.save_model(context.scratch / "model")
        state = driver.observer.state
        sums = {
            kind: {name: checksum(read(parameter), torch.float32) for name, parameter in state.parameters()}
            for kind, read in (("live", state.live), ("master", state.master))
        }
        if spec.adapter != "none" and spec.driver in ON_TRAINER:  # whose checkpoints leave out the frozen weights
            sums["master"] = {
                name: sums["master"][name] for name, parameter in state.parameters() if parameter.requires_grad
            }
    if context.rank == 0:
        (context.scratch / "checksums.json").write_text(json.dumps(sums))


def _read_back(context: Context, spec: TrainingSpec, rows: Rows) -> None:
    sums = json.loads((context.scratch / "checksums.json").read_text())

    def check(measure: str, expected: dict[str, int], found: dict[str, Any]) -> None:
        unlike = [
            name for name in expected if name not in found or checksum(found[name], torch.float32) != expected[name]
        ]
        context.recorder.write("check", measure=measure, step=spec.steps, broken=unlike)

    with context.recorder.doing("loading the saved model"):
        model = _load_saved(context, spec)
        check("saved_model", sums["live"], dict(StateReader(model, None).parameters()))
    can_merge = spec.adapter not in ("none", "qlora") and not model.active_peft_config.is_prompt_learning
    if can_merge and spec.trl != "dpo":  # whose loss needs the model without its adapter too
        with context.recorder.doing("merging the adapter"), torch.no_grad():
            merged = model.float().merge_and_unload().to(context.device).eval()
            losses = [merged(**as_batch(micro.inputs, torch.float32)).loss.item() for micro in rows.evaluation()]
            context.recorder.write("values", step=spec.steps, mean={"merged_loss": sum(losses) / len(losses)})
    if _has_zero_shards(spec):
        with context.recorder.doing("converting the checkpoint with zero_to_fp32"):
            patches.apply(context.device)
            into = context.scratch / f"fp32-{context.rank}"
            deepspeed_api.export_fp32(context.scratch / f"checkpoint-{spec.steps}", into)
            files = [torch.load(path, map_location="cpu") for path in into.glob("*.bin")]
            check("zero_to_fp32", sums["master"], {name: tensor for file in files for name, tensor in file.items()})


def _load_saved(context: Context, spec: TrainingSpec) -> Any:
    folder = context.scratch / "model"
    if spec.adapter == "none":
        return recipe.auto_class(spec).from_pretrained(folder, **transformers_api.dtype_argument(torch.float32))
    from peft import PeftModel

    base = recipe.load_base_model(spec, **adapters.loading_options(spec, recipe.weights_dtype(spec)))
    model = PeftModel.from_pretrained(base, folder)
    for other in sorted(folder.glob("*/adapter_config.json")):
        model.load_adapter(str(other.parent), other.parent.name)
    return model

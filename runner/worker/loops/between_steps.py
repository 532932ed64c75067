"""Loops that do something else with the engine between steps. None of it may change the result."""

from __future__ import annotations

import contextlib
import gc
from typing import Any
from unittest import mock

import torch

from .base import CHANGE_AFTER, Loop, WeightedBatch, gathered, needed, require_equal


class OffloadedStates(Loop):
    """The engine's states go to the host and back, as RLHF does to make room for generation."""

    def after_step(self, engine: Any, step: int) -> Any:
        from deepspeed.ops.adam import fused_adam

        needed(engine.optimizer, "offload_states")
        # Stage 3 does it only for its own Adam, which needs a compiler. torch's keeps the same state, and stands in.
        with mock.patch.object(fused_adam, "FusedAdam", type(engine.optimizer.optimizer)):
            engine.offload_states()
            engine.reload_states()
        return engine


class GatheredWeights(Loop):
    """The script reads and writes back the whole weights, saves them, and frees ZeRO's buffers."""

    def after_step(self, engine: Any, step: int) -> Any:
        for parameter in engine.module.parameters():
            with gathered([parameter], to_change=step % 2 == 0), torch.no_grad():
                parameter.copy_(parameter.clone())
        with gathered(list(engine.module.parameters())):
            engine.module.state_dict()
        if step == CHANGE_AFTER:
            engine.save_16bit_model(str(self.folder / "weights"))
        engine.empty_partition_cache()
        return engine


class Generation(Loop):
    """The model generates between steps, as in RLHF. At stage 3 that takes ZeRO's hooks off, and puts them back."""

    def after_step(self, engine: Any, step: int) -> Any:
        from deepspeed.runtime.zero import stage3

        is_split = engine.zero_optimization_stage() == 3
        prompt = torch.arange(1, 5, device=engine.device).unsqueeze(0)
        with needed(stage3, "unwrap_model_for_generation")(engine) if is_split else contextlib.nullcontext():
            engine.module.eval().generate(input_ids=prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)
        engine.module.train()
        return engine


class RebuiltEngine(Loop):
    """Training goes on in a new engine in the same process, from a checkpoint of the old one."""

    def after_step(self, engine: Any, step: int) -> Any:
        if step != CHANGE_AFTER:
            return engine
        engine.save_checkpoint(str(self.folder / "rebuilt"), client_state={"step": step})
        engine.destroy()
        rebuilt = self.make_engine()
        _, client_state = rebuilt.load_checkpoint(str(self.folder / "rebuilt"))
        require_equal("the step in the checkpoint's client_state", client_state.get("step"), step)
        return rebuilt


class ReloadedWeights(Loop):
    """The engine loads only the weights of a checkpoint that it has just saved, as when the best model is restored."""

    def after_step(self, engine: Any, step: int) -> Any:
        if step == CHANGE_AFTER:
            engine.save_checkpoint(str(self.folder / "weights"), tag="best", save_latest=False)
            engine.load_checkpoint(str(self.folder / "weights"), tag="best", load_module_only=True)
        return engine


class EngineReports(Loop):
    """The script logs what the engine says of its progress, which must be true."""

    def after_step(self, engine: Any, step: int) -> Any:
        optimizer = engine.optimizer
        rates = [group["lr"] for group in optimizer.param_groups]
        require_equal("engine.global_steps", engine.global_steps, step)
        require_equal("engine.global_samples", engine.global_samples, step * engine.train_batch_size())
        require_equal("engine.was_step_applied()", engine.was_step_applied(), not getattr(optimizer, "overflow", False))
        require_equal("engine.get_lr()", engine.get_lr(), rates)
        require_equal("the scheduler's get_last_lr()", engine.lr_scheduler.get_last_lr(), rates)
        if hasattr(optimizer, "get_lr"):
            require_equal("the optimizer's get_lr()", optimizer.get_lr(), rates[0])
        return engine


class ShortLivedEngines(Loop):
    """After each step another engine is built, takes a step and is destroyed, as in a search over settings."""

    def micro_batches(self, engine: Any, step: int, planned: list[WeightedBatch]) -> list[WeightedBatch]:
        self._batches = planned
        return planned

    def after_step(self, engine: Any, step: int) -> Any:
        other = self.make_engine()
        for inputs, _ in self._batches:
            other.backward(other(**inputs).loss)
            other.step()
        other.destroy()
        del other
        gc.collect()
        return engine


class LargerMicroBatches(Loop):
    """Partway, the script doubles the micro-batch and halves the accumulation."""

    def micro_batches(self, engine: Any, step: int, planned: list[WeightedBatch]) -> list[WeightedBatch]:
        if step <= CHANGE_AFTER:
            return planned
        global_batch = engine.train_batch_size()
        if engine.gradient_accumulation_steps() == len(planned):
            engine.set_train_micro_batch_size(2 * engine.train_micro_batch_size_per_gpu())
            engine.set_train_batch_size(global_batch)
        return [_joined(first, second) for first, second in zip(planned[::2], planned[1::2], strict=True)]


def _joined(first: WeightedBatch, second: WeightedBatch) -> WeightedBatch:
    (first_inputs, first_weight), (second_inputs, second_weight) = first, second
    inputs = {name: torch.cat([first_inputs[name], second_inputs[name]]) for name in first_inputs}
    return inputs, (first_weight + second_weight) / 2

"""A hand-written loop over PyTorch's own strategies, and over transformers' tensor parallelism."""

from __future__ import annotations

import contextlib
import math
from abc import abstractmethod
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ...protocol.task_specs import TrainingSpec
from ..compat import support, transformers_api
from ..context import Context
from ..errors import UnsupportedError
from ..inputs.rows import Rows
from . import optimizers, recipe, torch_state
from .driver import AfterStep, Driver, unread


class TorchLoop(Driver):
    """The loop that the strategies share."""

    def __init__(self, context: Context, spec: TrainingSpec, rows: Rows) -> None:
        super().__init__(context, spec, rows)
        torch.distributed.init_process_group(context.placement.backend)

    @abstractmethod
    def distribute(self) -> None:
        """Sets `model` and `wrapped`."""

    def start(self) -> None:
        self.distribute()
        self._optimizer = self.build_optimizer(self.model)
        self._schedule = optimizers.build_schedule(self._optimizer, self.spec)
        state = torch_state.reader(self.model, self.wrapped, self._optimizer, self.spec, self.context.device)
        self.observer.loaded(state, torch.distributed.get_world_size())

    def train(self, after_step: AfterStep, resume_at: int = 0) -> None:
        if resume_at:
            self._load_checkpoint(resume_at)
        for step in range(resume_at + 1, self.spec.steps + 1):
            micro_batches = self.rows.training(step)
            self.observer.step_begins()
            total = 0.0
            for micro in micro_batches:
                with self.accumulating(last=micro is micro_batches[-1]):
                    loss = self.training_loss(micro) / len(micro_batches)
                    loss.backward()
                total += unread(loss)
                self.context.recorder.alive()
            self.observer.before_update()
            norm = self.clip(self.spec.max_grad_norm or torch.inf)
            self._optimizer.step()
            self._schedule.step()
            self._optimizer.zero_grad()
            self.observer.step_ends(step, total, norm)
            after_step(step)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        """The context of one micro-batch's forward and backward. `last` ends the step's accumulation."""
        return contextlib.nullcontext()

    def clip(self, limit: float) -> Any:
        """Clips the gradients, and returns their norm from before."""
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        return norm.full_tensor() if hasattr(norm, "full_tensor") else norm

    def save_checkpoint(self, step: int) -> None:
        from torch.distributed import checkpoint

        checkpoint.save(self._state(), checkpoint_id=self.checkpoint(step))

    def save_model(self, folder: Path) -> None:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        state = get_model_state_dict(self.wrapped, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if self.context.rank == 0:
            self.model.save_pretrained(folder, state_dict=state)
        torch.distributed.barrier()

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model, optimizer = get_state_dict(self.wrapped, self._optimizer)
        return {"model": model, "optimizer": optimizer, "schedule": self._schedule.state_dict()}

    def _load_checkpoint(self, step: int) -> None:
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import set_state_dict

        state = self._state()
        checkpoint.load(state, checkpoint_id=self.checkpoint(step))
        set_state_dict(
            self.wrapped, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        self._schedule.load_state_dict(state["schedule"])


class Ddp(TorchLoop):
    """`DistributedDataParallel`, with `no_sync` while it accumulates."""

    def distribute(self) -> None:
        self.model = self.load_model().to(self.context.device)
        has_unused = recipe.has_unused(self.spec)
        self.wrapped = torch.nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=has_unused)

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if last else self.wrapped.no_sync()


class Fsdp(TorchLoop):
    """The first `FullyShardedDataParallel`, on each layer, with fp32 master weights."""

    def distribute(self) -> None:
        from torch.distributed import fsdp

        self.model = self.load_model().float()
        layers = set(_layers_to_shard(self.model))
        self.wrapped = fsdp.FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in layers),
            mixed_precision=fsdp.MixedPrecision(recipe.weights_dtype(self.spec), torch.float32),
            device_id=torch.empty(0, device=self.context.device).device,
            use_orig_params=True,
        )

    def clip(self, limit: float) -> Any:
        return self.wrapped.clip_grad_norm_(limit)


class Fsdp2(TorchLoop):
    """`fully_shard` on each layer, with fp32 master weights."""

    def distribute(self) -> None:
        fully_shard = support.require("torch.distributed.fsdp", "fully_shard", "FSDP2")
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(
            recipe.weights_dtype(self.spec), torch.float32, cast_forward_inputs=False
        )
        mesh = torch.distributed.device_mesh.init_device_mesh(self.context.device, (self.context.world_size,))
        self.model = self.wrapped = self.load_model().float()
        if scalars := [name for name, parameter in self.model.named_parameters() if parameter.ndim == 0]:
            raise UnsupportedError(f"FSDP2 cannot shard a parameter with no dimensions, such as {scalars[0]}")
        for module in (*_layers_to_shard(self.model), self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)

    def evaluate(self) -> float:
        loss = super().evaluate()
        self.model.reshard()  # the root keeps its gathered weights for a backward pass that will not come
        return loss

    def generate(self, prompts: Any, **options: Any) -> Any:
        self.model.unshard()  # peft's `generate` calls the model inside it, and so passes the root's hooks by
        generated = super().generate(prompts, **options)
        self.model.reshard()
        return generated


class TensorParallel(TorchLoop):
    """transformers' own tensor parallelism."""

    def distribute(self) -> None:
        options = transformers_api.tensor_parallel_arguments(self.context.world_size)
        self.model = self.wrapped = self.load_model(**options)

    def clip(self, limit: float) -> None:
        """By hand, since torch's clipping cannot mix split gradients with whole ones. So no norm is reported."""
        trained = [parameter for parameter in self.model.parameters() if parameter.grad is not None]
        norm = math.hypot(*(torch.linalg.norm(self.observer.state.gradient(parameter)).item() for parameter in trained))
        for parameter in trained:
            parameter.grad.mul_(min(1.0, limit / (norm + 1e-6)))

    def save_model(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        torch.distributed.barrier()


def _layers_to_shard(model: Any) -> list[Any]:
    """Inner ones first. One that shares a weight with another part, as a tied embedding does, is left to the root."""
    uses = _uses_of_each_parameter(model)
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    return [layer for layer in reversed(layers) if _uses_of_each_parameter(layer).items() <= uses.items()]


def _uses_of_each_parameter(module: Any) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

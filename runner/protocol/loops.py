"""The ways of writing a training loop that `matrix.loop` can name."""

from __future__ import annotations

from dataclasses import dataclass, field

from .drivers import ON_TRAINER, ON_TRL

_Values = dict[str, tuple[int | str, ...]]  # by axis
_ENGINE = ("engine",)
_HAND_WRITTEN = ("engine", "accelerate")
_WITH_A_LOADER = ("trainer", "accelerate")
_ANY_BUT_TRL = ("engine", "engine_autograd", "engine_manual", "trainer", "accelerate")


@dataclass(frozen=True)
class LoopPattern:
    """What the controller must know of one, and where the worker finds it."""

    drivers: tuple[str, ...]  # that can run it
    hooks: str = "base.Loop"  # its class in worker/loops/. One that is about the data has none: see drivers/loaders.py
    changes_result: bool = False  # the reference then runs it too. Any other must give the plain loop's result
    stages: tuple[int, ...] = ()  # if it calls the engine's own functions, the ZeRO stages that have them
    needs_accumulation: bool = False  # of an even number of micro-batches
    marks_the_last: bool = False  # it tells the engine which micro-batch ends a step, and steps only there
    needs_a_plain_decoder: bool = False  # it knows where such a model keeps its layers
    only_with: _Values = field(default_factory=dict)  # the values of other axes that it can take


_ALL_STAGES = (0, 1, 2, 3)
_ADAMS = ("adamw", "deepspeed")
_NO_ADAPTER: _Values = {"adapter": ("none",)}
_NOT_EXPORTED: _Values = {
    "scenario": ("train", "resume", "eval_first")
}  # from_pretrained would not build the changed model
LOOPS = {
    "plain": LoopPattern((*_ANY_BUT_TRL, *ON_TRL)),
    "two_forwards": LoopPattern(_HAND_WRITTEN, "forward.TwoForwards", stages=_ALL_STAGES),
    "module_forward": LoopPattern(_HAND_WRITTEN, "forward.ModuleForward", stages=_ALL_STAGES),
    "no_grad_forward": LoopPattern(_HAND_WRITTEN, "forward.NoGradForward", stages=_ALL_STAGES),
    "own_loss": LoopPattern((*_HAND_WRITTEN, "trainer"), "forward.OwnLoss", needs_a_plain_decoder=True),
    "outside_weight": LoopPattern(
        _ENGINE, "forward.OutsideWeight", stages=_ALL_STAGES, needs_a_plain_decoder=True, only_with=_NO_ADAPTER
    ),
    "compiled": LoopPattern(_ENGINE, "forward.Compiled", stages=_ALL_STAGES),
    "two_backwards": LoopPattern(_ENGINE, "backward.TwoBackwards", stages=_ALL_STAGES, marks_the_last=True),
    "output_backward": LoopPattern(_ENGINE, "backward.OutputBackward", stages=_ALL_STAGES, needs_a_plain_decoder=True),
    "no_sync": LoopPattern(_ENGINE, "backward.NoSync", stages=(0, 1), needs_accumulation=True, marks_the_last=True),
    "coalesced": LoopPattern(
        _ENGINE, "backward.Coalesced", stages=(1, 2, 3), needs_accumulation=True, marks_the_last=True
    ),
    "offloaded_states": LoopPattern(
        _ENGINE,
        "between_steps.OffloadedStates",
        stages=(1, 2, 3),
        only_with={"offload": ("none",), "optimizer": _ADAMS},
    ),
    "gathered_weights": LoopPattern(_ENGINE, "between_steps.GatheredWeights", stages=_ALL_STAGES),
    "generation": LoopPattern(_ENGINE, "between_steps.Generation", stages=_ALL_STAGES, needs_a_plain_decoder=True),
    "rebuilt_engine": LoopPattern(_ENGINE, "between_steps.RebuiltEngine", stages=_ALL_STAGES),
    "reloaded_weights": LoopPattern(
        _ENGINE,
        "between_steps.ReloadedWeights",
        stages=_ALL_STAGES,
        only_with={"precision": ("fp32",)},  # in half precision the master weights would be rounded
    ),
    "engine_reports": LoopPattern(_ENGINE, "between_steps.EngineReports", stages=_ALL_STAGES),
    "short_lived_engines": LoopPattern(_ENGINE, "between_steps.ShortLivedEngines", stages=_ALL_STAGES),
    "larger_micro_batches": LoopPattern(
        _ENGINE,
        "between_steps.LargerMicroBatches",
        stages=_ALL_STAGES,
        needs_accumulation=True,
        needs_a_plain_decoder=True,
    ),
    "edited_state": LoopPattern(
        _ENGINE,
        "edited_state.EditedState",
        changes_result=True,
        stages=(1, 2, 3),
        only_with=_NO_ADAPTER | {"optimizer": _ADAMS, "precision": ("fp32", "bf16")},  # it knows no loss scale
    ),
    "frozen_layers": LoopPattern(
        _ANY_BUT_TRL, "model_changes.FrozenLayers", changes_result=True, only_with=_NO_ADAPTER
    ),
    "extra_parameters": LoopPattern(
        _ANY_BUT_TRL,
        "model_changes.ExtraParameters",
        changes_result=True,
        needs_a_plain_decoder=True,
        only_with=_NO_ADAPTER | _NOT_EXPORTED,
    ),
    "added_tokens": LoopPattern(
        _ANY_BUT_TRL,
        "model_changes.AddedTokens",
        changes_result=True,
        needs_a_plain_decoder=True,
        only_with=_NO_ADAPTER | _NOT_EXPORTED,
    ),
    "late_module": LoopPattern(
        _ENGINE, "model_changes.LateModule", stages=_ALL_STAGES, needs_a_plain_decoder=True, only_with=_NO_ADAPTER
    ),
    "second_adapter": LoopPattern(
        _HAND_WRITTEN,
        "model_changes.SecondAdapter",
        changes_result=True,
        only_with={"adapter": ("lora", "ia3"), "parallel": ("zero", "ddp")},
    ),
    "merged_adapter": LoopPattern(
        _ENGINE,
        "model_changes.MergedAdapter",
        stages=_ALL_STAGES,
        only_with={"adapter": ("lora", "ia3", "loha", "lokr"), "precision": ("fp32",)},
    ),
    "own_rate": LoopPattern(_ENGINE, "model_changes.OwnRate", changes_result=True, stages=_ALL_STAGES),
    "group_rates": LoopPattern(
        _HAND_WRITTEN,
        "model_changes.GroupRates",
        changes_result=True,
        only_with=_NO_ADAPTER | {"optimizer": (*_ADAMS, "sgd")},
    ),
    "tiled_mlp": LoopPattern(
        _ENGINE, "tiling.TiledMlp", stages=_ALL_STAGES, needs_a_plain_decoder=True, only_with=_NO_ADAPTER
    ),
    "tiled_loss": LoopPattern(
        _ENGINE, "tiling.TiledLoss", stages=_ALL_STAGES, needs_a_plain_decoder=True, only_with=_NO_ADAPTER
    ),
    "tiled_linear": LoopPattern(
        _ENGINE,
        "tiling.TiledLinear",
        changes_result=True,
        stages=_ALL_STAGES,
        needs_a_plain_decoder=True,
        only_with=_NO_ADAPTER | _NOT_EXPORTED,
    ),
    "own_sampler": LoopPattern(_WITH_A_LOADER),
    "iterable_dataset": LoopPattern((*ON_TRAINER, "accelerate"), needs_a_plain_decoder=True),
    "split_batches": LoopPattern(("accelerate",), needs_a_plain_decoder=True),
    "deepspeed_loader": LoopPattern(_ENGINE, stages=_ALL_STAGES),
    "uneven_epochs": LoopPattern(
        ("engine", *_WITH_A_LOADER), changes_result=True, needs_accumulation=True, marks_the_last=True
    ),
    "own_metrics": LoopPattern(("trainer",), needs_a_plain_decoder=True, only_with={"rows": ("even", "padded")}),
    "plugin_arguments": LoopPattern(
        ("accelerate",),
        stages=_ALL_STAGES,
        only_with={"offload": ("none",), "hpz": (1,), "overlap_comm": ("default",), "quantize": ("none",)},
    ),
    "chat_dataset": LoopPattern(ON_TRL),
    "tokenized_dataset": LoopPattern(("sft",)),
    "formatted_dataset": LoopPattern(("sft",), only_with={"rows": ("even",)}),
    "implicit_prompt": LoopPattern(("dpo",)),
    "training_arguments": LoopPattern(("sft",), needs_a_plain_decoder=True),
    "model_path": LoopPattern(
        ON_TRL,
        needs_a_plain_decoder=True,
        only_with={"attention": ("sdpa",), "checkpointing": ("none",), "adapter": ("none", "lora")},
    ),
    "peft_model": LoopPattern(ON_TRL, only_with={"adapter": ("lora", "qlora")}),
}

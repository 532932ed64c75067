"""TRL's SFTTrainer and DPOTrainer. They are given text, and tokenize, pad and mask it themselves."""

from __future__ import annotations

import tempfile
from typing import Any

import torch

from ..compat import support
from ..inputs import trl_rows
from . import adapters, epochs, recipe
from .trainer import TransformersTrainer, observed


class _TrlTrainer(TransformersTrainer):
    name: str  # as TRL's classes begin

    def arguments_class(self) -> Any:
        return support.require("trl", f"{self.name}Config", "TRL's trainer")

    def further_arguments(self) -> dict[str, Any]:
        """Those that only this trainer takes."""
        return {}

    def make_trainer(self) -> Any:
        spec = self.spec
        tempfile.tempdir = str(self.context.scratch)  # or datasets would leave its caches behind
        model = recipe.load_without_adapter(spec).train()
        training_set = self._dataset("train", self.rows.training_set(epochs.steps_per_epoch(spec)))
        trainer = observed(support.require("trl", f"{self.name}Trainer", "TRL's trainer"), self)(
            model=model,
            args=self._arguments,
            train_dataset=training_set.to_iterable_dataset() if spec.loop == "iterable_dataset" else training_set,
            eval_dataset=self._dataset("eval", self.rows.evaluation_set()),
            processing_class=trl_rows.tokenizer(model.config.get_text_config().vocab_size),
            peft_config=None if spec.adapter == "none" else adapters.config(spec),
            **self.further_arguments(),
        )
        if spec.adapter != "none":
            adapters.set_initial_weights(trainer.model, spec)
        return trainer

    def _dataset(self, split: str, rows: list[dict[str, Any]]) -> Any:
        """A dataset of chats is read from files, as a downloaded one is. Any other is made in memory."""
        from datasets import Dataset

        dataset = Dataset.from_list([trl_rows.as_example(row, self.spec.loop) for row in rows])
        if self.spec.loop != "chat_dataset":
            return dataset
        folder = self.context.scratch / f"{split}-{self.context.phase}"
        if self.context.rank == 0:
            dataset.save_to_disk(folder)
        torch.distributed.barrier()
        return Dataset.load_from_disk(folder)


class Sft(_TrlTrainer):
    """Supervised fine-tuning."""

    name = "SFT"

    def make_trainer(self) -> Any:
        if self.spec.loop == "tokenized_dataset":
            self._arguments.completion_only_loss = True
        return super().make_trainer()


class Dpo(_TrlTrainer):
    """Direct preference optimisation."""

    name = "DPO"

    def further_arguments(self) -> dict[str, Any]:
        """Left to itself, TRL loads the frozen model from the trained one's folder, or turns the adapter off."""
        if self.spec.adapter != "none" or self.spec.defaults == "library":
            return {}
        return {"ref_model": recipe.load_base_model(self.spec)}

"""TRL's SFTTrainer and DPOTrainer. They are given text, and tokenize, pad and mask it themselves."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
import transformers

from .. import rounding_noise
from ..compat import support, transformers_api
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
        rows = self.rows.training_set(epochs.steps_per_epoch(spec))
        training_set = self._dataset("train", rows)
        vocabulary_size = recipe.load_config(spec).get_text_config().vocab_size
        trl_adds_the_adapter = spec.adapter != "none" and spec.loop != "peft_model"
        trainer = observed(support.require("trl", f"{self.name}Trainer", "TRL's trainer"), self)(
            model=self._model(),
            args=self._arguments,
            train_dataset=training_set.to_iterable_dataset() if spec.loop == "iterable_dataset" else training_set,
            eval_dataset=self._dataset("eval", self.rows.evaluation_set()),
            processing_class=trl_rows.processing_class(vocabulary_size, rows[0]),
            peft_config=adapters.config(spec) if trl_adds_the_adapter else None,
            **self.further_arguments(),
        )
        if trl_adds_the_adapter:
            adapters.set_initial_weights(trainer.model, spec)
        if spec.noise_seed:
            rounding_noise.add_to_layers(trainer.model, spec.noise_seed)
        return trainer

    def _model(self) -> Any:
        """The model, or the folder from which TRL is to load it."""
        spec = self.spec
        if spec.loop == "model_path":
            dtype = transformers_api.dtype_argument(recipe.weights_dtype(spec))
            self._arguments.model_init_kwargs = {"attention_dropout": 0.0, "device_map": None, **dtype}
            return spec.weights
        if spec.loop == "peft_model":
            return recipe.load_model(spec)
        return recipe.load_without_adapter(spec).train()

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

    def arguments_class(self) -> Any:
        """SFTTrainer also takes Trainer's own arguments, and converts them."""
        return transformers.TrainingArguments if self.spec.loop == "training_arguments" else super().arguments_class()

    def further_arguments(self) -> dict[str, Any]:
        if self.spec.loop == "formatted_dataset":
            return {"formatting_func": lambda example: example["document"]}
        return {}

    def make_trainer(self) -> Any:
        if self.spec.loop == "tokenized_dataset":
            self._arguments.completion_only_loss = True
        return super().make_trainer()


class Dpo(_TrlTrainer):
    """Direct preference optimisation."""

    name = "DPO"

    def further_arguments(self) -> dict[str, Any]:
        """Left to itself, TRL loads the frozen model from the trained one's folder, or turns the adapter off."""
        if self.spec.adapter != "none" or self.spec.defaults == "library" or self.spec.loop == "model_path":
            return {}
        return {"ref_model": recipe.load_base_model(self.spec)}

"""What a value of the `model` axis stands for: a config file, a folder, or a name on the Hugging Face hub."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from runner.config.composer import ConfigComposer
from runner.config.record import Record, validate
from runner.errors import UsageError

_BYTE_VALUES = 256
# Names of transformers' classes that may predict the next token. The worker checks those of the last kind.
_MAY_BE_CAUSAL = re.compile(r"CausalLM|LMHead|Decoder$|ForConditionalGeneration$")
_BUILT_IN = {"lr": 1e-3, "bucket_size": 50_000}  # DeepSpeed's 5e8 would put a tiny model in one bucket
_PRETRAINED = {"lr": 2e-5, "bucket_size": 20_000_000}


class Model(Record):
    source: str | None = None  # a hub name or a folder
    config: dict[str, Any] = Field(default_factory=dict)  # or the keys of a config.json, for a model trained here
    parameters: float | None = Field(default=None, gt=0)  # for estimates, before a hub model is fetched
    pretrain_steps: int = Field(default=150, ge=1)
    lr: float = Field(gt=0)
    bucket_size: int = Field(ge=1)

    @model_validator(mode="after")
    def _can_be_built(self) -> Model:
        if self.source and self.config:
            raise ValueError("source and config each describe the whole model. Keep one.")
        if not self.source and "model_type" not in self.config:
            raise ValueError("config.model_type is missing. Name a transformers architecture, or give a source.")
        vocabulary = self.config.get("vocab_size", _BYTE_VALUES)
        if not isinstance(vocabulary, int) or vocabulary < _BYTE_VALUES:
            raise ValueError(f"config.vocab_size={vocabulary} cannot hold the bytes of the text. Use 256 or more.")
        return self

    @property
    def folder(self) -> Path | None:
        return Path(self.source) if self.source and Path(self.source).is_absolute() else None


def find(name: str, library: ConfigComposer) -> Model:
    if name not in library.names("model") and ("/" in name or Path(name).is_dir()):
        fields, where = {"source": name}, "matrix.model"
    else:
        where = str(library.path("model", name))
        fields = library.compose("config", [f"+model@chosen='{name}'"]).get("chosen") or {}
    if isinstance(source := fields.get("source"), str):
        fields["source"] = _source(source, where)
    return validate(Model, (_PRETRAINED if source else _BUILT_IN) | fields, where)


def require_a_causal_lm(model: Model, folder: Path | None) -> None:
    """transformers would silently give any other model a language-model head, and that is not what was named."""
    classes = []
    # A config that cannot be read is refused with transformers' own reason, once there is a stack.
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
        config = json.loads((folder / "config.json").read_bytes()) if folder else model.config
        classes = [str(name) for name in config.get("architectures") or []]
    if classes and not any(_MAY_BE_CAUSAL.search(name) for name in classes):
        raise UsageError(
            f"The model {model.source or model.config['model_type']} is a {classes[0]}, and the built-in cells train "
            "only causal language models. Qualify it with your own script, as command=."
        )


def _source(given: str, where: str) -> str:
    folder = Path(given).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given, re.ASCII):
        return given
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{where}: {given} {problem}. Name a folder that save_pretrained wrote, or ORG/MODEL.")
    return str(folder.absolute())

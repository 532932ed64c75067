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
# DeepSpeed's default bucket size of 5e8 would put a tiny model in one bucket.
_BUILT_IN_DEFAULTS = {"lr": 1e-3, "bucket_size": 50_000}
_PRETRAINED_DEFAULTS = {"lr": 2e-5, "bucket_size": 20_000_000}


class Model(Record):
    """A model to train. It has either a `source` or a `config`.

    Attributes:
        source: A hub name or a folder with pretrained weights.
        config: The keys of a config.json, for a model that the run pretrains itself.
        parameters: Its size, for estimates before a hub model is fetched.
        pretrain_steps: How long the run pretrains a model that has no source.
        lr: The learning rate, unless the recipe sets one.
        bucket_size: The size of ZeRO's communication buckets, in elements.
    """

    source: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    parameters: float | None = Field(default=None, gt=0)
    pretrain_steps: int = Field(default=150, ge=1)
    lr: float = Field(gt=0)
    bucket_size: int = Field(ge=1)

    @model_validator(mode="after")
    def _check_buildable(self) -> Model:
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
        """The folder of its weights, if its source is a folder and not a hub name."""
        if self.source and Path(self.source).is_absolute():
            return Path(self.source)
        return None

    def known_config(self) -> dict[str, Any]:
        """The keys of its config.json. None are known of a hub model, or of a file that cannot be read."""
        if self.folder is None:
            return self.config
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        return {}


def find(name: str, composer: ConfigComposer) -> Model:
    """Looks up a value of the `model` axis. Raises UsageError if it names no valid model."""
    if name not in composer.names("model") and ("/" in name or Path(name).is_dir()):
        where = "matrix.model"
        fields = {"source": name}
    else:
        where = str(composer.path("model", name))
        fields = composer.compose("config", [f"+model@chosen='{name}'"]).get("chosen") or {}
    source = fields.get("source")
    if isinstance(source, str):
        fields["source"] = _resolve_source(source, where)
    defaults = _PRETRAINED_DEFAULTS if source else _BUILT_IN_DEFAULTS
    return validate(Model, defaults | fields, where)


def require_a_causal_lm(model: Model, folder: Path | None) -> None:
    """Raises UsageError if the model's config names an architecture that is not a causal language model.

    transformers would silently give such a model a language-model head, which is not what the user named.
    """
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


def _resolve_source(source: str, where: str) -> str:
    """Returns a hub name as it is, and a folder as an absolute path."""
    folder = Path(source).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return source
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{where}: {source} {problem}. Name a folder that save_pretrained wrote, or ORG/MODEL.")
    return str(folder.absolute())

"""What a value of the `model` axis stands for: a config file, a folder, a name on the hub, or any of those shrunk."""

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
from runner.plan import hub, model_config
from runner.plan.axes import SHRUNK

EVERY_TYPE = f"{SHRUNK}all"
_BYTE_VALUES = 256
# DeepSpeed's default bucket size of 5e8 would put a tiny model in one bucket.
_BUILT_IN_DEFAULTS = {"lr": 1e-3, "bucket_size": 50_000}
_PRETRAINED_DEFAULTS = {"lr": 2e-5, "bucket_size": 20_000_000}
_OF_A_SHRUNK_MODEL = {"shrink": True, "lr": 1e-3, "bucket_size": 10_000, "pretrain_steps": 12}


class Model(Record):
    """A model to train. It has a `source` or a `config`, and both only if it is shrunk and has its own code.

    Attributes:
        source: A hub name or a folder with pretrained weights, or with a shrunk model's own code.
        config: The keys of a config.json, for a model that the run pretrains itself.
        shrink: Whether a small model like it takes its place.
        parameters: Its size, for estimates before a hub model is fetched.
        pretrain_steps: How long the run pretrains a model that has a config.
        lr: The learning rate, unless the recipe sets one.
        bucket_size: The size of ZeRO's communication buckets, in elements.
        mixes_rows: Whether its loss may depend on which rows share a micro-batch.
    """

    source: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    shrink: bool = False
    parameters: float | None = Field(default=None, gt=0)
    pretrain_steps: int = Field(default=150, ge=1)
    lr: float = Field(gt=0)
    bucket_size: int = Field(ge=1)
    mixes_rows: bool = False

    @model_validator(mode="after")
    def _check_buildable(self) -> Model:
        if self.source and self.config and not self.shrink:
            raise ValueError("source and config each describe the whole model. Keep one.")
        if not self.source and "model_type" not in self.config:
            raise ValueError("config.model_type is missing. Name a transformers architecture, or give a source.")
        vocabulary = self.config.get("vocab_size", _BYTE_VALUES)
        if not self.shrink and (not isinstance(vocabulary, int) or vocabulary < _BYTE_VALUES):
            raise ValueError(f"config.vocab_size={vocabulary} cannot hold the bytes of the text. Use 256 or more.")
        return self

    @property
    def folder(self) -> Path | None:
        """The folder of its files, if its source is a folder and not a hub name."""
        if self.source and Path(self.source).is_absolute():
            return Path(self.source)
        return None

    def known_config(self) -> dict[str, Any]:
        """The keys of its config.json, before any shrinking. None are known of a hub model, or of a broken file."""
        if self.folder is None or self.config:
            return self.config
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        return {}


def find(name: str, composer: ConfigComposer, trust_remote_code: bool = False, may_fetch: bool = False) -> Model:
    """Looks up a value of the `model` axis. Raises UsageError if it names no valid model.

    The config of a hub model is fetched if it is to be shrunk, and otherwise only with `may_fetch`.
    """
    if name.startswith(SHRUNK):
        return _shrunk(name.removeprefix(SHRUNK).strip(), composer, trust_remote_code)
    model = _whole(name, composer)
    if model.shrink:
        raise UsageError(f"{composer.path('model', name)}: shrink is not a setting. Use matrix.model={SHRUNK}{name}.")
    config = model.known_config()
    if may_fetch and model.source and not model.folder:
        with contextlib.suppress(UsageError):  # the download of its weights says what is wrong
            config = model_config.read(hub.download(model.source, ["config.json"]))
    return model.model_copy(update={"mixes_rows": model.mixes_rows or model_config.may_mix_rows(config)})


def of_type(model_type: str) -> Model:
    """The shrunk model of a type's default config."""
    return _small({"model_type": model_type})


def _whole(name: str, composer: ConfigComposer) -> Model:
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


def _shrunk(name: str, composer: ConfigComposer, trust_remote_code: bool) -> Model:
    path = Path(name).expanduser()
    is_a_word = re.fullmatch(r"[\w-]+", name, re.ASCII)
    if is_a_word and name not in composer.names("model") and not (path / "config.json").is_file():
        return of_type(name)
    if not name:
        raise UsageError(f"matrix.model={SHRUNK} names no model. Add a type, ORG/MODEL, a folder or a config.json.")
    if name.endswith(".json") or path.is_file():
        config = model_config.read(path)
        source: str | None = str(path.absolute().parent)
        if trust_remote_code and config.get("auto_map") and path.name != "config.json":
            raise UsageError(f"{path} names code of its own. Rename it to config.json, in the folder of that code.")
    else:
        whole = _whole(name, composer)
        source = whole.source
        config = model_config.read(whole.folder or hub.download(source, ["config.json"])) if source else whole.config
    return _small(config, source if trust_remote_code and config.get("auto_map") else None)


def _small(config: dict[str, Any], source: str | None = None) -> Model:
    """Only the stack knows all of its layers, so any of them may mix rows."""
    return validate(Model, _OF_A_SHRUNK_MODEL | {"config": config, "source": source, "mixes_rows": True})


def _resolve_source(source: str, where: str) -> str:
    """Returns a hub name as it is, and a folder as an absolute path."""
    folder = Path(source).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII):
        return source
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{where}: {source} {problem}. Name a folder that save_pretrained wrote, or ORG/MODEL.")
    return str(folder.absolute())

"""Reads the files of `ds_config=`: DeepSpeed's own, as JSON or YAML, and accelerate's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config import strict_yaml
from runner.config.document import Document
from runner.dsconfig import keys, loose_json
from runner.dsconfig.cleaning import Cleaner
from runner.errors import UsageError
from runner.formatting import slug

NO_CONFIG = "none"  # the value of the ds_config axis in a cell that has no config of the user's
_YAML = (".yaml", ".yml")
# accelerate's names for what it can set without a DeepSpeed file.
_INLINE = {
    "zero_stage": "zero_optimization.stage",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero3_save_16bit_model": "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    **{
        f"offload_{part}_{key}": f"zero_optimization.offload_{part}.{key}"
        for part in ("optimizer", "param")
        for key in ("device", "nvme_path")
    },
}
_OF_THE_LAUNCH = re.compile(r"deepspeed_\w+|zero3_init_flag")


@dataclass(frozen=True)
class UserConfig:
    path: Path
    content: dict[str, Any]  # "auto" is still in it
    warnings: list[str]
    precision: str = "fp32"  # what "auto" comes to, unless the matrix says
    script_precision: str | None = None  # what the user's command fills in for it


def read_all(paths: Iterable[str]) -> dict[str, UserConfig]:
    """By the name that each has in a cell's id: its stem, numbered where two are alike."""
    found: dict[str, UserConfig] = {}
    for path in dict.fromkeys(paths):
        stem = name = slug(Path(path).stem)
        while name in found or name == NO_CONFIG:
            name = f"{stem}_{len(found) + 1}" if name == stem else f"{name}_"
        found[name] = read(Path(path).expanduser())
    return found


def read(path: Path, pointed_at: bool = False) -> UserConfig:
    document = _parsed(path)
    content = document.content
    if not isinstance(content, dict):
        raise UsageError(f"{path} {'is empty' if content is None else 'holds no keys'}. Name a DeepSpeed config.")
    if "deepspeed_config" in content or "distributed_type" in content:
        if pointed_at:
            raise UsageError(f"{path} is accelerate's, where deepspeed_config_file must name DeepSpeed's own config.")
        return _of_accelerate(document)
    if isinstance(content.get("deepspeed"), str):
        raise UsageError(f"{path} is a trainer's config, which points at {content['deepspeed']}. Name that file.")
    return _cleaned(document, content)


def _parsed(path: Path) -> Document:
    document = Document.load(path)
    if not document.text.strip():
        return document
    is_yaml = path.suffix.lower() in _YAML
    if loose_json.is_json_shaped(document) or path.suffix.lower().startswith(".json"):
        try:
            loose_json.parse(document)
            if is_yaml:  # in which all that was forgiven is in order
                document.forgiven.clear()
            return document
        except UsageError as error:
            if not (is_yaml and "is not a value" in str(error)):
                raise
        document = Document.load(path)
    strict_yaml.parse(document)
    return document


def _cleaned(document: Document, content: dict[str, Any]) -> UserConfig:
    cleaner = Cleaner(document)
    config = cleaner.clean(content)
    forgiven = [f"{document.at(offset)}: {sentence}" for sentence, offset in document.forgiven.items()]
    if content is document.content and not loose_json.is_json_shaped(document):
        forgiven.append(f"{document.path}: DeepSpeed does not read YAML. Your script has to load it.")
    return UserConfig(document.path, config, [*forgiven, *cleaner.warnings])


def _of_accelerate(document: Document) -> UserConfig:
    kind, inline = document.content.get("distributed_type", "DEEPSPEED"), document.content.get("deepspeed_config") or {}
    if str(kind).upper() != "DEEPSPEED" or not isinstance(inline, dict):
        where = document.of(("distributed_type",))
        raise UsageError(f"{where}: this accelerate config does not use DeepSpeed. Name one that does.")
    mixed = document.content.get("mixed_precision") or inline.get("mixed_precision") or "no"
    if mixed not in ("no", "bf16", "fp16"):
        where = document.of(("mixed_precision",))
        raise UsageError(f"{where}: mixed_precision {mixed} cannot be run. Use 'no', bf16 or fp16.")
    settings = {key: value for key, value in inline.items() if key in _INLINE and value is not None}
    if pointer := inline.get("deepspeed_config_file"):
        config = read(_target(document, str(pointer)), pointed_at=True)
        own = next((half for half in ("bf16", "fp16") if keys.given(config.content, f"{half}.enabled")), None)
        stated = own or keys.given(config.content, f"{mixed}.enabled") is False
        if clash := [*settings, *["mixed_precision"] * bool(stated and mixed not in ("no", own))]:
            where = document.of(("deepspeed_config", "deepspeed_config_file"))
            raise UsageError(f"{where}: accelerate refuses {clash[0]} beside this file. Set it in the file alone.")
    else:
        content: dict[str, Any] = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}
        for key, value in settings.items():
            *above, last = path = tuple(_INLINE[key].split("."))
            section = content
            for name in above:
                section = section.setdefault(name, {})
            if value != "none" or last == "device":
                section[last], document.places[path] = value, document.places.get(("deepspeed_config", key), 0)
        config = _cleaned(document, content)
    for key in inline.keys() - {*_INLINE, "mixed_precision"}:
        if not _OF_THE_LAUNCH.fullmatch(key):
            config.warnings.append(f"{document.of(('deepspeed_config', key))}: accelerate ignores {key} here.")
    return config if mixed == "no" else replace(config, precision=mixed)


def _target(document: Document, pointer: str) -> Path:
    """accelerate looks in the working directory. People often mean the YAML's own."""
    tried = [Path(pointer).expanduser(), document.path.parent / pointer]
    if found := next(filter(Path.is_file, tried), None):
        return found
    raise UsageError(
        f"{document.of(('deepspeed_config', 'deepspeed_config_file'))}: it points at {pointer}, which does not exist "
        "here or beside it. Mend the path, or name that file as ds_config=."
    )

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
INLINE_SETTINGS = {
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
_LAUNCH_KEYS = re.compile(r"deepspeed_\w+|zero3_init_flag")


@dataclass(frozen=True)
class AccelerateConfig:
    """accelerate's YAML, as the user saved it."""

    path: Path
    content: dict[str, Any]


@dataclass(frozen=True)
class UserConfig:
    """One of the user's DeepSpeed configs, normalized, with the warnings that reading it gave."""

    path: Path
    content: dict[str, Any]  # "auto" is still in it
    warnings: list[str]
    precision: str = "fp32"  # what "auto" comes to, unless the matrix says
    script_precision: str | None = None  # what the user's command fills in for it
    accelerate: AccelerateConfig | None = None  # the file that it was taken from, if that is accelerate's


def read_all(paths: Iterable[str]) -> dict[str, UserConfig]:
    """Read each file, keyed by its name in a cell's id: its stem, numbered where two are alike."""
    configs: dict[str, UserConfig] = {}
    for path in dict.fromkeys(paths):
        stem = name = slug(Path(path).stem)
        while name in configs or name == NO_CONFIG:
            name = f"{stem}_{len(configs) + 1}" if name == stem else f"{name}_"
        configs[name] = read(Path(path).expanduser())
    return configs


def read(path: Path, from_accelerate: bool = False) -> UserConfig:
    """Read a DeepSpeed or accelerate config. Raises UsageError if it cannot be used.

    `from_accelerate` means that an accelerate config named this file, which must then be DeepSpeed's own.
    """
    document = _parse_file(path)
    content = document.content
    if not isinstance(content, dict):
        raise UsageError(f"{path} {'is empty' if content is None else 'holds no keys'}. Name a DeepSpeed config.")
    if "deepspeed_config" in content or "distributed_type" in content:
        if from_accelerate:
            raise UsageError(f"{path} is accelerate's, where deepspeed_config_file must name DeepSpeed's own config.")
        return _read_accelerate(document)
    if isinstance(content.get("deepspeed"), str):
        raise UsageError(f"{path} is a trainer's config, which points at {content['deepspeed']}. Name that file.")
    return _clean(document, content)


def _parse_file(path: Path) -> Document:
    document = Document.load(path)
    if not document.text.strip():
        return document
    is_yaml = path.suffix.lower() in _YAML
    if loose_json.is_json_shaped(document) or path.suffix.lower().startswith(".json"):
        try:
            loose_json.parse(document)
            if is_yaml:  # everything that was tolerated is valid YAML
                document.tolerated.clear()
            return document
        except UsageError as error:
            if not (is_yaml and "is not a value" in str(error)):
                raise
        document = Document.load(path)
    strict_yaml.parse(document)
    return document


def _clean(document: Document, content: dict[str, Any]) -> UserConfig:
    cleaner = Cleaner(document)
    config = cleaner.clean(content)
    tolerated = [f"{document.position(offset)}: {sentence}" for sentence, offset in document.tolerated.items()]
    if content is document.content and not loose_json.is_json_shaped(document):
        tolerated.append(f"{document.path}: DeepSpeed does not read YAML. Your script has to load it.")
    return UserConfig(document.path, config, [*tolerated, *cleaner.warnings])


def _read_accelerate(document: Document) -> UserConfig:
    kind = document.content.get("distributed_type", "DEEPSPEED")
    inline = document.content.get("deepspeed_config") or {}
    if str(kind).upper() != "DEEPSPEED" or not isinstance(inline, dict):
        where = document.key_position(("distributed_type",))
        raise UsageError(f"{where}: this accelerate config does not use DeepSpeed. Name one that does.")
    mixed_precision = document.content.get("mixed_precision") or inline.get("mixed_precision") or "no"
    if mixed_precision not in ("no", "bf16", "fp16"):
        where = document.key_position(("mixed_precision",))
        raise UsageError(f"{where}: mixed_precision {mixed_precision} cannot be run. Use 'no', bf16 or fp16.")

    settings = {key: value for key, value in inline.items() if key in INLINE_SETTINGS and value is not None}
    if pointer := inline.get("deepspeed_config_file"):
        config = read(_referenced_file(document, str(pointer)), from_accelerate=True)
        clashes = list(settings)
        if _contradicts_precision(config.content, mixed_precision):
            clashes.append("mixed_precision")
        if clashes:
            where = document.key_position(("deepspeed_config", "deepspeed_config_file"))
            raise UsageError(f"{where}: accelerate refuses {clashes[0]} beside this file. Set it in the file alone.")
    else:
        config = _clean(document, _config_from_inline_settings(document, settings))

    for key in inline.keys() - {*INLINE_SETTINGS, "mixed_precision"}:
        if not _LAUNCH_KEYS.fullmatch(key):
            where = document.key_position(("deepspeed_config", key))
            config.warnings.append(f"{where}: accelerate ignores {key} here.")
    config = replace(config, accelerate=AccelerateConfig(document.path, document.content))
    return config if mixed_precision == "no" else replace(config, precision=mixed_precision)


def _contradicts_precision(content: dict[str, Any], mixed_precision: str) -> bool:
    if mixed_precision == "no":
        return False
    for precision in ("bf16", "fp16"):
        if keys.get_explicit(content, f"{precision}.enabled"):
            return precision != mixed_precision
    return keys.get_explicit(content, f"{mixed_precision}.enabled") is False


def _config_from_inline_settings(document: Document, settings: dict[str, Any]) -> dict[str, Any]:
    """Build the DeepSpeed config that accelerate would. Each key's position is that of the setting it came from."""
    content: dict[str, Any] = {"zero_optimization": {"stage": 2}, "gradient_clipping": "auto"}
    for key, value in settings.items():
        path = tuple(INLINE_SETTINGS[key].split("."))
        *parents, last = path
        section = content
        for name in parents:
            section = section.setdefault(name, {})
        if value != "none" or last == "device":
            section[last] = value
            document.key_offsets[path] = document.key_offsets.get(("deepspeed_config", key), 0)
    return content


def _referenced_file(document: Document, pointer: str) -> Path:
    """Find deepspeed_config_file. accelerate looks in the working directory, but people often mean the YAML's own."""
    for path in (Path(pointer).expanduser(), document.path.parent / pointer):
        if path.is_file():
            return path
    where = document.key_position(("deepspeed_config", "deepspeed_config_file"))
    raise UsageError(
        f"{where}: it points at {pointer}, which does not exist here or beside it. Mend the path, or name that file "
        "as ds_config=."
    )

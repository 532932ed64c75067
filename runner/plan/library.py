"""The config files: ours, with those of the user's `--config-dir` folders laid over them, composed by Hydra."""

from __future__ import annotations

import codecs
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError, choose_from
from runner.worker import encodings

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel; a checkout
_GROUPS = ("sweep", "model", "stack", "launcher", "site")


class Library:
    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self._files = {"config": SHIPPED / "config.yaml"}
        for folder in [SHIPPED, *config_dirs]:
            if not any((folder / group).is_dir() for group in _GROUPS):
                problem = "holds no config group" if folder.is_dir() else "is not a folder"
                raise UsageError(
                    f"--config-dir {folder} {problem}. Name a folder with files such as sweep/NAME.yaml, "
                    "model/NAME.yaml or site/NAME.yaml."
                )
            for group in _GROUPS:
                for path in sorted([*(folder / group).rglob("*.yml"), *(folder / group).rglob("*.yaml")]):
                    self._files[path.relative_to(folder).with_suffix("").as_posix()] = path

    def names(self, group: str) -> list[str]:
        return sorted(key.removeprefix(f"{group}/") for key in self._files if key.startswith(f"{group}/"))

    def path(self, group: str, name: str) -> Path:
        if f"{group}/{name}" not in self._files:
            raise UsageError(
                f"There is no {group} named '{name}'. {choose_from(name, self.names(group))} "
                f"To add your own, write DIR/{group}/NAME.yaml and pass --config-dir DIR."
            )
        return self._files[f"{group}/{name}"]

    def compose(self, name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
        # One merged copy, since on Hydra's search path a user's file would silently lose to ours of the same name.
        with tempfile.TemporaryDirectory() as merged, warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            for key, path in self._files.items():
                copy = Path(merged, f"{key}.yaml")
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(_as_utf8(path))
            try:
                with hydra.initialize_config_dir(merged, version_base="1.3"):
                    composed = OmegaConf.to_container(hydra.compose(name, list(overrides)), resolve=True)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                raise UsageError(self._explain(error, merged)) from None
        assert isinstance(composed, dict)
        return {str(key): value for key, value in composed.items()}

    def _explain(self, error: Exception, merged: str) -> str:
        message = str(error).partition("Config search path:")[0].strip() or str(error.__cause__)
        if isinstance(error, UnicodeDecodeError):
            return f"A config file is not UTF-8 text, near {error.object[error.start :][:30]!r}. Save it as UTF-8."
        for key, path in self._files.items():
            message = message.replace(f"{merged}/{key}.yaml", str(path))
        return f"The config cannot be read: {message}"


def _as_utf8(path: Path) -> bytes:
    """Hydra reads only UTF-8, while YAML allows UTF-16 too, which Windows tools write."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Mend or remove it.") from None
    if encodings.of(content) == "utf-16":
        return content.decode("utf-16", errors="replace").encode()
    return content.removeprefix(codecs.BOM_UTF8)

"""The config files: ours, with those of the user's `--config-dir` folders laid over them, composed by Hydra."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import interpolations
from runner.config.hydra_source import ConfigFiles
from runner.errors import UsageError, choose_from

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED_CONFIG_DIR = (
    _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
)  # a wheel; a checkout
_GROUPS = ("sweep", "model", "stack", "launcher", "site")


class ConfigComposer:
    """Finds the config files of each group, and composes them. A later folder's file replaces one of the same name."""

    def __init__(self, config_dirs: Sequence[Path] = ()) -> None:
        self.on_gpus = False  # which value `${by_device:CPU,GPU}` takes
        self.keys_of_sweeps: set[str] = set()  # the settings that the sweeps of the last composition name
        self._files = {"config": SHIPPED_CONFIG_DIR / "config.yaml"}
        for folder in [SHIPPED_CONFIG_DIR, *config_dirs]:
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
        """List the choices of a config group, such as the sweeps."""
        return sorted(key.removeprefix(f"{group}/") for key in self._files if key.startswith(f"{group}/"))

    def path(self, group: str, name: str) -> Path:
        """Return the file of one choice. Raises UsageError if there is none of that name."""
        if f"{group}/{name}" not in self._files:
            raise UsageError(
                f"There is no {group} named '{name}'. {choose_from(name, self.names(group))} "
                f"To add your own, write DIR/{group}/NAME.yaml and pass --config-dir DIR."
            )
        return self._files[f"{group}/{name}"]

    def compose(self, name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
        """Compose a config with Hydra overrides into plain values. Raises UsageError for any fault in the files."""
        files = ConfigFiles(self._files)
        OmegaConf.register_new_resolver("by_device", self._by_device, replace=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*Defaults list is missing `_self_`")
            try:
                config = files.compose(name, overrides)
                interpolations.check(OmegaConf.to_container(config), _origin(files, overrides))
                composed = OmegaConf.to_container(config, resolve=True)
            except RecursionError:
                raise UsageError(
                    f"{_origin(files, overrides)}: a ${{...}} or a `defaults` entry nests too deeply, or refers to "
                    "itself. Write the value out."
                ) from None
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                message = str(error).partition("Config search path:")[0].strip() or str(error.__cause__)
                raise UsageError(
                    f"The config cannot be read: {message:.1000}\nCheck {_origin(files, overrides)}."
                ) from None
        assert isinstance(composed, dict)
        self.keys_of_sweeps = {key for file, keys in files.keys.items() if file.startswith("sweep/") for key in keys}
        return {str(key): value for key, value in composed.items()}

    def _by_device(self, *values: Any) -> Any:
        if len(values) != 2:
            raise ValueError("write two values, as ${by_device:CPU,GPU}")
        on_the_cpu, on_gpus = values
        return on_gpus if self.on_gpus else on_the_cpu


def _origin(files: ConfigFiles, overrides: Sequence[str]) -> str:
    """Where a fault in the composed config can come from: the user's files that were read, and their overrides."""
    paths = [files.paths[key] for key in files.texts]
    places = [str(path) for path in paths if not path.is_relative_to(SHIPPED_CONFIG_DIR)]
    if not places or any(override.startswith(("++", "~")) for override in overrides):
        places.append("the command line")
    return " or ".join(places)

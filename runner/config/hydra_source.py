"""Hands Hydra each config file as it asks for it, checked against the limits. A file that no run uses is never read."""

from __future__ import annotations

import io
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import interpolations, strict_yaml
from runner.config.document import Document, read_within_limit
from runner.errors import UsageError

MOST_INCLUDES = 100
_SCHEME = "qualify"


class ConfigFiles:
    """The files that one composition can use, by keys such as `sweep/hpz`."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = paths
        self.texts: dict[str, str] = {}  # of those read so far
        self.keys: dict[str, set[str]] = {}  # the top-level keys of each of those
        self._includes: dict[str, list[str]] = {}

    def compose(self, name: str, overrides: Sequence[str]) -> DictConfig:
        """Run Hydra's composition over these files."""
        Plugins.instance().register(_Source)
        Plugins.instance().register(_SearchPathPlugin)
        token = _current_files.set(self)
        try:
            with hydra.initialize(config_path=None, version_base="1.3"):
                return hydra.compose(name, list(overrides))
        finally:
            _current_files.reset(token)

    def load(self, key: str) -> DictConfig:
        """Read and parse one file. Raises UsageError if it is invalid or exceeds a limit."""
        path = self.paths[key]
        self.texts[key] = _read_text(path)
        strict_yaml.check_limits(Document(path, self.texts[key]))
        interpolations.check_text(self.texts[key], str(path))
        config = _parse(path, self.texts[key])
        self.keys[key] = set(map(str, config.keys()))
        defaults = OmegaConf.to_container(config).get("defaults")  # type: ignore[union-attr]
        self._includes[key] = list(_included(key, defaults)) if isinstance(defaults, list) else []
        for start in self._includes:
            self._count_includes([start])
        return config

    def _count_includes(self, chain: list[str]) -> int:
        """How many files the last of `chain` takes in, as far as they have been read. Hydra would follow any number."""
        count = 0
        for key in self._includes.get(chain[-1], []):
            if key in chain:
                cycle = " -> ".join([*chain[chain.index(key) :], key])
                raise UsageError(f"{self.paths[key]} includes itself through `defaults` ({cycle}). Remove one entry.")
            count += 1 + self._count_includes([*chain, key])
            if count > MOST_INCLUDES:
                raise UsageError(
                    f"{self.paths[chain[0]]} includes over {MOST_INCLUDES} files through `defaults`, which is the "
                    "limit. Include each file once."
                )
        return count


# Hydra creates its plugins itself, so they cannot be given the files as an argument.
_current_files: ContextVar[ConfigFiles] = ContextVar("config files")


class _SearchPathPlugin(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(_SCHEME, f"{_SCHEME}://")


class _Source(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return _key(config_path) in _current_files.get().paths

    def is_group(self, config_path: str) -> bool:
        return not config_path or bool(self.list(config_path, None))

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        prefix = f"{_key(config_path)}/" if config_path else ""
        below = [key.removeprefix(prefix) for key in _current_files.get().paths if key.startswith(prefix)]
        kinds = {(name.partition("/")[0], ObjectType.GROUP if "/" in name else ObjectType.CONFIG) for name in below}
        return sorted(name for name, kind in kinds if results_filter in (None, kind))

    def load_config(self, config_path: str) -> ConfigResult:
        files = _current_files.get()
        key = _key(config_path)
        config = files.load(key)
        header = self._get_header_dict(files.texts[key][:512])
        return ConfigResult(provider=self.provider, path=f"{_SCHEME}://", config=config, header=header)


def _key(config_path: str) -> str:
    return posixpath.normpath(config_path).removesuffix(".yaml")


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Mend or remove it.")
    try:
        raw = read_within_limit(path)
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({error.strerror}). Mend or remove it.") from None
    except UnicodeDecodeError as error:
        near = error.object[error.start :][:30]
        raise UsageError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None


def _parse(path: Path, text: str) -> DictConfig:
    stream = io.StringIO(text)
    stream.name = str(path)  # for YAML's messages
    try:
        config = OmegaConf.load(stream)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise UsageError(f"{path} cannot be read. Mend its YAML:\n{error!s:.1000}") from None
    except (LookupError, AttributeError, TypeError):  # how PyYAML fails on `!!bool maybe`
        raise UsageError(f"{path} has a value that does not fit its !! tag. Remove the tag.") from None
    except OSError:  # OmegaConf's word for a file that holds a single number
        config = None
    if not isinstance(config, DictConfig):
        raise UsageError(f"{path} holds no keys. Write it as lines of KEY: VALUE.")
    return config


def _included(key: str, defaults: list[Any]) -> Iterator[str]:
    """The keys that a `defaults` list names, as `NAME`, `GROUP: NAME` or `GROUP: [NAME, ...]`."""
    folder = posixpath.dirname(key)
    for entry in defaults:
        names_by_group = entry if isinstance(entry, dict) else {"": entry}
        for group, names in names_by_group.items():
            if str(group).startswith("override "):
                continue
            group_path = str(group).removeprefix("optional ").partition("@")[0]
            for name in names if isinstance(names, list) else [names]:
                if name not in (None, "_self_"):
                    yield _key(posixpath.join(folder, group_path, str(name).partition("@")[0])).lstrip("/")

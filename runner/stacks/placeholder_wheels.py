"""Empty wheels, which make uv's resolver accept a version that no index holds. They are never installed."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path

from packaging.version import InvalidVersion, Version


def write(versions: Mapping[str, str], folder: Path) -> None:
    """Write an empty wheel into `folder` for each package and version. An invalid version is skipped."""
    for name, version in versions.items():
        with contextlib.suppress(InvalidVersion):
            stem = f"{name.replace('-', '_')}-{Version(version)}"
            with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
                metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
                wheel.writestr(f"{stem}.dist-info/METADATA", metadata)

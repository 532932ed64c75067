"""A bundle's `__main__.py`: `python3 BUNDLE ARGUMENTS` is `python -m runner ARGUMENTS` with no network.

On first use it installs the runner into the cache. It imports only the standard library.
"""

from __future__ import annotations

import fcntl
import json
import os
import platform
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path
from typing import NoReturn

FACTS = "bundle.json"
SOURCE = "source"
RUNNER_WHEELS = "runner-wheels"
STACK_WHEELS = "stack-wheels"
CONTENTS = {"__main__.py", FACTS, SOURCE, RUNNER_WHEELS, STACK_WHEELS}
BASE_PYTHON = "QUALIFY_PYTHON"  # stacks/specs.py reads it
_BAD_USAGE = 2


def main() -> None:
    """Replaces this process with the runner. `python3 BUNDLE python ARGUMENTS` runs its interpreter instead."""
    bundle = Path(__file__).resolve().parent
    facts = json.loads((bundle / FACTS).read_text(encoding="utf-8"))
    made_for = f"Python {facts['python']} on {facts['machine']}"
    this_one = f"Python {sys.version_info.major}.{sys.version_info.minor} on {platform.machine()}"
    if this_one != made_for:
        _fail(f"This bundle is for {made_for}, and this is {this_one}. Use that Python, or make another bundle.")

    if lacking := [name for name in facts["left_out"] if not any(metadata.distributions(name=name))]:
        _fail(
            f"This bundle leaves out {', '.join(lacking)}, which {sys.executable} lacks too. Use the Python that "
            "--installed described, or make a bundle for this one."
        )

    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
    python = _environment(bundle, facts["id"], facts["over_installed"], variables)
    variables["PIP_FIND_LINKS"] = (bundle / STACK_WHEELS).as_uri()
    if facts["over_installed"]:
        variables[BASE_PYTHON] = sys.executable
    arguments = sys.argv[1:]
    program = ["-I", "-m", "runner"]  # -I, or a checkout in the working directory would be preferred
    command = arguments[1:] if arguments[:1] == ["python"] else [*program, *arguments]
    os.execve(python, [str(python), *command], variables)


def _environment(bundle: Path, bundle_id: str, over_installed: bool, variables: dict[str, str]) -> Path:
    """Returns the Python of the runner's environment, which is built once for each bundle and interpreter."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qualify"
    cache = Path(os.environ.get("QUALIFY_CACHE") or default).expanduser().absolute()
    folder = cache / "bundles" / f"{bundle_id}{sys.prefix.replace('/', '-')}"[:200]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / ".ready").exists():
                _install(bundle, folder, over_installed, variables)
            (folder / ".ready").touch()
    except OSError as error:
        _fail(f"The runner cannot be installed in {cache} ({error}). Make room there, or set QUALIFY_CACHE.")
    return folder / "bin" / "python"


def _install(bundle: Path, folder: Path, over_installed: bool, variables: dict[str, str]) -> None:
    print("Installing the runner from its bundle", file=sys.stderr)
    venv.create(folder, clear=True, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    wheels = sorted((bundle / RUNNER_WHEELS).glob("*.whl"))
    pip = next((wheel for wheel in wheels if wheel.name.startswith("pip-")), None)
    if pip is None:
        _fail(f"{bundle / RUNNER_WHEELS} lacks pip. Copy the whole bundle again.")
    command = [str(folder / "bin" / "python"), "-I", f"{pip}/pip", "install", "--quiet", "--no-deps", "--no-compile"]
    if subprocess.run([*command, *map(str, wheels)], env=variables).returncode:
        _fail("The bundle's wheels do not install here. Copy it again, or make one with this machine's --platform.")
    shutil.copytree(bundle / SOURCE, packages, dirs_exist_ok=True)
    if over_installed:
        lines = [f"import site; site.addsitedir({path!a})\n" for path in sys.path if path in _site_folders()]
        (packages / "zz-base.pth").write_text("".join(lines), encoding="ascii")


def _site_folders() -> list[str]:
    return [*site.getsitepackages(), site.getusersitepackages()]


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(_BAD_USAGE)


if __name__ == "__main__":
    main()

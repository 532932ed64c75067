"""Small made-up packages, for pip's find-links. uv, git and the environments are real."""

import shutil
import subprocess
import zipfile


def wheel(folder, name, version, *requires, code="", tag="py3-none-any"):
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-{tag}.whl"
    demands = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    files = {
        f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n{code}",
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{demands}",
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{member},,\n" for member in [*files, f"{stem}.dist-info/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(member, text)
    return path


def simple_index(folder, name, version, *tags):
    """The URL of an index with one release. Each of its wheels holds its own tag as `TAG`."""
    (folder / name).mkdir(parents=True)
    files = [wheel(folder / name, name, version, code=f"TAG = {tag!r}", tag=tag).name for tag in tags]
    (folder / name / "index.html").write_text("".join(f'<a href="{file}">{file}</a>' for file in files))
    return folder.as_uri()


BACKEND = """
import pathlib
from package_index import wheel

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    pathlib.Path("left-by-the-build").touch()
    code = pathlib.Path("code.txt").read_text()
    return wheel(pathlib.Path(wheel_directory), "engine", "9.0", "torch", code=code).name
"""


def checkout(folder, code):
    """A git repository of the package `engine`, with a build backend of its own so that it needs no index."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    (folder / "backend.py").write_text(BACKEND)
    shutil.copy(__file__, folder)
    git(folder, "init", "--initial-branch=main")
    commit(folder, code)
    return folder


def commit(folder, code):
    (folder / "code.txt").write_text(code)
    git(folder, "add", ".")
    git(folder, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "change")
    return git(folder, "rev-parse", "HEAD")


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()

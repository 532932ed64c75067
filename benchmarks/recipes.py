"""The recipes of docs/own-job.md, as arguments of the runner. Their scripts are in tests/own_job/."""

from __future__ import annotations

import shlex
import shutil
import zipfile
from pathlib import Path

from benchmarks.harness import OFF_THE_NETWORK

SCRIPTS = Path(__file__).parents[1] / "tests" / "own_job"
ISOLATED = shlex.join(OFF_THE_NETWORK)
_OPTIONS = "--deepspeed zero2.json --output_dir {{output_dir}} --bf16 {{bf16}} --seed {{seed}}"

TRAINER = (
    f"command=python train.py {_OPTIONS} --model {{{{model}}}} "
    "--gradient_accumulation_steps 4 --max_steps {{steps}}",
    "ds_config=zero2.json",
    "matrix.model=tiny-tied",
    "matrix.grad_accum=4",
)
TRL_PINS = ("baseline.trl=1.20.0", "baseline.peft=0.22.0")
TRL_UPGRADE = (
    *("baseline.trl=1.17.1", "baseline.peft=0.22.0", "baseline.transformers=5.26.0", "baseline.deepspeed=0.20.2"),
    *("candidate.trl=1.20.0", "candidate.transformers=5.27.1", "candidate.deepspeed=0.20.3"),
)
TRL = (f"command=python trl_job.py {{{{method}}}} {_OPTIONS}", "ds_config=zero2.json")
ACCELERATE = (
    f"command={ISOLATED} accelerate launch --config_file accelerate.yaml trl_job.py sft "
    "--output_dir {{output_dir}} --bf16 {{bf16}} --seed {{seed}}",
    "ds_config=accelerate.yaml",
)


def llamafactory(folder: Path) -> tuple[str, ...]:
    """Run it in `folder`, which this fills. Its pins leave the version of DeepSpeed open."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("llamafactory.yaml", "make_model.py", "zero2.json"):
        shutil.copy(SCRIPTS / name, folder)
    return (
        f"command=FORCE_TORCHRUN=1 NPROC_PER_NODE={{{{procs_per_node}}}} {ISOLATED} "
        "llamafactory-cli train {{config}}",
        "command.config=llamafactory.yaml",
        "command.prepare=test -d model || python make_model.py model",
        "ds_config=zero2.json",
        *("baseline.llamafactory=0.9.5", "baseline.transformers=5.6.0", "baseline.accelerate=1.11.0"),
        "baseline.torch=2.13.0",
        # It demands both, and trains text without them. Their wheels for this torch need CUDA.
        f"baseline.torchaudio={_empty_wheel(folder, 'torchaudio', '2.11.0', is_importable=True)}",
        f"baseline.torchvision={_empty_wheel(folder, 'torchvision', '0.28.0', is_importable=False)}",
    )


def _empty_wheel(folder: Path, name: str, version: str, is_importable: bool) -> Path:
    info = f"{name}-{version}.dist-info"
    files = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    if is_importable:
        files[f"{name}/__init__.py"] = ""
    path = folder.absolute() / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(zipfile.ZipInfo(file), text)  # without today's date, so that the stack is built once
    return path

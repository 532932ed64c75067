"""The first task on every stack: records what it runs on."""

from __future__ import annotations

import hashlib
import os
import platform
import re
from typing import Any

from .. import devices, imports
from ..context import Context

# A rank inherits its user's shell, where these could change a result.
_SWITCHES = re.compile(
    r"(ACCELERATE|ATEN|CUBLAS|CUDA|CUDNN|DEEPSPEED|DNNL|DS|FSDP|GLOO|LD|MKL|NCCL|NVIDIA_TF32|OMP|ONEDNN|PYTORCH|TORCH"
    r"|TRANSFORMERS|USE)_"
)
_OF_THIS_JOB = ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG_FILE")


def run(context: Context, spec: dict[str, Any]) -> None:
    """Records the Python, the hardware, the GPU libraries and the installed modules."""
    switches = sorted(
        (name, value) for name, value in os.environ.items() if _SWITCHES.match(name) and name not in _OF_THIS_JOB
    )
    context.recorder.write(
        "facts",
        python=platform.python_version(),
        hardware=devices.hardware(context.device),
        libraries=devices.libraries(context.device),
        switches=hashlib.sha256(repr(switches).encode(errors="replace")).hexdigest()[:16],
        modules=imports.modules_by_package(),
        **devices.describe(context.device),
    )

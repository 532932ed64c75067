"""The first task on every stack: records what it runs on."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import re
from typing import Any

from .. import devices, imports
from ..compat import config_schema
from ..context import Context
from ..reach import function_index

# A rank inherits its user's shell, where these could change a result.
_SWITCHES = re.compile(
    r"(ACCELERATE|ATEN|CUBLAS|CUDA|CUDNN|DEEPSPEED|DNNL|DS|FSDP|GLOO|LD|MKL|NCCL|NVIDIA_TF32|OMP|ONEDNN|PYTORCH|TORCH"
    r"|TRANSFORMERS|USE)_"
)
_OF_THIS_JOB = ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG_FILE")


def run(context: Context, spec: dict[str, Any]) -> None:
    """Records the Python, the hardware, the GPU libraries and the installed modules.

    If the spec asks, it also lists the libraries' functions and the keys of DeepSpeed's config.
    """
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
        host_memory_bytes=devices.describe("cpu")["memory_bytes"],
        **devices.describe(context.device),
    )
    if spec.get("lists_functions"):
        context.recorder.write("facts", functions=function_index.as_json())
    if spec.get("lists_config_keys"):
        with contextlib.suppress(Exception):  # only for the report. A DeepSpeed that is broken shows in the cells
            context.recorder.write("facts", config_schema=config_schema.read())

"""Our changes to the libraries' behaviour. Each is recorded, and shown in the report."""

from __future__ import annotations

import fcntl
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import IO, Any

NO_RECORDER = "Outside timed runs torch's flight recorder is off, since its filling would read as a leak."
ONE_GLOO_THREAD = "Outside timed runs each gloo group has one worker thread, since two can corrupt the heap."
BATCH_SCHEDULING = "Outside timed runs, ranks on the CPU are scheduled as batch work, under which gloo waits less."
FSDP_ON_THE_CPU = "accelerate is made to use FSDP on the CPU, which it offers only on GPUs."
TORCH_ADAM_OFFLOADED = "With loop=offloaded_states, DeepSpeed is made to offload the state of torch's Adam as its own."
NO_TF32 = "TF32 is off, even in an image that turns it on, unless a library or site.env or a stack's env asks for it."
NO_HUB_KERNELS = (
    "transformers' hub kernels are off, since no lock pins them. To test them, set baseline.env.USE_HUB_KERNELS=YES."
)


def apply(device: str) -> list[str]:
    """Imports the libraries, and returns a sentence for each change made."""
    import_module("deepspeed")
    import_module("transformers").utils.logging.disable_progress_bar()
    made = []
    backend: Any = sys.modules.get("deepspeed.comm.torch")
    if device == "cpu" and hasattr(backend, "build_shm_op"):
        backend.build_shm_op = lambda: None
        made.append("DeepSpeed's shared-memory all-reduce op is not built, so gloo carries every collective.")
    extensions: Any = import_module("torch.utils.cpp_extension")
    if hasattr(extensions, "FileBaton"):
        extensions.FileBaton = _BuildLock
        made.append("torch locks the build of an op with flock, so that a killed build leaves no lock behind.")
    return made


def allow_fp16_on_the_cpu() -> list[str]:
    """DeepSpeed refuses fp16 on a CPU that has no instructions for it, where torch computes it all the same."""
    accelerator = import_module("deepspeed.accelerator").get_accelerator()
    if accelerator.is_fp16_supported():
        return []
    dtypes = [*accelerator.supported_dtypes(), import_module("torch").float16]
    accelerator.is_fp16_supported = lambda: True
    accelerator.supported_dtypes = lambda: dtypes
    return ["DeepSpeed is made to accept fp16 on this CPU, which has no instructions for it."]


def allow_fsdp_on_the_cpu() -> None:
    """accelerate turns FSDP on only where it has found GPUs. So it is told that it has, while it decides."""
    state = import_module("accelerate.state")
    kinds = state.DistributedType
    construct = state.AcceleratorState.__init__

    def as_on_gpus(accelerator_state: Any, *arguments: Any, **named: Any) -> None:
        shared = state.PartialState._shared_state
        if named.get("fsdp_plugin") and shared.get("distributed_type") == kinds.MULTI_CPU:
            shared["distributed_type"] = kinds.MULTI_GPU
            shared["device"] = import_module("torch").device("cpu")  # FSDP refuses cpu:0
        construct(accelerator_state, *arguments, **named)

    state.AcceleratorState.__init__ = as_on_gpus


def disable_flight_recorder() -> None:
    """Turns torch's record of collectives off, unless the user has set its size. Call it before any process group."""
    sizes = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    if not any(name in os.environ for name in sizes):
        os.environ.update(dict.fromkeys(sizes, "0"))


def schedule_as_batch_work() -> list[str]:
    """Keeps gloo's threads from preempting the rank as they wake. Threads inherit it, so call it before any starts."""
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:  # as in a sandbox
        return []
    return [BATCH_SCHEDULING]


def use_one_gloo_thread() -> None:
    """Gives each gloo group one worker thread, unless its caller gives options. Call it before any process group.

    Each of a group's threads stores the name of the collective it has finished in one string, with no lock. Two that
    store a long name at once free the old one twice. DTensor's gathers have such a name, ALLGATHER_COALESCED.
    """
    gloo = import_module("torch.distributed").ProcessGroupGloo
    construct = gloo.__init__

    def with_one_thread(group: Any, *arguments: Any, **named: Any) -> None:
        if "timeout" not in named:  # torch's own calls name it, and a call with options cannot
            construct(group, *arguments, **named)
            return
        options = gloo._Options()
        options._devices = _gloo_devices(gloo)
        options._threads = 1
        options._timeout = named.pop("timeout")
        if "enable_reconfigure" in named:  # since torch 2.14
            options.enable_reconfigure = named.pop("enable_reconfigure")
        construct(group, *arguments, options=options, **named)

    # torch has no setting for this, and drops the options given to init_process_group where the backend is gloo.
    gloo.__init__ = with_one_thread


def _gloo_devices(gloo: Any) -> list[Any]:
    """Those that torch picks when it is given no options."""
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if len(interfaces) > 1:
        return [gloo.create_device(interface=name) for name in interfaces.split(",")]
    return [gloo.create_default_device()]


class _BuildLock:
    """Stands in for torch's FileBaton, which waits for ever for a file that a killed process did not remove."""

    _file: IO[str]

    def __init__(self, path: str, *_: Any, **__: Any) -> None:
        self._path = Path(f"{path}.flock")

    def try_acquire(self) -> bool:
        """Waits, and then builds, which is quick where the last holder finished."""
        self._file = self._path.open("a")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        self._file.close()

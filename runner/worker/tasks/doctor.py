"""What `doctor` asks of every rank: a device, and an all-reduce with all the others."""

from __future__ import annotations

import socket
from typing import Any

import torch
import torch.distributed

from .. import devices, network
from ..compat import patches
from ..context import Context
from ..errors import UnusableError

_ELEMENTS = 1 << 20  # enough to take the network's path for large messages


def run(context: Context, spec: dict[str, Any]) -> None:
    """Checks the imports, the device and an all-reduce in turn, and records how far it got."""
    recorder = context.recorder
    with recorder.doing("importing the stack"):
        patches.apply(context.device)
    with recorder.doing("using its device"):
        tensor = torch.full((_ELEMENTS,), context.rank + 1.0, device=context.device)
        recorder.write("facts", **devices.describe(context.device), **network.describe())
    with recorder.doing("running an all-reduce"):
        torch.distributed.init_process_group(context.placement.backend)
        torch.distributed.all_reduce(tensor)
        expected = context.world_size * (context.world_size + 1) / 2
        if not bool((tensor == expected).all()):
            raise UnusableError(f"the all-reduce did not give {expected:g} in every element.")
        hosts = [""] * context.world_size
        transports = [""] * context.world_size
        torch.distributed.all_gather_object(hosts, socket.gethostname())
        torch.distributed.all_gather_object(transports, network.transport(context.device) or "unknown")
    recorder.write("facts", hosts=list(dict.fromkeys(hosts)), backend=context.placement.backend)
    recorder.write("facts", transports=sorted(set(transports)))

"""Writes the user's accelerate config for one node of a cell."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...protocol.files import write_atomically


def write(config: dict[str, Any], values: Mapping[str, str]) -> None:
    """Adds where the ranks run. It is written as JSON, which is YAML too, since the worker has no YAML library."""
    config = config | {
        "num_processes": int(values["world_size"]),
        "num_machines": int(values["nodes"]),
        "machine_rank": int(values["node_rank"]),
        "main_process_ip": values["master_addr"],
        "main_process_port": int(values["master_port"]),
        "rdzv_backend": "static",
        "same_network": True,
    }
    deepspeed = dict(config.get("deepspeed_config") or {})
    if deepspeed:
        deepspeed["deepspeed_multinode_launcher"] = "standard"  # the others start every node from one, over ssh
        if "deepspeed_config_file" in deepspeed:
            deepspeed["deepspeed_config_file"] = values["ds_config"]
        config["deepspeed_config"] = deepspeed
    write_atomically(Path(values["accelerate_config"]), json.dumps(config, indent=1))

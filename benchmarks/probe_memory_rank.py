"""Runs inside a stack for benchmarks/probe_memory.py, and prints its figures as JSON."""

from __future__ import annotations

import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from runner.protocol.placement import Placement
from runner.protocol.records import Recorder
from runner.worker import host_memory
from runner.worker.compat import patches
from runner.worker.context import Context
from runner.worker.probes.base import ProbeConfig
from runner.worker.recording.probe_runner import ProbeRunner
from runner.worker.state.deepspeed_reader import DeepSpeedReader


def peak_of(call: Callable[[], Any], device: str) -> int:
    """The most memory that the call adds on the device."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident size
    before = host_memory.resident().current
    call()
    return host_memory.resident().peak - before


def build_engine(placement: Placement, width: int, vocabulary: int) -> Any:
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    patches.apply(placement.device)
    deepspeed.init_distributed(placement.backend)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=8))
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 20_000_000},
    }
    return deepspeed.initialize(model=model, config=config, optimizer=torch.optim.AdamW(model.parameters()))[0]


def main(scratch: Path, device: str, width: int, vocabulary: int) -> None:
    placement = Placement(device)
    engine = build_engine(placement, width, vocabulary)
    recorder = Recorder(scratch / "records", os.open(os.devnull, os.O_WRONLY))
    probes = ProbeRunner(Context(0, 0, 1, placement, 1, scratch, recorder), ProbeConfig(last_step=1))
    state = DeepSpeedReader(engine, device)
    largest = max((parameter for _, parameter in state.parameters()), key=lambda parameter: parameter.ds_numel)

    gc.collect()
    before_loading = host_memory.in_use()
    peaks = [peak_of(lambda: probes.loaded(state, 1), device)]
    kept = host_memory.in_use() - before_loading
    tokens = torch.arange(16, device=device).view(1, -1)
    loss = engine(input_ids=tokens, labels=tokens).loss
    engine.backward(loss)
    reading_a_gradient = peak_of(lambda: state.gradient(largest), device)
    peaks.append(peak_of(probes.before_update, device))
    engine.step()
    peaks.append(peak_of(lambda: probes.step_ends(1, loss.item(), None), device))
    peaks.append(peak_of(probes.finished, device))
    if "probe_failed" in (scratch / "records").read_text():
        raise SystemExit("A probe failed, so its memory was not measured.")

    reading_weights = peak_of(lambda: (state.master(largest), state.live(largest)), device)
    figures = {
        "parameters": sum(parameter.ds_numel for _, parameter in state.parameters()),
        "largest": 4 * largest.ds_numel,
        "reading": max(reading_weights, reading_a_gradient),
        "peak": max(peaks),
        "kept": kept,
    }
    print(json.dumps(figures))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

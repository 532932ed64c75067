"""The sizes that transformers gives for "auto" in a DeepSpeed config. Both sides import this module."""

from __future__ import annotations


def of(hidden_size: int) -> dict[str, int]:
    return {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size * hidden_size),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }

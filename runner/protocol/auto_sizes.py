"""The sizes that transformers gives for "auto" in a DeepSpeed config."""

from __future__ import annotations


def of(hidden_size: int) -> dict[str, int]:
    """By key of `zero_optimization`, the size for a model of that width."""
    return {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size * hidden_size),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }

"""The rules for loading a model that the worker and the reproducer's script must share, to train the same model."""

from __future__ import annotations

import re

# The keys of a model's config whose float values add randomness. They are set to 0, since ranks that split a batch
# in different ways would draw different random numbers.
DROPOUT_KEYS = re.compile(r"dropout|pdrop|layer_?drop|jitter|drop_(path|rate)|^mask_(time|feature)_prob$")

# The class of a block's `experts`. If their weights are in modules within it, the block calls those one by one.
HOLDS_EXPERTS = re.compile("ModuleList|ModuleDict|Experts")

# Each ends the name of a column whose rows are not stacked to make a batch, but concatenated: along their first axis,
# or along their last.
JOINED = "+"
SIDE_BY_SIDE = "|"

# The first release of transformers whose `from_pretrained` and `from_config` take `dtype` in place of `torch_dtype`.
DTYPE_ARGUMENT_SINCE = (4, 56)


def attention(asked: str, has_sdpa: bool) -> str | None:
    """Returns `attn_implementation` for a value of `matrix.attention`. With None, each part takes its default."""
    if asked == "sdpa" and not has_sdpa:
        return None
    return "flash_attention_2" if asked == "flash" else asked


def dtype_argument_name(transformers_version: str) -> str:
    """Returns the name under which this version of transformers takes a model's dtype."""
    release = tuple(int(part) for part in transformers_version.split(".")[:2])
    return "dtype" if release >= DTYPE_ARGUMENT_SINCE else "torch_dtype"

"""A tensor of any size as a few numbers: its norm, and projections on fixed random directions.

The projections are linear, and the mean square of each is the tensor's squared norm. So the RMS difference of two
fingerprints estimates the norm of the difference of two tensors that never met.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from typing import Any

import torch

PROJECTIONS = 16
_BLOCK = 4096
_BLOCKS_AT_ONCE = 4096  # bounds the fp64 copy of a large tensor to 128 MiB


def fingerprint(tensor: Any) -> list[float]:
    """The tensor's norm, and then its projections.

    Each direction is a pattern of signs, repeated block by block with a random sign for each block.
    """
    flat = tensor.detach().reshape(-1)
    total = torch.zeros(1 + PROJECTIONS, dtype=torch.float64, device=flat.device)
    for index, piece in enumerate(flat.split(_BLOCK * _BLOCKS_AT_ONCE)):
        blocks = torch.nn.functional.pad(piece.double(), (0, -piece.numel() % _BLOCK)).view(-1, _BLOCK)
        total[0] += blocks.square().sum()
        across = _signs(f"across {index}", flat.device)[: len(blocks)]
        total[1:] += ((blocks @ _signs("within", flat.device)) * across).sum(0)
    total[0] = total[0].sqrt()
    return list(total.tolist())


def checksum(tensor: Any) -> int:
    """A number that is equal for bitwise equal tensors."""
    return zlib.crc32(tensor.detach().contiguous().reshape(-1).view(torch.uint8).cpu().numpy().data)


@functools.lru_cache(maxsize=64)
def _signs(seed: str, device: Any) -> Any:
    # From a hash, since torch's generators differ between versions and devices.
    noise = bytearray(hashlib.shake_128(seed.encode()).digest(_BLOCK * PROJECTIONS))
    bits = torch.frombuffer(noise, dtype=torch.uint8) & 1
    return (bits.double() * 2 - 1).view(_BLOCK, PROJECTIONS).to(device)

"""A tensor of any size as a few numbers. Each function works on one chunk of it at a time.

A fingerprint is the norm, and projections on fixed random directions. The projections are linear, and the mean square
of each is the tensor's squared norm. So the RMS difference of two fingerprints estimates the norm of the difference of
two tensors that never met.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import torch

from ...protocol.measures import SKETCH_ELEMENTS

PROJECTIONS = 16
_BLOCK = 4096
_BLOCKS_IN_A_CHUNK = 512  # 16 MiB in fp64
_CHUNK = _BLOCK * _BLOCKS_IN_A_CHUNK
_CHUNKS_TO_A_SEED = _BLOCK // _BLOCKS_IN_A_CHUNK


def chunks(tensor: Any) -> tuple[Any, ...]:
    """Flat views of the tensor, each small enough to copy."""
    return tuple(tensor.detach().reshape(-1).split(_CHUNK))


def fingerprint(tensor: Any, of_each_element: Callable[[Any], Any] = lambda chunk: chunk) -> list[float]:
    """The tensor's norm, and then its projections. They are of its elements after `of_each_element`.

    Each direction is a pattern of signs, repeated block by block with a random sign for each block.
    """
    total = torch.zeros(1 + PROJECTIONS, dtype=torch.float64, device=tensor.device)
    for index, chunk in enumerate(chunks(tensor)):
        blocks = _as_rows(of_each_element(chunk.double()), _BLOCK)
        total[0] += blocks.square().sum()
        across = _signs_of_chunk(index, tensor.device)[: len(blocks)]
        total[1:] += ((blocks @ _signs("within", tensor.device)) * across).sum(0)
    total[0] = total[0].sqrt()
    return list(total.tolist())


def sketch(tensor: Any) -> Any:
    """A short vector on the host, from which the norm of a later change to the tensor can be told.

    It is the sum of the tensor's pieces, each with a random sign. So the distance between two sketches is that between
    the tensors: exactly for a tensor of one piece, and within about 1% for a larger one.
    """
    total = torch.zeros(SKETCH_ELEMENTS, dtype=torch.float64, device=tensor.device)
    for index, chunk in enumerate(chunks(tensor)):
        pieces = _as_rows(chunk.double(), SKETCH_ELEMENTS)
        of_chunk = _signs_of_chunk(index, tensor.device)[: len(pieces), 0] @ pieces
        total += of_chunk.roll(index * _CHUNK % SKETCH_ELEMENTS)  # or each chunk's columns would fall on the first's
    return total[: tensor.numel()].to("cpu", copy=True)


def squared_norm(tensor: Any) -> float:
    """The sum of the squares of its elements, in fp64."""
    return float(sum(chunk.double().square().sum() for chunk in chunks(tensor)))


def checksum(tensor: Any, *dtypes: Any) -> int:
    """A number that is equal for tensors that are bitwise equal, once converted to each of `dtypes` in turn."""
    total = 0
    for chunk in chunks(tensor):
        for dtype in dtypes:
            chunk = chunk.to(dtype)
        total = zlib.crc32(chunk.contiguous().view(torch.uint8).cpu().numpy().data, total)
    return total


def _as_rows(flat: Any, width: int) -> Any:
    return torch.nn.functional.pad(flat, (0, -flat.numel() % width)).view(-1, width)


def _signs_of_chunk(index: int, device: Any) -> Any:
    seed, place = divmod(index, _CHUNKS_TO_A_SEED)
    return _signs(f"across {seed}", device)[place * _BLOCKS_IN_A_CHUNK :]


@functools.lru_cache(maxsize=16)
def _signs(seed: str, device: Any) -> Any:
    # From a hash, since torch's generators differ between versions and devices.
    noise = bytearray(hashlib.shake_128(seed.encode()).digest(_BLOCK * PROJECTIONS))
    bits = torch.frombuffer(noise, dtype=torch.uint8) & 1
    return (bits.double() * 2 - 1).view(_BLOCK, PROJECTIONS).to(device)

"""Gives simulated launches their memory: the tensors' own, or a sandbox over it."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from tilelang_mfma.sim.memory import Bytes
from tilelang_mfma.sim.overlay import Fetch, Overlaid, Overlay

from .devices import byte_view, bytes_of, span_of

SANDBOX_DEVICES = "cpu", "cuda", "meta"
_PAST_REAL_ADDRESSES = 1 << 48
_ALIGNMENT = 256
_GOLDEN = np.uint32(0x9E3779B1)


class InPlace:
    """Launches read and write the memory of CPU tensors."""

    def of(self, tensor: torch.Tensor) -> np.ndarray:
        return byte_view(tensor)

    def filled(self, size: int, byte: int) -> np.ndarray:
        return np.full(size, byte, np.uint8)


class Sandbox:
    """Launches see each other's writes, but no tensor does. Only what they touch costs anything.

    A tensor may be on a GPU. One on the meta device holds zeros, unless `snapshot` made it.
    With `noise`, it holds small numbers that differ from place to place.
    """

    def __init__(self, noise: bool = False) -> None:
        self._overlay, self._free, self._noise = Overlay(), _PAST_REAL_ADDRESSES, noise
        self._originals: dict[torch.UntypedStorage, torch.Tensor] = {}

    def of(self, tensor: torch.Tensor) -> Bytes:
        size = span_of(tensor)
        if not tensor.is_meta:
            return Overlaid(self._overlay, tensor.data_ptr(), size, _fetcher(tensor))
        if (original := self._originals.get(tensor.untyped_storage())) is not None:
            return self._apart(size, _fetcher(original))
        return self._apart(size, _noise) if self._noise else self.filled(size, 0)

    def filled(self, size: int, byte: int) -> Bytes:
        return self._apart(size, lambda at, width: np.full((*at.shape, width), byte, np.uint8))

    def snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stands for a copy of the tensor, which no write to the tensor reaches."""
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        self._originals[copy.untyped_storage()] = tensor
        return copy

    def _apart(self, size: int, fetch: Fetch) -> Bytes:
        """Makes memory that overlaps no other."""
        address = self._free
        self._free += (size // _ALIGNMENT + 1) * _ALIGNMENT
        return Overlaid(self._overlay, address, size, fetch)


Memory = InPlace | Sandbox


def _fetcher(tensor: torch.Tensor) -> Fetch:
    if tensor.is_cpu or not tensor.numel():
        return Bytes(byte_view(tensor)).read
    return partial(_gather, bytes_of(tensor))


def _noise(offsets: np.ndarray, width: int) -> np.ndarray:
    """Hashes each offset to a byte from 0x38 to 0x3F: in any float format, a number below 2."""
    mixed = (offsets[..., None] + np.arange(width)).astype(np.uint32) * _GOLDEN
    return (0x38 | (mixed ^ mixed >> 15) * _GOLDEN >> 29).astype(np.uint8)


def _gather(memory: torch.Tensor, offsets: np.ndarray, width: int) -> np.ndarray:
    indices = torch.from_numpy(offsets[..., None] + np.arange(width))
    return memory[indices.to(memory.device)].cpu().numpy()

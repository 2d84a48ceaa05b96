"""The rows for kernels that models use. Their TileLang side, and so the tile, is the example's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from triton import cdiv

from benchmarks import triton_models
from benchmarks.rows import Row, integers
from benchmarks.triton_compiler import TritonCall
from examples import decode_gemm, flash_attention, kkt, w4a16
from tilelang_mfma.arch import WAVE

_DTYPES = {"f16": "float16", "bf16": "bfloat16"}


def _defaults(example: Callable[..., Any]) -> SimpleNamespace:
    parameters = inspect.signature(example).parameters
    return SimpleNamespace(**{name: each.default for name, each in parameters.items()})


def _tile_keywords(tile: SimpleNamespace) -> dict[str, int]:
    blocks = {name.upper(): size for name, size in vars(tile).items() if name.startswith("block_")}
    return {**blocks, "num_warps": tile.threads // WAVE}


@dataclass(frozen=True)
class Attention(Row):
    dim: int

    tolerance = 2e-3
    tile = _defaults(flash_attention.flash_attention)

    @property
    def name(self) -> str:
        return f"{self.arch}/attention-{self.dim}"

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (5 * self.tile.block_N + 7, 1, self.dim) if small else (4096, 32, self.dim)

    @property
    def workgroup_macs(self) -> int:
        return 2 * self.tile.block_M * self.shape(small=False)[0] * self.dim

    def arguments(self, small: bool) -> list[Any]:
        shape = self.shape(small)
        q, k, v, out = (torch.randn(shape).half() for _ in range(4))
        return [q, k, v, torch.tensor([0, shape[0]], dtype=torch.int32), shape[0], out]

    def reference(self, *inputs: Any) -> torch.Tensor:
        q, k, v, starts, _ = inputs
        return flash_attention.reference(q, k, v, starts.tolist(), causal=False)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        _, heads, dim = self.shape(small)
        return flash_attention.flash_attention(heads, heads, dim, False, num_stages=num_stages)

    def triton_call(self, *arguments: Any) -> TritonCall:
        q, k, v, starts, longest, out = arguments
        heads, scale = q.shape[1], math.log2(math.e) / math.sqrt(self.dim)
        grid = (cdiv(longest, self.tile.block_M), heads, len(starts) - 1)
        args = (q, k, v, starts, out, heads, self.dim, scale)
        return TritonCall(triton_models.attention, grid, args, _tile_keywords(self.tile))


@dataclass(frozen=True)
class W4A16(Row):
    type: str

    tile = _defaults(w4a16.w4a16)

    @property
    def name(self) -> str:
        return f"{self.arch}/w4a16-{self.type}"

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (self.tile.block_M, self.tile.block_N, 5 * self.tile.group) if small else (4096,) * 3

    @property
    def workgroup_macs(self) -> int:
        return self.tile.block_M * self.tile.block_N * self.shape(small=False)[2]

    def arguments(self, small: bool) -> list[Any]:
        m, n, k = self.shape(small)
        dtype, groups = getattr(torch, _DTYPES[self.type]), (k // self.tile.group, n)
        return [
            integers((m, k), dtype, -3, 3),
            torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32),
            integers(groups, torch.uint8, 0, 15),
            integers(groups, dtype, 1, 4) / 4,
            torch.zeros(m, n, dtype=dtype),
        ]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return w4a16.reference(*inputs)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return w4a16.w4a16(*self.shape(small), _DTYPES[self.type], num_stages=num_stages)

    def triton_call(self, *arguments: Any) -> TritonCall:
        (m, k), n = arguments[0].shape, len(arguments[1])
        grid = (n // self.tile.block_N, m // self.tile.block_M)
        args = (*arguments, n, k, self.tile.group)
        return TritonCall(triton_models.w4a16, grid, args, _tile_keywords(self.tile))


@dataclass(frozen=True)
class Kkt(Row):
    whole = True
    tolerance = 1e-5
    tile = _defaults(kkt.kkt)
    key_size = 128

    @property
    def name(self) -> str:
        return f"{self.arch}/kkt"

    def shape(self, small: bool) -> tuple[int, int, int]:
        """Tokens, key heads and value heads."""
        return (self.tile.BT + 9, 1, 2) if small else (16384, 16, 32)

    @property
    def workgroup_macs(self) -> int:
        return self.tile.BT**2 * self.key_size

    def arguments(self, small: bool) -> list[Any]:
        tokens, heads, value_heads = self.shape(small)
        each = (1, tokens, value_heads)
        return [
            integers((1, tokens, heads, self.key_size), torch.bfloat16, -3, 3),
            torch.rand(each).bfloat16(),
            -torch.rand(each).cumsum(dim=1) / 8,
            torch.tensor(kkt.spans_of([0, tokens], self.tile.BT), dtype=torch.int32),
            torch.zeros(*each, self.tile.BT),
        ]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return kkt.reference(*inputs[:3], BT=self.tile.BT)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return kkt.kkt(*self.shape(small)[1:], self.key_size, varlen=True, num_stages=num_stages)

    def triton_call(self, *arguments: Any) -> TritonCall:
        keys, beta, _, spans, _ = arguments
        sizes = (keys.shape[2], beta.shape[2], self.key_size, self.tile.BT, self.tile.BK)
        grid = (len(spans), beta.shape[2])
        return TritonCall(triton_models.kkt, grid, (*arguments, *sizes), _tile_keywords(self.tile))


@dataclass(frozen=True)
class Decode(Row):
    tile = _defaults(decode_gemm.decode_gemm)
    num_stages = tile.num_stages

    @property
    def name(self) -> str:
        return f"{self.arch}/decode"

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (16, self.tile.block_N, 7 * self.tile.block_K) if small else (16, 8192, 8192)

    @property
    def workgroup_macs(self) -> int:
        m, _, k = self.shape(small=False)
        return m * self.tile.block_N * k

    def arguments(self, small: bool) -> list[Any]:
        m, n, k = self.shape(small)
        return [integers(shape, torch.float16, -3, 3) for shape in ((m, k), (n, k), (m, n))]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return decode_gemm.reference(*inputs)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return decode_gemm.decode_gemm(*self.shape(small), num_stages=num_stages)

    def triton_call(self, *arguments: Any) -> TritonCall:
        (m, k), n = arguments[0].shape, len(arguments[1])
        grid, args = (n // self.tile.block_N,), (*arguments, m, n, k)
        return TritonCall(triton_models.decode, grid, args, _tile_keywords(self.tile))

    def torch_call(self, *arguments: Any) -> Callable[[], object]:
        a, w, c = arguments
        return lambda: torch.matmul(a, w.T, out=c)


def model_rows(arch: str) -> Iterator[Row]:
    yield from (Attention(arch, dim) for dim in (64, 128))
    yield Kkt(arch)
    yield from (W4A16(arch, name) for name in _DTYPES)
    yield Decode(arch)

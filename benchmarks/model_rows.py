"""The rows for kernels that models use. Kernels and tiles are from the examples and workloads."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton import cdiv

from benchmarks import aiter, triton_gemms, triton_models
from benchmarks.gemm_rows import PRESHUFFLED, mxfp4_arguments, mxfp4_product
from benchmarks.rows import AiterKernel, OperatorCall, Row, integers
from benchmarks.triton_compiler import TritonCall
from benchmarks.workloads import decode_gemm, mla_decode, w4a16
from examples import flash_attention, kkt, mxfp4
from tilelang_mfma import ops
from tilelang_mfma.arch import WAVE
from tilelang_mfma.ops.kernels.kkt import chunk_kkt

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
    type: str = "f16"
    causal: bool = False

    tile = _defaults(flash_attention.flash_attention)

    @property
    def name(self) -> str:
        variant = ("" if self.type == "f16" else f"-{self.type}") + "-causal" * self.causal
        return f"{self.arch}/attention-{self.dim}{variant}"

    @property
    def tolerance(self) -> float:
        return 2 * torch.finfo(getattr(torch, _DTYPES[self.type])).eps

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (5 * self.tile.block_N + 7, 1, self.dim) if small else (4096, 32, self.dim)

    @property
    def workgroup_macs(self) -> int:
        return 2 * self.tile.block_M * self.shape(small=False)[0] * self.dim

    @property
    def judged_workgroups(self) -> Sequence[int]:
        """Under a causal mask only the last block of queries sees every key. It may start first."""
        return (0, self.shape(small=False)[0] // self.tile.block_M - 1)[: 1 + self.causal]

    @property
    def aiter(self) -> AiterKernel | None:
        tokens, heads, dim = self.shape(small=False)
        if (dim, self.type) != (128, "bf16"):
            return None
        call = partial(aiter.attention, self.arch, 1, heads, heads, tokens, tokens, self.causal)
        paired = ", and takes an early block and a late one" * self.causal
        return AiterKernel(call, f"A workgroup has 256 queries on 8 waves{paired}")

    @property
    def operator(self) -> Callable[[], OperatorCall]:
        call = partial(ops.attention, is_causal=self.causal)
        return lambda: (call, [x.transpose(0, 1)[None] for x in self.arguments(small=False)[:3]])

    def arguments(self, small: bool) -> list[Any]:
        shape, dtype = self.shape(small), getattr(torch, _DTYPES[self.type])
        q, k, v, out = (torch.randn(shape).to(dtype) for _ in range(4))
        return [q, k, v, torch.tensor([0, shape[0]], dtype=torch.int32), shape[0], out]

    def reference(self, *inputs: Any) -> torch.Tensor:
        q, k, v, starts, _ = inputs
        return flash_attention.reference(q, k, v, starts.tolist(), self.causal)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        _, heads, dim = self.shape(small)
        return flash_attention.flash_attention(
            heads, heads, dim, self.causal, _DTYPES[self.type], num_stages=num_stages
        )

    def triton_call(self, *arguments: Any) -> TritonCall:
        q, k, v, starts, longest, out = arguments
        heads, scale = q.shape[1], math.log2(math.e) / math.sqrt(self.dim)
        grid = (cdiv(longest, self.tile.block_M), heads, len(starts) - 1)
        args = (q, k, v, starts, out, heads, self.dim, scale, self.causal)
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
    tile = _defaults(chunk_kkt)
    key_size = 128

    @property
    def name(self) -> str:
        return f"{self.arch}/kkt"

    def shape(self, small: bool) -> tuple[int, int, int]:
        """Tokens, key heads and value heads."""
        return (self.tile.chunk + 9, 1, 2) if small else (16384, 16, 32)

    @property
    def workgroup_macs(self) -> int:
        return self.tile.chunk**2 * self.key_size

    def arguments(self, small: bool) -> list[Any]:
        tokens, heads, value_heads = self.shape(small)
        each = (1, tokens, value_heads)
        return [
            integers((1, tokens, heads, self.key_size), torch.bfloat16, -3, 3),
            torch.rand(each).bfloat16(),
            -torch.rand(each).cumsum(dim=1) / 8,
            torch.tensor([0, tokens], dtype=torch.int32),
            torch.zeros(*each, self.tile.chunk),
        ]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return kkt.reference(*inputs[:3], BT=self.tile.chunk)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return chunk_kkt(
            *self.shape(small)[1:], self.key_size, is_packed=True, num_stages=num_stages
        )

    def triton_call(self, *arguments: Any) -> TritonCall:
        keys, beta, g, starts, a = arguments
        spans = starts.new_tensor(kkt.spans_of(starts.tolist(), self.tile.chunk))
        sizes = (keys.shape[2], beta.shape[2], self.key_size, self.tile.chunk, self.tile.depth)
        grid, args = (len(spans), beta.shape[2]), (keys, beta, g, spans, a, *sizes)
        return TritonCall(triton_models.kkt, grid, args, {"num_warps": 4})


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

    @property
    def aiter(self) -> AiterKernel:
        return AiterKernel(
            partial(aiter.decode_gemm, self.arch, *self.shape(small=False)),
            "bf16 in and f32 out, not f16; K is split, and clearing the output is not counted",
        )

    @property
    def operator(self) -> Callable[[], OperatorCall]:
        return lambda: (ops.linear, self.arguments(small=False)[:2])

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


@dataclass(frozen=True)
class Mxfp4(Row):
    """Shapes that AITER has tuned."""

    rows: int

    tile = SimpleNamespace(**vars(_defaults(mxfp4.mxfp4)), threads=256)

    @property
    def name(self) -> str:
        return f"{self.arch}/mxfp4-{self.rows}-rows"

    def shape(self, small: bool) -> tuple[int, int, int]:
        one_tile = self.tile.block_M, self.tile.block_N, 7 * self.tile.block_K
        return one_tile if small else (self.rows, 8192, 8192)

    @property
    def workgroup_macs(self) -> int:
        return self.tile.block_M * self.tile.block_N * self.shape(small=False)[2]

    @property
    def aiter(self) -> AiterKernel:
        call = partial(aiter.tuned_fp4_gemm, *self.shape(small=False))
        return AiterKernel(call, f"{PRESHUFFLED}; its tuner chose the tile")

    def arguments(self, small: bool) -> list[Any]:
        return mxfp4_arguments(*self.shape(small), torch.bfloat16)

    def reference(self, *inputs: Any) -> torch.Tensor:
        return mxfp4_product(*inputs)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return mxfp4.mxfp4(*self.shape(small))

    def triton_call(self, *arguments: Any) -> TritonCall:
        a, _, scales, _, c = arguments
        grid = [c.numel() // (self.tile.block_M * self.tile.block_N)]
        args = (*arguments, *c.shape, a.shape[1], scales.shape[1])
        keywords = {**_tile_keywords(self.tile), "RAGGED": False}
        return TritonCall(triton_gemms.gemm_mxfp4, grid, args, keywords)

    def triton_knobs(self) -> Mapping[str, Sequence[Any]]:
        return {**super().triton_knobs(), "REBASE": (True, False), "static": (False, True)}


@dataclass(frozen=True)
class MlaDecode(Row):
    """One workgroup for each sequence, whose tokens are scattered over the cache."""

    has_triton = False
    tolerance = 1e-2
    tile = _defaults(mla_decode.mla_decode)
    heads, page_size = 16, 1
    key_size = tile.dim + tile.rope_dim

    @property
    def name(self) -> str:
        return f"{self.arch}/mla-decode"

    def shape(self, small: bool) -> tuple[int, int]:
        """Sequences, and the tokens of each."""
        return (2, 5 * self.tile.block_N + 7) if small else (256, 2048)

    @property
    def workgroup_macs(self) -> int:
        return self.heads * self.shape(small=False)[1] * (self.key_size + self.tile.dim)

    @property
    def aiter(self) -> AiterKernel:
        return AiterKernel(
            partial(aiter.mla_decode, self.arch, *self.shape(small=False), self.page_size),
            "f32 out; the kernel that rounds it to bf16 is not counted",
        )

    @property
    def operator(self) -> Callable[[], OperatorCall]:
        call = partial(ops.mla_decode, scale=self.key_size**-0.5)
        return lambda: (call, self.arguments(small=False)[:4])

    def arguments(self, small: bool) -> list[Any]:
        batch, tokens = self.shape(small)
        pages = batch * cdiv(tokens, self.page_size)
        shape = pages, self.page_size, self.key_size
        untouched = torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)
        return [
            torch.randn(batch, self.heads, self.key_size).bfloat16(),
            torch.randn(shape).bfloat16() if small else untouched,
            torch.randperm(pages, dtype=torch.int32).view(batch, -1),
            torch.full((batch,), tokens, dtype=torch.int32),
            torch.zeros(batch, self.heads, self.tile.dim, dtype=torch.bfloat16),
        ]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return mla_decode.reference(*inputs, self.key_size**-0.5, self.tile.dim)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        return mla_decode.mla_decode(self.heads, self.page_size, self.key_size**-0.5)


def model_rows(arch: str) -> Iterator[Row]:
    yield from (Attention(arch, dim) for dim in (64, 128))
    yield from (Attention(arch, 128, "bf16", causal) for causal in (False, True))
    yield Kkt(arch)
    yield from (W4A16(arch, name) for name in _DTYPES)
    yield Decode(arch)
    yield MlaDecode(arch)
    if arch == "gfx950":
        yield from (Mxfp4(arch, rows) for rows in (128, 2048))

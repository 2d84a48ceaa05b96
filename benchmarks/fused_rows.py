"""Rows that test the scheduler. They are compared with our other rows, not with Triton."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import tilelang_fused, tilelang_gemms
from benchmarks.gemm_rows import SQUARE
from benchmarks.rows import Row, integers
from examples import flash_attention

_DTYPE = "bfloat16"
ORDERS = {
    "usual": ("k", "v", "scores", "exp", "sum", "rescale", "values"),
    "rescale-first": ("k", "scores", "rescale", "exp", "sum", "v", "values"),
    "sum-last": ("v", "k", "scores", "exp", "rescale", "values", "sum"),
    "v-between": ("k", "scores", "rescale", "v", "exp", "values", "sum"),
}
"""Orders of the statements in attention's loop."""


@dataclass(frozen=True)
class Fused(Row):
    has_triton = False
    tolerance = 2 * torch.finfo(torch.bfloat16).eps

    @property
    def family(self) -> str:
        return "Fused"


@dataclass(frozen=True)
class _Product(Fused):
    tile = (256, 128, 64)
    threads = 512

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (self.tile[0], self.tile[1], 7 * self.tile[2]) if small else SQUARE

    @property
    def workgroup_macs(self) -> int:
        return self.tile[0] * self.tile[1] * SQUARE[2]

    def arguments(self, small: bool) -> list[Any]:
        m, n, k = self.shape(small)
        return [integers(shape, torch.bfloat16, -3, 3) for shape in ((m, k), (n, k), (m, n))]


@dataclass(frozen=True)
class FourWaves(_Product):
    tile = (256, 256, 64)

    @property
    def name(self) -> str:
        return f"{self.arch}/gemm-bf16-nt-256-4-waves"

    def reference(self, *inputs: Any) -> torch.Tensor:
        return inputs[0].double() @ inputs[1].double().T

    def prim_func(self, small: bool, num_stages: int) -> Any:
        tiling, dtypes = (*self.tile[1:], 256, num_stages), (_DTYPE, "float32", _DTYPE)
        return tilelang_gemms.gemm(*self.shape(small), *tiling, dtypes, False, True)


@dataclass(frozen=True)
class GatedMlp(_Product):
    @property
    def name(self) -> str:
        return f"{self.arch}/gated-mlp"

    @property
    def workgroup_macs(self) -> int:
        return 2 * super().workgroup_macs

    def arguments(self, small: bool) -> list[Any]:
        a, gate, c = super().arguments(small)
        return [a, gate, gate.flip(0), c]

    def reference(self, *inputs: Any) -> torch.Tensor:
        a, gate, up = (x.double() for x in inputs)
        return torch.nn.functional.silu(a @ gate.T) * (a @ up.T)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        sizes = (*self.shape(small), *self.tile, self.threads, num_stages)
        return tilelang_fused.gated_mlp(*sizes, _DTYPE)


@dataclass(frozen=True)
class BlockScales(_Product):
    scaled: bool

    @property
    def name(self) -> str:
        return f"{self.arch}/256x128-{'scaled' if self.scaled else 'unscaled'}"

    def arguments(self, small: bool) -> list[Any]:
        (m, n, k), (a, b, c) = self.shape(small), super().arguments(small)
        shapes = ((k // self.tile[2], count) for count in (m, n // self.tile[1]))
        return [a, b, *(integers(s, torch.float32, 1, 1 + 3 * self.scaled) for s in shapes), c]

    def reference(self, *inputs: Any) -> torch.Tensor:
        a, b, of_a, of_b = (x.double() for x in inputs)
        of_a, of_b = (x.T.repeat_interleave(self.tile[2], 1) for x in (of_a, of_b))
        return (a * of_a) @ (b * of_b.repeat_interleave(self.tile[1], 0)).T

    def prim_func(self, small: bool, num_stages: int) -> Any:
        sizes = (*self.shape(small), *self.tile, self.threads, num_stages)
        return tilelang_fused.block_scales(*sizes, _DTYPE, self.scaled)


@dataclass(frozen=True)
class EightWaveAttention(Fused):
    order: str

    tile = (256, 64)

    @property
    def name(self) -> str:
        return f"{self.arch}/attention-8-waves-{self.order}"

    def shape(self, small: bool) -> tuple[int, int, int]:
        return (self.tile[0], 1, 128) if small else (4096, 32, 128)

    @property
    def workgroup_macs(self) -> int:
        tokens, _, dim = self.shape(small=False)
        return 2 * self.tile[0] * tokens * dim

    def arguments(self, small: bool) -> list[Any]:
        return [torch.randn(self.shape(small)).bfloat16() for _ in range(4)]

    def reference(self, *inputs: Any) -> torch.Tensor:
        return flash_attention.reference(*inputs, [0, len(inputs[0])], causal=False)

    def prim_func(self, small: bool, num_stages: int) -> Any:
        sizes = (*self.shape(small), *self.tile, 512, num_stages)
        return tilelang_fused.attention(*sizes, _DTYPE, ORDERS[self.order])


def fused_rows(arch: str) -> Iterator[Row]:
    yield from (FourWaves(arch), GatedMlp(arch))
    yield from (BlockScales(arch, scaled) for scaled in (False, True))
    yield from (EightWaveAttention(arch, order) for order in ORDERS)

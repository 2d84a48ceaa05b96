"""Which matrix instruction family TileLang picks for a GEMM, and who implements each."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilelang import _ffi_api
from tilelang.tileop.gemm.registry import resolve_gemm_impl
from tvm.target import Target


class GemmInst(IntEnum):
    """A number for each of the keys by which TileLang's C++ side names its choice."""

    _key: str

    MMA = 0, "cuda.mma"
    WGMMA = 1, "cuda.wgmma"
    TCGEN5MMA = 2, "cuda.tcgen05"
    MFMA = 3, "rocm.mfma"
    WMMA = 4, "rocm.wmma"
    FMA = 5, "cuda.fma"
    SCALAR = 6, "cpu.scalar"
    MMA_BLOCKSCALED = 7, "cuda.mma.blockscaled"
    TCGEN5MMA_BLOCKSCALED = 8, "cuda.tcgen05.blockscaled"
    METAL_SIMDGROUP = 9, "metal.simdgroup"
    METAL_COOPERATIVE_TENSOR = 10, "metal.cooperative_tensor"
    ASCEND_MAD = 11, "ascend.mad"
    ASCEND_MAD_BLOCKSCALED = 12, "ascend.mad.blockscaled"

    def __new__(cls, number: int, key: str = "") -> GemmInst:
        member = int.__new__(cls, number)
        member._value_, member._key = number, key
        return member

    @property
    def key(self) -> str:
        return self._key

    @classmethod
    def select(cls, gemm: Any, threads: int, target: Target) -> GemmInst:
        """Asks what TileLang picks for this `tl.Gemm` node."""
        key = str(_ffi_api.GemmGetGemmInstructionKey(gemm, threads, target))
        for member in cls:
            if member.key == key:
                return member
        raise ValueError(
            f"TileLang chose the unknown GEMM instruction {key!r}: use tilelang 0.1.16"
        )

    def implementation(self, target: Target) -> type:
        """Finds the class that lowers it: `GemmMFMA` for MFMA once enabled, or else TileLang's."""
        found: type = resolve_gemm_impl(self.key, target)
        return found

    def is_mma(self) -> bool:
        return self is GemmInst.MMA

    def is_wgmma(self) -> bool:
        return self is GemmInst.WGMMA

    def is_tcgen5mma(self) -> bool:
        return self is GemmInst.TCGEN5MMA

    def is_mfma(self) -> bool:
        return self is GemmInst.MFMA

    def is_wmma(self) -> bool:
        return self is GemmInst.WMMA

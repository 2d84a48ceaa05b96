"""The GEMM tile operator: `GemmInst` says which instructions, and `GemmMFMA` lowers to ours."""

from tilelang_mfma.tileop.gemm_mfma import GemmMFMA
from tilelang_mfma.tileop.inst import GemmInst

__all__ = ["GemmInst", "GemmMFMA"]

"""The instruction catalogue, and the emitter that turns a tiling into layouts and TIR."""

from tilelang_mfma.intrinsics.emitter import MatrixCoreIntrinEmitter

__all__ = ["MatrixCoreIntrinEmitter"]

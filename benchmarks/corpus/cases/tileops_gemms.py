"""Calls TileOPs' GEMMs and convolutions."""

from __future__ import annotations

import torch
from torch.nn import functional

from benchmarks.corpus.case import Cases, Outcome
from benchmarks.corpus.tensors import (
    F16,
    integers,
    normal,
    offsets,
    positive,
)
from tilelang_mfma.arch import Arch

CASES = Cases()
case = CASES.add


@case(
    "tileops/w4a16-decode", "quantised GEMM", {"N": 128, "K": 512}, {"M": 16, "N": 28672, "K": 8192}
)
@case(
    "tileops/w4a16",
    "quantised GEMM",
    {"M": 70, "N": 128, "K": 512},
    {"M": 2048, "N": 4096, "K": 4096},
)
def _w4a16(arch: Arch, M: int, N: int, K: int) -> Outcome:
    from tileops.gemm import GEMMW4A16FwdOp

    x, packed = normal(M, K, dtype=F16), integers(256, N, K // 8, 4, dtype=torch.uint8)
    scale, zero = (
        positive(N, K // 128, dtype=F16, scale=0.1),
        integers(16, N, K // 128, dtype=torch.uint8),
    )

    def reference() -> torch.Tensor:
        # A group of 128 weights is stored as (lane, word, parity, pair) nibbles, and their order
        # along K is (word, pair, lane, parity).
        nibbles = torch.stack([packed & 15, packed >> 4], -1).view(N, -1, 4, 4, 2, 4)
        groups = nibbles.permute(0, 1, 3, 5, 2, 4).reshape(N, -1, 128).float()
        return x.float() @ ((groups - zero[..., None]) * scale[..., None]).view(N, K).T

    return GEMMW4A16FwdOp()(x, packed.view(N, -1), scale, zero), reference


@case(
    "tileops/conv2d-depthwise",
    "convolution",
    {"batch": 1, "side": 14, "channels": 4, "filters": 4, "groups": 4},
    {"batch": 32, "channels": 144, "side": 56, "filters": 144, "size": 3, "groups": 144},
)
@case(
    "tileops/conv2d-1x1",
    "convolution",
    {"batch": 1, "side": 9, "filters": 64},
    {"batch": 32, "channels": 256, "side": 56, "filters": 128, "size": 1},
)
@case(
    "tileops/conv2d-nhwc",
    "convolution",
    {"side": 8, "channels": 32, "filters": 256},
    {"batch": 1, "channels": 256, "side": 112, "filters": 512, "size": 3},
)
@case(
    "tileops/conv2d",
    "convolution",
    {"batch": 2, "side": 7, "channels": 32, "filters": 64},
    {"batch": 32, "channels": 128, "side": 28, "filters": 128, "size": 3},
)
def _conv2d(
    arch: Arch, batch: int, channels: int, side: int, filters: int, size: int, groups: int = 1
) -> Outcome:
    """TileOPs picks one of four kernels by the shape."""
    from tileops.convolution import Conv2dFwdOp

    x, w = (
        normal(batch, channels, side, side, dtype=F16),
        normal(filters, channels // groups, size, size, dtype=F16),
    )
    bias, options = normal(filters, dtype=F16), {"padding": size // 2, "groups": groups}
    found = Conv2dFwdOp(**options)(x, w, bias)
    return found, lambda: functional.conv2d(x.float(), w.float(), bias.float(), **options)


@case(
    "tileops/conv1d",
    "convolution",
    {"batch": 1, "length": 70, "filters": 64},
    {"batch": 8, "channels": 80, "length": 3000, "filters": 1280},
)
def _conv1d(arch: Arch, batch: int, channels: int, length: int, filters: int) -> Outcome:
    """Whisper's first layer."""
    from tileops.convolution import Conv1dFwdOp

    inputs = normal(batch, channels, length), normal(filters, channels, 3), normal(filters)
    return Conv1dFwdOp(padding=1)(*inputs), lambda: functional.conv1d(
        *(each.float() for each in inputs), padding=1
    )


@case(
    "tileops/w8a8",
    "quantised GEMM",
    {"M": 130, "N": 128, "K": 512},
    {"M": 4096, "N": 6144, "K": 4096},
)
def _w8a8(arch: Arch, M: int, N: int, K: int) -> Outcome:
    from tileops.gemm import GEMMINT8W8A8FwdOp

    a, b = (normal(n, K, dtype=torch.int8, scale=25) for n in (M, N))
    rows, columns = positive(M, 1), positive(1, N)
    return GEMMINT8W8A8FwdOp()(
        a, b, rows, columns
    ), lambda: a.float() @ b.float().T * rows * columns


@case(
    "tileops/fp8-block-gemm",
    "quantised GEMM",
    {"M": 130, "N": 128, "K": 512},
    {"M": 4096, "N": 7168, "K": 2048},
    chips=("gfx950",),
)
def _fp8_block_gemm(arch: Arch, M: int, N: int, K: int) -> Outcome:
    """TileOPs takes only OCP's fp8, which gfx942's matrix cores lack."""
    from tileops.gemm import GEMMFP8FwdOp

    a, b = (normal(n, K, dtype=torch.float8_e4m3fn) for n in (M, N))
    sa, sb = positive(M, K // 128), positive(N, K // 128)

    def reference() -> torch.Tensor:
        left, right = (x.float() * s.repeat_interleave(128, 1) for x, s in ((a, sa), (b, sb)))
        return left @ right.T

    return GEMMFP8FwdOp()(a, b, sa, sb), reference


@case(
    "tileops/grouped-gemm",
    "GEMM",
    {"rows": [70, 0, 30], "N": 128, "K": 256},
    {"rows": [700, 90, 410, 0, 1300, 256, 840, 500] * 2, "N": 1536, "K": 2048},
)
def _grouped_gemm(arch: Arch, rows: list[int], N: int, K: int) -> Outcome:
    from tileops.gemm import GroupedGEMMFwdOp

    a, b = normal(sum(rows), K), normal(len(rows), N, K)
    found = GroupedGEMMFwdOp()(a, b, torch.tensor(rows).int(), offsets(rows)[:-1])
    return found, lambda: torch.cat(
        [x.float() @ w.float().T for x, w in zip(a.split(rows), b, strict=True)]
    )

"""The Triton side of the GEMM rows, written as a Triton user who knows AMD's chips would.

A loop can step its pointers, or add each trip's offset to the first ones (`REBASE`). Neither form
always compiles better, so the search tries both.
"""

import triton
import triton.language as tl


@triton.jit
def _tile_of_program(M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Walks C in bands of four tile rows, so that neighbouring programs share operands in L2."""
    BAND: tl.constexpr = 4
    pid = tl.program_id(0)
    per_band = BAND * tl.cdiv(N, BLOCK_N)
    top = pid // per_band * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    tile_m = top + pid % per_band % height
    tile_n = pid % per_band // height
    tl.assume(tile_m >= 0)
    tl.assume(tile_n >= 0)
    return tile_m * BLOCK_M + tl.arange(0, BLOCK_M), tile_n * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _load(pointers, offset, mask, MASKED: tl.constexpr):
    pointers += offset
    return tl.load(pointers, mask=mask, other=0.0) if MASKED else tl.load(pointers)


@triton.jit
def _store_tile(C, tile, rows, cols, M, N, MASKED: tl.constexpr):
    pointers = C + rows[:, None] * N + cols[None, :]
    mask = (rows[:, None] < M) & (cols[None, :] < N) if MASKED else None
    tl.store(pointers, tile.to(C.dtype.element_ty), mask=mask)


@triton.jit
def gemm(
    A, B, C, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, RAGGED: tl.constexpr,
    REBASE: tl.constexpr = False,
):  # fmt: skip
    """C = A @ B. Rows and columns past the edge wrap around, so that only K needs a mask."""
    tl.assume(stride_am > 0)
    tl.assume(stride_ak > 0)
    tl.assume(stride_bk > 0)
    tl.assume(stride_bn > 0)
    rows, cols = _tile_of_program(M, N, BLOCK_M, BLOCK_N)
    ks = tl.arange(0, BLOCK_K)
    a = A + (rows % M if RAGGED else rows)[:, None] * stride_am + ks[None, :] * stride_ak
    b = B + ks[:, None] * stride_bk + (cols % N if RAGGED else cols)[None, :] * stride_bn
    total_type: tl.constexpr = tl.int32 if A.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BLOCK_M, BLOCK_N), total_type)
    for step in range(tl.cdiv(K, BLOCK_K)):
        inside = ks < K - step * BLOCK_K
        at = step * BLOCK_K if REBASE else 0
        a_tile = _load(a, at * stride_ak, inside[None, :], RAGGED)
        b_tile = _load(b, at * stride_bk, inside[:, None], RAGGED)
        total = tl.dot(a_tile, b_tile, total, out_dtype=total_type)
        if not REBASE:
            a += BLOCK_K * stride_ak
            b += BLOCK_K * stride_bk
    _store_tile(C, total, rows, cols, M, N, RAGGED)


@triton.jit
def gemm_mxfp4(
    A, B, SA, SB, C, M, N, K, stride_data, stride_scale,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, RAGGED: tl.constexpr,
    REBASE: tl.constexpr = False,
):  # fmt: skip
    """C = A @ B.T for e2m1 pairs A [M, K/2], B [N, K/2] and E8M0 scales [M, K/32], [N, K/32]."""
    tl.assume(stride_data > 0)
    tl.assume(stride_scale > 0)
    rows, cols = _tile_of_program(M, N, BLOCK_M, BLOCK_N)
    a_rows = rows % M if RAGGED else rows
    b_rows = cols % N if RAGGED else cols
    pairs = tl.arange(0, BLOCK_K // 2)
    blocks = tl.arange(0, BLOCK_K // 32)
    a = A + a_rows[:, None] * stride_data + pairs[None, :]
    b = B + b_rows[None, :] * stride_data + pairs[:, None]
    sa = SA + a_rows[:, None] * stride_scale + blocks[None, :]
    sb = SB + b_rows[:, None] * stride_scale + blocks[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        pair_inside = pairs < stride_data - step * (BLOCK_K // 2)
        block_inside = blocks < stride_scale - step * (BLOCK_K // 32)
        at = step if REBASE else 0
        a_tile = _load(a, at * (BLOCK_K // 2), pair_inside[None, :], RAGGED)
        b_tile = _load(b, at * (BLOCK_K // 2), pair_inside[:, None], RAGGED)
        a_scale = _load(sa, at * (BLOCK_K // 32), block_inside[None, :], RAGGED)
        b_scale = _load(sb, at * (BLOCK_K // 32), block_inside[None, :], RAGGED)
        total = tl.dot_scaled(a_tile, a_scale, "e2m1", b_tile, b_scale, "e2m1", total)
        if not REBASE:
            a += BLOCK_K // 2
            b += BLOCK_K // 2
            sa += BLOCK_K // 32
            sb += BLOCK_K // 32
    _store_tile(C, total, rows, cols, M, N, RAGGED)

"""The Triton side of the rows of `model_rows.py`: the same algorithms, tiles and data."""

import triton
import triton.language as tl


@triton.jit
def _attend(q, k_at, v_at, out, top, total, seen, allowed, scale, MASKED: tl.constexpr):
    k = tl.load(k_at, mask=seen[None, :], other=0.0) if MASKED else tl.load(k_at)
    v = tl.load(v_at, mask=seen[:, None], other=0.0) if MASKED else tl.load(v_at)
    s = tl.dot(q, k)
    if MASKED:
        s = tl.where(allowed, s, float("-inf"))
    new_top = tl.maximum(top, tl.max(s, 1) * scale)
    decay = tl.exp2(top - new_top)
    p = tl.exp2(s * scale - new_top[:, None])
    out = tl.dot(p.to(v.dtype), v, out * decay[:, None])
    return out, new_top, total * decay + tl.sum(p, 1)


@triton.jit
def attention(
    Q, K, V, Starts, Out, HEADS: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Sequences lie end to end, and only the last blocks of keys are masked."""
    TOKEN: tl.constexpr = HEADS * DIM
    start = tl.load(Starts + tl.program_id(2))
    length = tl.load(Starts + tl.program_id(2) + 1) - start
    tl.assume(start >= 0)
    if tl.program_id(0) * BLOCK_M >= length:
        return
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    keys = tl.arange(0, BLOCK_N)
    dims = start * TOKEN + tl.program_id(1) * DIM + tl.arange(0, DIM)
    mine = rows[:, None] * TOKEN + dims[None, :]
    q = tl.load(Q + mine, mask=rows[:, None] < length, other=0.0)
    k_at = K + keys[None, :] * TOKEN + dims[:, None]
    v_at = V + keys[:, None] * TOKEN + dims[None, :]
    out = tl.zeros((BLOCK_M, DIM), tl.float32)
    top = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    whole = (tl.program_id(0) * BLOCK_M if CAUSAL else length) // BLOCK_N
    for step in range(whole):
        at = step * BLOCK_N * TOKEN
        out, top, total = _attend(
            q, k_at + at, v_at + at, out, top, total, None, None, SCALE, False
        )
    if CAUSAL:
        last = tl.minimum((tl.program_id(0) + 1) * BLOCK_M, length)
        for step in tl.range(whole, tl.cdiv(last, BLOCK_N), num_stages=1):
            at, key = step * BLOCK_N * TOKEN, step * BLOCK_N + keys
            earlier = key[None, :] <= rows[:, None]
            out, top, total = _attend(
                q, k_at + at, v_at + at, out, top, total, key < length, earlier, SCALE, True
            )
    elif length % BLOCK_N:
        end = length // BLOCK_N * BLOCK_N
        k_last, v_last, seen = k_at + end * TOKEN, v_at + end * TOKEN, end + keys < length
        out, top, total = _attend(
            q, k_last, v_last, out, top, total, seen, seen[None, :], SCALE, True
        )
    out /= total[:, None]
    tl.store(Out + mine, out.to(Out.dtype.element_ty), mask=rows[:, None] < length)


@triton.jit
def w4a16(
    A, W, Zeros, Scales, C, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Splits words with `interleave`: a gather or a reshape costs Triton far more LDS traffic."""
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    ks = tl.arange(0, BLOCK_K)
    a_at = A + rows[:, None] * K + ks[None, :]
    w_at = W + cols[:, None] * (K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(K // BLOCK_K):
        a = tl.load(a_at + step * BLOCK_K)
        words = tl.load(w_at + step * (BLOCK_K // 8))
        zeros = tl.load(Zeros + step * BLOCK_K // GROUP * N + cols)
        scales = tl.load(Scales + step * BLOCK_K // GROUP * N + cols)
        q = tl.interleave(words, words >> 16)
        q = tl.interleave(q, q >> 8)
        q = tl.interleave(q, q >> 4)
        w = ((q & 15).to(a.dtype) - zeros.to(a.dtype)[:, None]) * scales[:, None]
        total = tl.dot(a, tl.trans(w), total)
    tl.store(C + rows[:, None] * N + cols[None, :], total.to(C.dtype.element_ty))


@triton.jit
def kkt(
    Keys, Beta, G, Spans, A, H: tl.constexpr, HV: tl.constexpr, K: tl.constexpr,
    BT: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Gated, for sequences that lie end to end. `Spans` has each chunk's first and end rows."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    start = tl.load(Spans + 2 * tl.program_id(0))
    tl.assume(start >= 0)
    head, within = tl.program_id(1), tl.arange(0, BT)
    rows = start + within
    inside = rows < tl.load(Spans + 2 * tl.program_id(0) + 1)
    k_at = Keys + (rows[:, None] * H + head // (HV // H)) * K + tl.arange(0, BK)[None, :]
    beta = tl.load(Beta + rows * HV + head, mask=inside, other=0.0)
    g = tl.load(G + rows * HV + head, mask=inside, other=0.0)
    a = tl.zeros((BT, BT), tl.float32)
    for step in range(K // BK):
        k = tl.load(k_at + step * BK, mask=inside[:, None], other=0.0)
        a = tl.dot(k, tl.trans(k), a)
    a *= beta[:, None] * tl.exp2((g[:, None] - g[None, :]) * LOG2_E)
    a = tl.where(within[:, None] > within[None, :], a, 0.0)
    tl.store(A + (rows[:, None] * HV + head) * BT + within[None, :], a, mask=inside[:, None])


@triton.jit
def decode(
    A, W, C, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows, ks = tl.arange(0, M), tl.arange(0, BLOCK_K)
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    a_at = A + rows[:, None] * K + ks[None, :]
    w_at = W + cols[None, :] * K + ks[:, None]
    total = tl.zeros((M, BLOCK_N), tl.float32)
    for step in range(K // BLOCK_K):
        total = tl.dot(tl.load(a_at + step * BLOCK_K), tl.load(w_at + step * BLOCK_K), total)
    tl.store(C + rows[:, None] * N + cols[None, :], total.to(C.dtype.element_ty))

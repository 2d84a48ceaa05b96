"""Common kernels as an author first writes them. The last keywords pick other spellings."""

from typing import Any

import tilelang.language as T

BF, F32 = "bfloat16", "float32"
LOG2E = 1.4426950408889634
ROW = T.GemmWarpPolicy.FullRow


def persistent_gemm(
    M: int,
    N: int,
    K: int,
    cus: int,
    bm: int = 256,
    bn: int = 256,
    bk: int = 64,
    threads: int = 512,
    loop: str = "persistent",
) -> Any:
    tm, tn = M // bm, N // bn

    @T.macro
    def tile(A, B, C, a, b, c, y, x):
        T.clear(c)
        for k in T.Pipelined(K // bk, num_stages=2):
            T.copy(A[y * bm, k * bk], a)
            T.copy(B[x * bn, k * bk], b)
            T.gemm(a, b, c, transpose_B=True)
        T.copy(c, C[y * bm, x * bn])

    @T.prim_func
    def persistent(A: T.Tensor((M, K), BF), B: T.Tensor((N, K), BF), C: T.Tensor((M, N), BF)):
        with T.Kernel(tm * tn if loop == "none" else cus, threads=threads) as pid:
            a = T.alloc_shared((bm, bk), BF)
            b = T.alloc_shared((bn, bk), BF)
            c = T.alloc_fragment((bm, bn), F32)
            if loop == "none":
                tile(A, B, C, a, b, c, pid // tn, pid % tn)
            else:
                for y, x in T.Persistent([tm, tn], cus, pid):
                    tile(A, B, C, a, b, c, y, x)

    return persistent


def stream_k(
    M: int, N: int, K: int, cus: int, bm: int = 256, bn: int = 256, bk: int = 64, threads: int = 512
) -> Any:
    """C is float32 and zeroed by the caller."""
    tn, per_tile = N // bn, K // bk
    total = M // bm * tn * per_tile
    share = -(-total // cus)

    @T.prim_func
    def streamk(A: T.Tensor((M, K), BF), B: T.Tensor((N, K), BF), C: T.Tensor((M, N), F32)):
        with T.Kernel(cus, threads=threads) as pid:
            a = T.alloc_shared((bm, bk), BF)
            b = T.alloc_shared((bn, bk), BF)
            c = T.alloc_fragment((bm, bn), F32)
            at = T.alloc_var("int32")
            at = pid * share
            last = T.min((pid + 1) * share, total)
            while at < last:
                t = at // per_tile
                first = at % per_tile
                count = T.min(per_tile - first, last - at)
                T.clear(c)
                for k in T.Pipelined(count, num_stages=2):
                    T.copy(A[t // tn * bm, (first + k) * bk], a)
                    T.copy(B[t % tn * bn, (first + k) * bk], b)
                    T.gemm(a, b, c, transpose_B=True)
                T.atomic_add(C[t // tn * bm, t % tn * bn], c)
                at = at + count

    return streamk


def fp8_block_gemm(
    M: int, N: int, K: int, bm: int = 128, threads: int = 256, scales: str = "shared"
) -> Any:
    """DeepSeek's layout: the activations' scales are (M, K / 128)."""
    fp8 = "float8_e4m3"

    @T.prim_func
    def fp8_block(
        A: T.Tensor((M, K), fp8),
        B: T.Tensor((N, K), fp8),
        SA: T.Tensor((M, K // 128), F32),
        SB: T.Tensor((N // 128, K // 128), F32),
        C: T.Tensor((M, N), BF),
    ):
        with T.Kernel(N // 128, M // bm, threads=threads) as (x, y):
            a = T.alloc_shared((bm, 128), fp8)
            b = T.alloc_shared((128, 128), fp8)
            s = T.alloc_shared((bm,), F32)
            part = T.alloc_fragment((bm, 128), F32)
            c = T.alloc_fragment((bm, 128), F32)
            T.clear(c)
            T.clear(part)
            for k in T.Pipelined(K // 128, num_stages=2):
                T.copy(A[y * bm, k * 128], a)
                T.copy(B[x * 128, k * 128], b)
                if scales == "shared":
                    for i in T.Parallel(bm):
                        s[i] = SA[y * bm + i, k] * SB[x, k]
                if scales == "copied":
                    T.copy(SA[y * bm : (y + 1) * bm, k], s)
                T.gemm(a, b, part, transpose_B=True)
                for i, j in T.Parallel(bm, 128):
                    if scales == "shared":
                        c[i, j] += part[i, j] * s[i]
                    elif scales == "copied":
                        c[i, j] += part[i, j] * (s[i] * SB[x, k])
                    else:
                        c[i, j] += part[i, j] * (SA[y * bm + i, k] * SB[x, k])
                T.clear(part)
            T.copy(c, C[y * bm, x * 128])

    return fp8_block


def conv2d(
    B: int, S: int, C: int, F: int, bm: int = 128, bn: int = 128, bk: int = 64, gather: str = "flat"
) -> Any:
    """NHWC, 3x3, padding 1. The weights are (F, 3 * 3 * C)."""
    P = B * S * S

    @T.prim_func
    def conv(X: T.Tensor((B, S, S, C), BF), W: T.Tensor((F, 9 * C), BF), Y: T.Tensor((P, F), BF)):
        with T.Kernel(T.ceildiv(F, bn), T.ceildiv(P, bm), threads=256) as (bx, by):
            a = T.alloc_shared((bm, bk), BF)
            w = T.alloc_shared((bn, bk), BF)
            c = T.alloc_fragment((bm, bn), F32)
            T.clear(c)
            for k in T.Pipelined(9 * C // bk, num_stages=2):
                if gather == "im2col":
                    T.c2d_im2col(X, a, by, k, 3, 1, 1, 1)
                else:
                    for i, j in T.Parallel(bm, bk):
                        p = by * bm + i
                        r = k * bk + j
                        h = p // S % S + r // (3 * C) - 1
                        v = p % S + r // C % 3 - 1
                        a[i, j] = T.if_then_else(
                            h >= 0 and h < S and v >= 0 and v < S and p < P,
                            X[p // (S * S), h, v, r % C],
                            0,
                        )
                T.copy(W[bx * bn, k * bk], w)
                T.gemm(a, w, c, transpose_B=True)
            T.copy(c, Y[by * bm, bx * bn])

    return conv


def attention(
    H: int,
    S: int,
    D: int,
    bm: int = 128,
    bn: int = 64,
    threads: int = 256,
    sparse: str = "",
    softcap: bool = False,
    alibi: bool = False,
    mask: bool = False,
) -> Any:
    """With `sparse="if"`, Blocks holds flags. With "list", half of each row holds indices."""
    scale, n = D**-0.5, S // bn
    shape = (H, S, D)

    @T.macro
    def step(K, V, Slope, Mask, q, ks, vs, s, p, o, m, old, alpha, total, part, h, y, k):
        T.copy(K[h, k * bn, 0], ks)
        T.copy(V[h, k * bn, 0], vs)
        T.gemm(q, ks, s, transpose_B=True, clear_accum=True, policy=ROW)
        for i, j in T.Parallel(bm, bn):
            s[i, j] *= scale
            if softcap:
                s[i, j] = 30.0 * T.tanh(s[i, j] / 30.0)
            if alibi:
                s[i, j] -= Slope[h] * T.abs(y * bm + i - k * bn - j)
            if mask:
                s[i, j] = T.if_then_else(Mask[y * bm + i, k * bn + j] != 0, s[i, j], -1e30)
        T.copy(m, old)
        T.reduce_max(s, m, dim=1, clear=False)
        for i in T.Parallel(bm):
            alpha[i] = T.exp2((old[i] - m[i]) * LOG2E)
        for i, j in T.Parallel(bm, bn):
            s[i, j] = T.exp2((s[i, j] - m[i]) * LOG2E)
        T.reduce_sum(s, part, dim=1)
        for i in T.Parallel(bm):
            total[i] = total[i] * alpha[i] + part[i]
        for i, j in T.Parallel(bm, D):
            o[i, j] *= alpha[i]
        T.copy(s, p)
        T.gemm(p, vs, o, policy=ROW)

    @T.prim_func
    def attn(
        Q: T.Tensor(shape, BF),
        K: T.Tensor(shape, BF),
        V: T.Tensor(shape, BF),
        Blocks: T.Tensor((S // bm, n), "int32"),
        Slope: T.Tensor((H,), F32),
        Mask: T.Tensor((S, S), "uint8"),
        Out: T.Tensor(shape, BF),
    ):
        with T.Kernel(S // bm, H, threads=threads) as (y, h):
            q = T.alloc_shared((bm, D), BF)
            ks = T.alloc_shared((bn, D), BF)
            vs = T.alloc_shared((bn, D), BF)
            s = T.alloc_fragment((bm, bn), F32)
            p = T.alloc_fragment((bm, bn), BF)
            o = T.alloc_fragment((bm, D), F32)
            m = T.alloc_fragment((bm,), F32)
            old = T.alloc_fragment((bm,), F32)
            alpha = T.alloc_fragment((bm,), F32)
            total = T.alloc_fragment((bm,), F32)
            part = T.alloc_fragment((bm,), F32)
            T.copy(Q[h, y * bm, 0], q)
            T.clear(o)
            T.clear(total)
            T.fill(m, -1e30)
            for k in T.Pipelined(n // 2 if sparse == "list" else n, num_stages=2):
                if sparse == "if":
                    if Blocks[y, k] != 0:
                        step(
                            K,
                            V,
                            Slope,
                            Mask,
                            q,
                            ks,
                            vs,
                            s,
                            p,
                            o,
                            m,
                            old,
                            alpha,
                            total,
                            part,
                            h,
                            y,
                            k,
                        )
                elif sparse == "list":
                    step(
                        K,
                        V,
                        Slope,
                        Mask,
                        q,
                        ks,
                        vs,
                        s,
                        p,
                        o,
                        m,
                        old,
                        alpha,
                        total,
                        part,
                        h,
                        y,
                        Blocks[y, k],
                    )
                else:
                    step(K, V, Slope, Mask, q, ks, vs, s, p, o, m, old, alpha, total, part, h, y, k)
            for i, j in T.Parallel(bm, D):
                o[i, j] /= total[i]
            T.copy(o, Out[h, y * bm, 0])

    return attn


def attention_backward(
    H: int, S: int, D: int, bm: int = 64, bn: int = 32, threads: int = 256
) -> Any:
    """A workgroup owns bm keys, and walks the queries. Lse is in base 2, and dQ is zeroed."""
    scale, shape = D**-0.5, (H, S, D)

    @T.prim_func
    def bwd(
        Q: T.Tensor(shape, BF),
        K: T.Tensor(shape, BF),
        V: T.Tensor(shape, BF),
        dO: T.Tensor(shape, BF),
        Lse: T.Tensor((H, S), F32),
        Delta: T.Tensor((H, S), F32),
        dQ: T.Tensor(shape, F32),
        dK: T.Tensor(shape, BF),
        dV: T.Tensor(shape, BF),
    ):
        with T.Kernel(S // bm, H, threads=threads) as (y, h):
            ks = T.alloc_shared((bm, D), BF)
            vs = T.alloc_shared((bm, D), BF)
            q = T.alloc_shared((bn, D), BF)
            do = T.alloc_shared((bn, D), BF)
            dss = T.alloc_shared((bm, bn), BF)
            lse = T.alloc_shared((bn,), F32)
            delta = T.alloc_shared((bn,), F32)
            s = T.alloc_fragment((bm, bn), F32)
            dp = T.alloc_fragment((bm, bn), F32)
            p = T.alloc_fragment((bm, bn), BF)
            ds = T.alloc_fragment((bm, bn), BF)
            gq = T.alloc_fragment((bn, D), F32)
            gk = T.alloc_fragment((bm, D), F32)
            gv = T.alloc_fragment((bm, D), F32)
            T.copy(K[h, y * bm, 0], ks)
            T.copy(V[h, y * bm, 0], vs)
            T.clear(gk)
            T.clear(gv)
            for k in T.Pipelined(S // bn, num_stages=2):
                T.copy(Q[h, k * bn, 0], q)
                T.copy(dO[h, k * bn, 0], do)
                T.copy(Lse[h, k * bn], lse)
                T.copy(Delta[h, k * bn], delta)
                T.gemm(ks, q, s, transpose_B=True, clear_accum=True, policy=ROW)
                T.gemm(vs, do, dp, transpose_B=True, clear_accum=True, policy=ROW)
                for i, j in T.Parallel(bm, bn):
                    s[i, j] = T.exp2(s[i, j] * (scale * LOG2E) - lse[j])
                    p[i, j] = s[i, j]
                    ds[i, j] = s[i, j] * (dp[i, j] - delta[j]) * scale
                T.gemm(p, do, gv, policy=ROW)
                T.gemm(ds, q, gk, policy=ROW)
                T.copy(ds, dss)
                T.gemm(dss, ks, gq, transpose_A=True, clear_accum=True)
                for i, j in T.Parallel(bn, D):
                    T.atomic_add(dQ[h, k * bn + i, j], gq[i, j])
            T.copy(gk, dK[h, y * bm, 0])
            T.copy(gv, dV[h, y * bm, 0])

    return bwd


def linear_attention(H: int, S: int, D: int, bv: int = 64, chunk: int = 64) -> Any:
    """Causal, with no decay: o = tril(q k^T) v + q state, and state += k^T v."""
    shape = (H, S, D)

    @T.prim_func
    def linear(
        Q: T.Tensor(shape, BF),
        K: T.Tensor(shape, BF),
        V: T.Tensor(shape, BF),
        Out: T.Tensor(shape, BF),
    ):
        with T.Kernel(D // bv, H, threads=256) as (x, h):
            q = T.alloc_shared((chunk, D), BF)
            k = T.alloc_shared((chunk, D), BF)
            v = T.alloc_shared((chunk, bv), BF)
            hs = T.alloc_shared((D, bv), BF)
            st = T.alloc_fragment((D, bv), F32)
            s = T.alloc_fragment((chunk, chunk), F32)
            p = T.alloc_fragment((chunk, chunk), BF)
            o = T.alloc_fragment((chunk, bv), F32)
            T.clear(st)
            for c in T.Pipelined(S // chunk, num_stages=2):
                T.copy(Q[h, c * chunk, 0], q)
                T.copy(K[h, c * chunk, 0], k)
                T.copy(V[h, c * chunk, x * bv], v)
                T.gemm(q, k, s, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    p[i, j] = T.if_then_else(j <= i, s[i, j], 0)
                T.copy(st, hs)
                T.gemm(p, v, o, clear_accum=True)
                T.gemm(q, hs, o)
                T.gemm(k, v, st, transpose_A=True)
                T.copy(o, Out[h, c * chunk, x * bv])

    return linear


def linear_cross_entropy(M: int, V: int, K: int, bm: int = 128, bn: int = 128, bk: int = 64) -> Any:
    @T.prim_func
    def lce(
        X: T.Tensor((M, K), BF),
        W: T.Tensor((V, K), BF),
        Label: T.Tensor((M,), "int32"),
        Loss: T.Tensor((M,), F32),
    ):
        with T.Kernel(M // bm, threads=256) as y:
            a = T.alloc_shared((bm, bk), BF)
            w = T.alloc_shared((bn, bk), BF)
            z = T.alloc_fragment((bm, bn), F32)
            hit = T.alloc_fragment((bm, bn), F32)
            label = T.alloc_fragment((bm,), "int32")
            m = T.alloc_fragment((bm,), F32)
            old = T.alloc_fragment((bm,), F32)
            total = T.alloc_fragment((bm,), F32)
            part = T.alloc_fragment((bm,), F32)
            picked = T.alloc_fragment((bm,), F32)
            T.copy(Label[y * bm], label)
            T.fill(m, -T.infinity(F32))
            T.clear(total)
            T.clear(picked)
            for n in T.serial(V // bn):
                T.clear(z)
                for k in T.Pipelined(K // bk, num_stages=2):
                    T.copy(X[y * bm, k * bk], a)
                    T.copy(W[n * bn, k * bk], w)
                    T.gemm(a, w, z, transpose_B=True)
                for i, j in T.Parallel(bm, bn):
                    hit[i, j] = T.if_then_else(label[i] == n * bn + j, z[i, j], 0)
                T.reduce_sum(hit, picked, dim=1, clear=False)
                T.copy(m, old)
                T.reduce_max(z, m, dim=1, clear=False)
                for i, j in T.Parallel(bm, bn):
                    z[i, j] = T.exp(z[i, j] - m[i])
                T.reduce_sum(z, part, dim=1)
                for i in T.Parallel(bm):
                    total[i] = total[i] * T.exp(old[i] - m[i]) + part[i]
            for i in T.Parallel(bm):
                Loss[y * bm + i] = T.log(total[i]) + m[i] - picked[i]

    return lce


def rmsnorm_quant(M: int, N: int, threads: int = 256) -> Any:
    @T.prim_func
    def rmsq(
        X: T.Tensor((M, N), BF),
        G: T.Tensor((N,), BF),
        Y: T.Tensor((M, N), "float8_e4m3"),
        Sc: T.Tensor((M,), F32),
    ):
        with T.Kernel(M, threads=threads) as r:
            x = T.alloc_fragment((N,), F32)
            sq = T.alloc_fragment((N,), F32)
            total = T.alloc_fragment((1,), F32)
            top = T.alloc_fragment((1,), F32)
            T.copy(X[r, :], x)
            for j in T.Parallel(N):
                sq[j] = x[j] * x[j]
            T.reduce_sum(sq, total, dim=0)
            for j in T.Parallel(N):
                x[j] = x[j] * T.rsqrt(total[0] / N + 1e-6) * G[j]
            T.reduce_absmax(x, top, dim=0)
            for j in T.Parallel(N):
                Y[r, j] = x[j] / (top[0] / 224)
            Sc[r] = top[0] / 224

    return rmsq


def softmax(M: int, N: int, threads: int = 256) -> Any:
    @T.prim_func
    def soft(X: T.Tensor((M, N), BF), Y: T.Tensor((M, N), BF)):
        with T.Kernel(M, threads=threads) as r:
            x = T.alloc_fragment((N,), F32)
            top = T.alloc_fragment((1,), F32)
            total = T.alloc_fragment((1,), F32)
            T.copy(X[r, :], x)
            T.reduce_max(x, top, dim=0)
            for j in T.Parallel(N):
                x[j] = T.exp(x[j] - top[0])
            T.reduce_sum(x, total, dim=0)
            for j in T.Parallel(N):
                Y[r, j] = x[j] / total[0]

    return soft


def cast(M: int, N: int, bm: int = 32, bn: int = 256) -> Any:
    @T.prim_func
    def to_fp8(
        X: T.Tensor((M, N), BF), Scale: T.Tensor((1,), F32), Y: T.Tensor((M, N), "float8_e4m3")
    ):
        with T.Kernel(N // bn, M // bm, threads=256) as (x, y):
            for i, j in T.Parallel(bm, bn):
                value = X[y * bm + i, x * bn + j] / Scale[0]
                Y[y * bm + i, x * bn + j] = T.clamp(value, -224.0, 224.0)

    return to_fp8


def transpose(M: int, N: int, block: int = 64) -> Any:
    @T.prim_func
    def tiles(X: T.Tensor((M, N), BF), Y: T.Tensor((N, M), BF)):
        with T.Kernel(N // block, M // block, threads=256) as (x, y):
            s = T.alloc_shared((block, block), BF)
            T.copy(X[y * block, x * block], s)
            for i, j in T.Parallel(block, block):
                Y[x * block + i, y * block + j] = s[j, i]

    return tiles


def thread_transpose() -> Any:
    rows, cols = T.dynamic("rows"), T.dynamic("cols")

    @T.prim_func
    def threads(X: T.Tensor((rows, cols), F32), Y: T.Tensor((cols, rows), F32)):
        with T.Kernel(cols // 64, rows // 64, threads=256) as (x, y):
            s = T.alloc_shared((64, 65), F32)
            v = T.alloc_local((4,), F32)
            t = T.get_thread_binding()
            T.assume(rows % 64 == 0)
            T.assume(cols % 64 == 0)
            for r in T.unroll(4):
                for k in T.vectorized(4):
                    v[k] = X[y * 64 + r * 16 + t // 16, x * 64 + t % 16 * 4 + k]
                for k in T.unroll(4):
                    s[t % 16 * 4 + k, r * 16 + t // 16] = v[k]
            T.sync_threads()
            for i, j in T.Parallel(64, 64):
                Y[x * 64 + i, y * 64 + j] = s[i, j]

    return threads


def rotated_transpose() -> Any:
    """Each thread turns 4×4 squares in registers, and rotates its stores to spread their banks."""
    rows, cols = T.dynamic("rows"), T.dynamic("cols")

    @T.prim_func
    def rotated(X: T.Tensor((rows, cols), BF), Y: T.Tensor((cols, rows), BF)):
        with T.Kernel(cols // 128, rows // 128, threads=256) as (x, y):
            s = T.alloc_shared((128, 132), BF)
            v = T.alloc_local((4,), BF)
            square = T.alloc_local((4, 4), BF)
            t = T.get_thread_binding()
            T.assume(rows % 128 == 0)
            T.assume(cols % 128 == 0)
            for band in T.unroll(4):
                top, left = band * 32 + t // 32 * 4, t % 32 * 4
                for r in T.unroll(4):
                    for k in T.vectorized(4):
                        v[k] = X[y * 128 + top + r, x * 128 + left + k]
                    for k in T.unroll(4):
                        square[k, r] = v[k]
                for r in T.unroll(4):
                    turned = (r + t // 4) % 4
                    for k in T.vectorized(4):
                        s[left + turned, top + k] = square[turned, k]
            T.sync_threads()
            for i, j in T.Parallel(128, 128):
                Y[x * 128 + i, y * 128 + j] = s[i, j]

    return rotated


def row_scan(M: int, N: int) -> Any:
    @T.prim_func
    def scan(X: T.Tensor((M, N), F32), Y: T.Tensor((M, N), F32)):
        with T.Kernel(M // 16, threads=128) as b:
            s = T.alloc_shared((16, 136), F32)
            x = T.alloc_fragment((16, 128), F32)
            y = T.alloc_fragment((16, 128), F32)
            run = T.alloc_fragment((16,), F32)
            T.clear(run)
            for n in T.serial(N // 128):
                T.copy(X[b * 16 : b * 16 + 16, n * 128 : n * 128 + 128], s[:, :128])
                T.copy(s[:, :128], x)
                for i in T.Parallel(16):
                    for j in T.serial(128):
                        run[i] += x[i, j]
                        y[i, j] = run[i]
                T.copy(y, s[:, :128])
                T.copy(s[:, :128], Y[b * 16 : b * 16 + 16, n * 128 : n * 128 + 128])

    return scan


def plain_copy(N: int, block: int = 4096) -> Any:
    @T.prim_func
    def copy(X: T.Tensor((N,), F32), Y: T.Tensor((N,), F32)):
        with T.Kernel(N // block, threads=256) as b:
            T.copy(X[b * block : (b + 1) * block], Y[b * block : (b + 1) * block])

    return copy

"""The TileLang side of the fused rows: loops with more in them than one GEMM."""

import math

import tilelang.language as T


def gated_mlp(M, N, K, block_M, block_N, block_K, threads, num_stages, dtype):
    """silu(A @ Gate.T) * (A @ Up.T)"""

    @T.prim_func
    def gated_mlp(
        A: T.Tensor((M, K), dtype),
        Gate: T.Tensor((N, K), dtype),
        Up: T.Tensor((N, K), dtype),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            gate, up = (T.alloc_shared((block_N, block_K), dtype) for _ in range(2))
            g, u = (T.alloc_fragment((block_M, block_N), "float32") for _ in range(2))
            T.clear(g)
            T.clear(u)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=num_stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(Gate[bx * block_N, k * block_K], gate)
                T.copy(Up[bx * block_N, k * block_K], up)
                T.gemm(a, gate, g, transpose_B=True)
                T.gemm(a, up, u, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                u[i, j] *= g[i, j] / (1 + T.exp(-g[i, j]))
            T.copy(u, C[by * block_M, bx * block_N])

    return gated_mlp


def block_scales(M, N, K, block_M, block_N, block_K, threads, num_stages, dtype, scaled):
    """Each iteration's GEMM has a scale for each row of A, and one for its block of B."""
    iterations = T.ceildiv(K, block_K)

    @T.prim_func
    def block_scales(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        ScaleA: T.Tensor((iterations, M), "float32"),
        ScaleB: T.Tensor((iterations, T.ceildiv(N, block_N)), "float32"),
        C: T.Tensor((M, N), dtype),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            scale = T.alloc_fragment((block_M,), "float32")
            part, c = (T.alloc_fragment((block_M, block_N), "float32") for _ in range(2))
            T.clear(c)
            for k in T.Pipelined(iterations, num_stages=num_stages):
                T.copy(A[by * block_M, k * block_K], a)
                T.copy(B[bx * block_N, k * block_K], b)
                if scaled:
                    T.copy(ScaleA[k, by * block_M], scale)
                    T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(block_M, block_N):
                        c[i, j] += part[i, j] * (scale[i] * ScaleB[k, bx])
                else:
                    T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[by * block_M, bx * block_N])

    return block_scales


def attention(tokens, heads, dim, block_M, block_N, threads, num_stages, dtype, order):
    """`order` lists the loop's statements. Every order that keeps the dependences is equivalent."""
    shape, scale = (tokens, heads, dim), math.log2(math.e) / math.sqrt(dim)

    @T.macro
    def statement(name, key, h, K, V, q, k, v, s, p, out, top, total, decay, added):
        if name == "k":
            T.copy(K[key : key + block_N, h, :], k)
        if name == "v":
            T.copy(V[key : key + block_N, h, :], v)
        if name == "scores":
            T.gemm(q, k, s, False, True, T.GemmWarpPolicy.FullRow, clear_accum=True)
            T.copy(top, decay)
            T.reduce_max(s, top, dim=1, clear=False)
            for i in T.Parallel(block_M):
                decay[i] = T.exp2((decay[i] - top[i]) * scale)
        if name == "exp":
            for i, j in T.Parallel(block_M, block_N):
                s[i, j] = T.exp2(s[i, j] * scale - top[i] * scale)
        if name == "sum":
            T.reduce_sum(s, added, dim=1)
            for i in T.Parallel(block_M):
                total[i] = total[i] * decay[i] + added[i]
        if name == "rescale":
            for i, d in T.Parallel(block_M, dim):
                out[i, d] *= decay[i]
        if name == "values":
            T.copy(s, p)
            T.gemm(p, v, out, policy=T.GemmWarpPolicy.FullRow)

    def iteration(*state):
        for name in order:
            statement(name, *state)

    @T.prim_func
    def attention(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(tokens // block_M, heads, threads=threads) as (bx, h):
            q = T.alloc_fragment((block_M, dim), dtype)
            k, v = (T.alloc_shared((block_N, dim), dtype) for _ in range(2))
            s = T.alloc_fragment((block_M, block_N), "float32")
            p = T.alloc_fragment((block_M, block_N), dtype)
            out = T.alloc_fragment((block_M, dim), "float32")
            top, total, decay, added = (T.alloc_fragment((block_M,), "float32") for _ in range(4))
            tiles = (K, V, q, k, v, s, p, out, top, total, decay, added)

            T.copy(Q[bx * block_M : (bx + 1) * block_M, h, :], q)
            T.clear(out)
            T.clear(total)
            T.fill(top, -T.infinity("float32"))
            for step in T.Pipelined(tokens // block_N, num_stages=num_stages):
                iteration(step * block_N, h, *tiles)
            for i, d in T.Parallel(block_M, dim):
                out[i, d] /= total[i]
            T.copy(out, Out[bx * block_M : (bx + 1) * block_M, h, :])

    return attention

"""One small program for each kind of fault that the compiler has had, against the reference."""

import textwrap

import pytest

from .check import RIGHT, check

FRAME = """
import tilelang.language as T

CHIP = "{chip}"
VALUES = dict(n=23, Rows=[64, 250, 3, 300], Count=[0])
UNORDERED = ["Kept"]


@T.prim_func
def main(
    X: T.Tensor((256, 128), "float16"),
    Out: T.Tensor((128, 128), "float32"),
    Rows: T.Tensor((4,), "uint32"),
    Count: T.Tensor((1,), "int32"),
    Kept: T.Tensor((64,), "int32"),
    n: T.int32,
):
    with T.Kernel(1, threads=256):
        tx = T.get_thread_binding()
        x = T.alloc_shared((64, 64), "float16")
        y = T.alloc_shared((64, 64), "float16")
        c = T.alloc_fragment((64, 64), "float32")
        row = T.alloc_fragment((64,), "float32")
        T.copy(X[0, 0], x)
        T.copy(X[64, 64], y)
        T.gemm(x, y, c, clear_accum=True)
        T.reduce_max(c, row, dim=1)
{body}
        T.copy(c, Out[0, 0])
        T.copy(row, Out[64, 0:64])
"""

BODIES = {
    "a tile changed in place is finished before it is multiplied": """
        for i, j in T.Parallel(64, 64):
            y[i, j] = y[i, j] * T.max(T.min(c[i, j], 2), -2)
        T.gemm(y, x, c, transpose_A=True)
    """,
    "a load stays behind a store to its element": """
        for i, j in T.Parallel(64, 64):
            for k in T.serial(3):
                Out[i, 64 + j] = Out[i, 64 + j] * 2 + c[i, j] * k
    """,
    "a transposing fill masks each row by itself": """
        for k, j in T.Parallel(64, 64):
            y[k, j] = T.if_then_else(k >= n, X[128 + j, k], 0)
        T.gemm(x, y, c)
    """,
    "a loop that ends before it starts runs no iteration": """
        for k in T.Pipelined(n, 21, num_stages=3):
            T.copy(X[k, 0], y)
            T.gemm(x, y, c)
            for i in T.Parallel(64):
                row[i] += 1
    """,
    "an empty loop looks nothing up": """
        for k in T.Pipelined(n - 23, num_stages=2):
            T.copy(X[T.cast(Rows[k], "int32"), 0], y)
            T.gemm(x, y, c)
    """,
    "fragments with one name are two fragments": """
        pair = [T.alloc_fragment((64, 64), "float32") for _ in range(2)]
        T.gemm(x, x, pair[0], clear_accum=True)
        T.gemm(y, y, pair[1], clear_accum=True)
        for i, j in T.Parallel(64, 64):
            c[i, j] = pair[0][63 - i, j] - pair[1][63 - i, j]
    """,
    "a prefetched copy keeps the value that its index had": """
        buffers = T.alloc_shared((3, 64, 64), "float16")
        turn = T.alloc_var("int32", init=1)
        for k in T.Pipelined(4, num_stages=2):
            buffer = turn % 3
            turn = turn + 2
            T.copy(X[k * 64 : k * 64 + 64, 0:64], buffers[buffer, :, :])
            T.gemm(x, buffers[buffer, :, :], c)
    """,
    "an element takes one ticket, however many hold it": """
        for i in T.Parallel(64):
            if row[i] > 35:
                ticket = T.atomic_add(Count[0], 1, return_prev=True)
                Kept[ticket] = i + 10
    """,
    "every holder of an element sees what one stored": """
        for i in T.Parallel(64):
            Out[100, i] += row[i]
            row[i] = 3 * Out[100, i]
        for i, j in T.Parallel(64, 64):
            c[i, j] += row[i]
    """,
    "every holder of an element sees what one computed": """
        for i, j in T.Parallel(64, 64):
            if i + j == 63:
                row[i] = c[i, j]
    """,
    "a sum in each thread counts an element once": """
        own = T.alloc_var("float32", init=0.0)
        for i in T.Parallel(64):
            own += row[i]
        T.atomic_add(Out[100, 0], own)
    """,
    "continue skips the rest of an iteration": """
        for i, j in T.Parallel(64, 64):
            if c[i, j] < row[i] - 20:
                continue
            Out[i, 64 + j] = 7
    """,
    "threads that continue still meet the barriers": """
        for k in T.serial(n // 8):
            T.copy(X[k * 64, 32], y)
            T.gemm(x, y, c)
            if tx % 128 >= 40:
                continue
            Out[100 + k * 2 + tx // 128, tx % 128] = y[tx % 128, 5]
    """,
    "an unsigned index is checked": """
        for k in T.Pipelined(4, num_stages=2):
            T.copy(X[Rows[k], 64], y)
            T.gemm(x, y, c)
    """,
    "a look-up beyond its table spoils only its own element": """
        for k in T.Pipelined(2, num_stages=2):
            for i, j in T.Parallel(64, 64):
                y[i, j] = T.if_then_else(k * 3 + i < 4 and Rows[k * 3 + i] > 9, X[i, j], 0)
            T.gemm(x, y, c)
    """,
    "a subscript of two variables needs no LDS": """
        wide = T.alloc_fragment((256, 128), "float32")
        a = T.alloc_shared((256, 16), "float16")
        T.copy(X[0, 0], a)
        T.gemm(a, a[0:128, :], wide, transpose_B=True, clear_accum=True)
        for i, j, k in T.Parallel(256, 32, 4):
            if i >= 200:
                Out[i - 128, j * 4 + k] = wide[i, j * 4 + k]
    """,
    "a row is rotated within itself": """
        for r in T.unroll(16):
            if y[r * 4 + tx // 64 % 4, (tx % 64 + 1) % 64] > 0:
                Out[r * 4 + tx // 64, 64 + tx % 64] = x[r * 4 + tx // 64 % 4, (tx % 64 + 1) % 64]
    """,
    "a negated quotient is divided rightly": """
        back = 16 - tx // 16
        Out[65 + tx // 64, tx % 64] = back % 4 + (64 - tx // 8) // 2 % 2 * 4 + (0 - tx) % 4 // 3 * 8
        Out[110 + tx // 64, tx % 64] = -(tx // 4) // 2 * 64 + (8 - tx // 2 * 2) // 4
        for i, j in T.Parallel(33, 8):
            if j < n:
                Out[70 + i, j] = x[32 - i, j] + (32 - i) % 4
    """,
    "a loop of at most one iteration may run none": """
        rest = n + 41
        for k in T.serial(rest // 64, T.ceildiv(rest, 64)):
            Out[70, tx % 128] = k
        for k in T.serial(T.min(n - 23, 1)):
            T.clear(row)
        for k in T.serial(tx % 2):
            Out[71, tx // 2] = tx
        for k in T.Pipelined((n + 1) % 2, num_stages=2):
            T.gemm(x, y, c)
    """,
    "booleans are reduced": """
        high, some = T.alloc_fragment((64, 64), "bool"), T.alloc_fragment((64,), "bool")
        for i, j in T.Parallel(64, 64):
            high[i, j] = c[i, j] > 40
        T.reduce_max(high, some, dim=0)
        for i in T.Parallel(64):
            row[i] = T.if_then_else(some[i], 1, 0)
    """,
}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize("claim", BODIES)
def test_that(claim, chip):
    body = textwrap.indent(textwrap.dedent(BODIES[claim]), " " * 8)
    outcome = check(FRAME.format(chip=chip, body=body))
    assert outcome.verdict == RIGHT, str(outcome)


@pytest.mark.parametrize("seed", [138, 187, 246, 317, 714, 766, 1932, 2002, 2133, 2707, 2753, 4720])
def test_a_drawn_program_that_once_failed(seed):
    outcome = check(seed)
    assert outcome.verdict == RIGHT, str(outcome)

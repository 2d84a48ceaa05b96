"""The reference against torch, and the programs that it must reject."""

import ast
import math
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from .program import Program
from .reference import Undefined

KERNEL = """
import tilelang.language as T

CHIP, UNORDERED = "gfx942", {unordered}
VALUES = dict(M=40, Rows=[2, 0, 7, 1], n=3)
M = T.dynamic("M")
{settings}

@T.prim_func
def main(
    A: T.Tensor((M, 16), "float16"),
    Rows: T.Tensor((4,), "uint32"),
    C: T.Tensor((16, 16), "float32"),
    D: T.Tensor((128,), "float32"),
    n: T.int32,
):
    with T.Kernel({groups}, threads={threads}) as bx:
        tx = T.get_thread_binding()
        s = T.alloc_shared((16, 16), "float16")
        f = T.alloc_fragment((16, 16), "float32")
        r = T.alloc_fragment((16,), "float32")
        v = T.alloc_var("float32", init=0)
        own = T.alloc_local((2,), "float32")
{body}
"""


def program(body, groups=1, unordered=(), threads=128, settings=""):
    body = textwrap.indent(textwrap.dedent(body), " " * 8)
    options = {"groups": groups, "unordered": unordered, "threads": threads, "settings": settings}
    return Program(KERNEL.format(body=body, **options))


def run(body, **options):
    """A, C and D as they start, and C and D as they end."""
    made = program(body, **options)
    tensors = [*map(made.arguments().get, "ACD"), *map(made.expected.get, "CD")]
    return [torch.from_numpy(tensor).float() for tensor in tensors]


def test_a_loop_of_gemms_reads_zeros_past_the_end():
    a, _, _, c, _ = run("""
        T.clear(f)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(A[Rows[k] * 16, 0], s)
            T.gemm(s, s, f, transpose_A=True)
        T.copy(f, C)
    """)
    assert torch.equal(c, a.T @ a)


def test_reductions_scans_and_views():
    a, _, d_before, c, d = run("""
        T.copy(A[0, 0], f)
        T.fill(r, 1)
        T.reduce_max(f, r, dim=0, clear=False)
        T.cumsum(f, dim=1, reverse=True)
        flat = T.reshape(f, (256,))
        for i, j in T.Parallel(16, 16):
            C[i, j] = flat[j * 16 + i] * r[i]
        T.copy(r, D[120])
    """)
    largest = a[:16].amax(0).clamp(min=1)
    assert torch.equal(c, a[:16].flip(1).cumsum(1).flip(1).T * largest[:, None])
    assert torch.equal(d, torch.cat([d_before[:120], largest[:8]]))


def test_each_iteration_takes_its_own_jumps():
    a, before, _, c, _ = run("""
        for i, j in T.Parallel(16, 16):
            if j > i:
                continue
            for k in T.serial(j):
                if k == n:
                    break
                C[i, j] += A[i, k]
    """)
    sums = torch.stack([a[:16, : min(j, 3)].sum(1) for j in range(16)], 1)
    assert torch.equal(c, before + sums.tril())


def test_threads_finish_a_statement_before_the_next():
    _, _, before, _, d = run("""
        while v < 2:
            v += 1
            other = D[127 - tx]
            if tx % 2 == 1:
                continue
            D[tx] += other
        for k in T.serial(n, 1):
            D[tx] = 0
    """)
    before[::2] += 2 * before.flip(0)[::2]
    assert torch.equal(d, before)


def test_persistent_workgroups_gather_partial_sums():
    a, _, before, _, d = run(
        """
        for p, q in T.Persistent([3, 2], 2, bx):
            for i, j in T.Parallel(16, 8):
                v += A[p * 16 + i, q * 8 + j]
        T.atomic_add(D[0], v)
        """,
        groups=2,
    )
    assert d[0] == before[0] + a.sum()


def test_a_list_filled_through_a_counter_is_defined_but_for_its_order():
    body = """
        for i in T.Parallel(16):
            place = T.atomic_add(Rows[1], 1, return_prev=True)
            D[place] = i
    """
    assert run(body, unordered=["D"])[-1][:16].sort().values.tolist() == list(range(16))
    with pytest.raises(Undefined, match="order of atomics"):
        program(body)


def test_a_constant_is_the_nearest_number_of_its_type():
    made = program(
        f"""
        T.fill(D[0:64], {math.pi})
        T.fill(D[64:128], -0.0)
        """,
        settings="BITWISE = ['D']",
    )
    results = made.arguments() | {"D": np.repeat(np.float32([math.pi, -0.0]), 64)}
    assert made.difference(results) is None
    results["D"][64] = 0.0
    assert made.difference(results).startswith("1 of 128 in D")


def test_threads_in_three_dimensions_have_their_own_arrays():
    _, _, before, _, d = run(
        """
        t = tx + T.get_thread_binding(1) * 16 + T.get_thread_binding(2) * 64
        T.copy(D[t % 64 * 2 : t % 64 * 2 + 2], own)
        D[t] = own[t // 64] + T.get_thread_binding(1)
        """,
        threads=(16, 4, 2),
    )
    assert torch.equal(d, before.view(64, 2).T.flatten() + torch.arange(128) // 16 % 4)


def test_vectors_are_runs_of_scalars():
    _, _, before, _, d = run("""
        pairs = T.view(D, (64,), "float32x2")
        if tx < 64:
            pair = pairs[63 - tx] * T.Broadcast(T.float32(3), 2)
            D[T.Ramp(tx * 2, 1, 2)] = T.Shuffle([pair], [1, 0])
    """)
    assert torch.equal(d, before.flip(0) * 3)


def test_a_named_slice_is_the_slice():
    a, _, _, c, _ = run("""
        T.copy(A[0, 0], s)
        half = s[:, 8:16]
        T.gemm(half, half, f, transpose_B=True, clear_accum=True)
        T.copy(f, C)
    """)
    assert torch.equal(c, a[:16, 8:] @ a[:16, 8:].T)


def test_a_scalar_takes_a_fragments_element_once():
    _, _, before, _, d = run("""
        T.fill(r, 5)
        for k in T.Pipelined(n, num_stages=2):
            D[0] += r[0]
    """)
    assert d[0] == before[0] + 15


def test_overlapping_arguments_are_one_memory():
    overlap = "OVERLAP = ('C', 'D', 16)"
    _, _, _, c, d = run("T.clear(C)\nD[tx] += tx", settings=overlap)
    assert d.tolist() == c[1:9].flatten().tolist() == list(range(128))
    with pytest.raises(Undefined, match="two threads conflict"):
        program("D[tx] = C[tx // 16, tx % 16]", settings=overlap)


EACH = "for i, j in T.Parallel(16, 16):\n    "


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("T.clear(s[0:8, :])\nT.copy(s, C)", "read before it is written"),
        (EACH + "D[i] = j", "two iterations conflict"),
        (EACH + "C[i, j] = C[j, i]", "two iterations conflict"),
        (EACH + "T.atomic_add(D[i], 1)\n    C[i, j] = D[i]", "two iterations conflict"),
        ("D[tx] = D[127 - tx]", "two threads conflict"),
        ("T.clear(s)\nT.copy(s[0:8, :], s[4:12, :])", "two elements of a copy conflict"),
        (EACH + "s[i + n, j] = 0", "out of range"),
        (EACH + "s[i, j] = 2049 + i", "does not fit float16"),
        ("D[tx] = Rows[1] - n", "does not fit uint32"),
        ("T.fill(f, 1 << 21)\nT.reduce_sum(f, r, dim=1)", "a sum may not fit"),
        (EACH + "C[i, j] = tx", "differs between threads"),
        (EACH + "v += i\nD[tx] = v", "share of the sum"),
        (EACH + "v = i\nD[tx] = v", "has no value"),
        ("if tx < 32:\n    T.clear(s)", "part of a wave"),
        ("D[0] += 1", "two threads conflict"),
        ("T.clear(r)\nD[0] = r[0] + tx", "two threads conflict"),
        ("T.clear(own)\n" + EACH + "C[i, j] = own[0]", "read before it is written"),
        ("T.assume(M % 16 == 0)", "assumption is false"),
        ("while v < 1:\n    D[tx] = 0", "does not end"),
    ],
)
def test_an_undefined_program_is_rejected(body, complaint):
    with pytest.raises(Undefined, match=complaint):
        program(body)


def test_workgroups_may_not_share_an_element_that_one_writes():
    with pytest.raises(Undefined, match="two workgroups conflict"):
        program("D[tx] = bx", groups=2)


def test_the_reference_imports_only_numpy_and_the_standard_library():
    imported = set()
    for path in Path(__file__).with_name("reference").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add(node.module)
    assert imported - sys.stdlib_module_names == {"numpy", "ml_dtypes"}

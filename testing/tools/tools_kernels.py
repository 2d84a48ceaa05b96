"""Small kernels with something to report. Each is compiled once."""

import functools
import json
from pathlib import Path

import tilelang
import tilelang.language as T
from gemm_kit import compiled, matmul, target

from tilelang_mfma import report
from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import time_launch

MARKUP = '</script><img src=x onerror="document.title=1">&amp;$x^$'


def line_of(file, comment):
    """`file:line` of the line that ends in this comment."""
    lines = Path(file).read_text("utf-8").splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return f"{file}:{number}"


_FACTS = {}


def facts_of(function, chip="gfx942"):
    """A kernel that several tests use is reported on once."""
    if (key := (function.script(show_meta=True), chip)) not in _FACTS:
        _FACTS[key] = json.loads(report(compiled(function, chip)).json())
    return _FACTS[key]


def earn(topic, function, chip="gfx942", is_checked=False):
    """The advice, and a function that checks the kernel which follows it."""
    before = facts_of(function, chip)
    advice = next((each for each in before["advice"] if each["topic"] == topic), None)
    assert advice, [each["text"] for each in before["advice"]]
    assert advice["source"] in advice["text"] and advice["statement"] in advice["text"]
    assert advice["share"] > 0 and (advice["saves"] is not None) == is_checked

    def follow(changed, **options):
        launches = executable_of(
            tilelang.compile(changed, -1, target=target(chip), **options)
        ).launches()
        after = sum(time_launch(each.sample, each.grid).microseconds for each in launches)
        assert before["microseconds"] - after > (advice["saves"] or 0) / 2

    return advice, follow


@functools.cache
def tuned():
    return compiled(matmul((64, 64, 64), (1216, 1024, 512), tb=True, stages=2))


@functools.cache
def conflicted():
    """Its A tile is kept row-major, and its loop is not pipelined."""

    @T.prim_func
    def main(
        A: T.Tensor((32, 512), "float16"),
        B: T.Tensor((32, 512), "float16"),
        C: T.Tensor((32, 32), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((32, 64), "float16")
            b = T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.annotate_layout({a: T.Layout((32, 64), lambda i, j: [i, j])})
            T.clear(c)
            for i in T.serial(8):
                T.copy(A[0, i * 64], a)  # Loads a.
                T.copy(B[0, i * 64], b)  # Loads b.
                T.gemm_v2(a, b, c, transpose_B=True)  # Reads a.
            T.copy(c, C)

    return compiled(main)


@functools.cache
def two_launches():
    """A GEMM of dynamic height, and then row sums in a kernel with no GEMM."""
    rows = T.dynamic("rows")

    @T.prim_func
    def main(
        A: T.Tensor((rows, 32), "float16"),
        B: T.Tensor((32, 32), "float16"),
        C: T.Tensor((rows, 32), "float32"),
        D: T.Tensor((rows,), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, 32), threads=64) as block:
            a = T.alloc_shared((32, 32), "float16")
            b = T.alloc_shared((32, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.copy(A[block * 32, 0], a)
            T.copy(B, b)
            T.gemm_v2(a, b, c, clear_accum=True)
            T.copy(c, C[block * 32, 0])
        with T.Kernel(T.ceildiv(rows, 16), threads=128) as block:
            c = T.alloc_fragment((16, 32), "float32")
            sums = T.alloc_fragment((16,), "float32")
            T.copy(C[block * 16, 0], c)
            T.reduce_sum(c, sums, dim=1)
            T.copy(sums, D[block * 16])

    return compiled(main, out_idx=None)


@functools.cache
def by_hand():
    emitter = MatrixCoreIntrinEmitter(
        b_transposed=True, block_row_warps=1, block_col_warps=1, target=target("gfx942")
    )

    @T.prim_func
    def main(
        A: T.Tensor((16, 16), "float16"),
        B: T.Tensor((16, 16), "float16"),
        C: T.Tensor((16, 16), "float32"),
    ):
        with T.Kernel(1, threads=64):
            a = T.alloc_shared((16, 16), "float16")
            b = T.alloc_shared((16, 16), "float16")
            a_local = T.alloc_local((4,), "float16")
            b_local = T.alloc_local((4,), "float16")
            c = T.alloc_fragment((16, 16), "float32")
            T.annotate_layout({c: emitter.make_mfma_store_layout(c)})
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            emitter.ldmatrix_a(a_local, a, 0)
            emitter.ldmatrix_b(b_local, b, 0)
            emitter.mfma(a_local, b_local, c)
            T.copy(c, C)

    return compiled(main)


def guarded():
    """It multiplies only if a tensor says so, and reads LDS that nothing wrote if that says 2."""

    @T.prim_func
    def main(
        A: T.Tensor((16, 16), "float16"),
        Mode: T.Tensor((1,), "int32"),
        C: T.Tensor((16, 16), "float32"),
    ):
        with T.Kernel(1, threads=64):
            a = T.alloc_shared((16, 16), "float16")
            c = T.alloc_fragment((16, 16), "float32")
            if Mode[0] == 1:
                T.copy(A, a)
            if Mode[0] > 0:
                T.gemm_v2(a, a, c, clear_accum=True)  # Reads what may be unwritten.
                T.copy(c, C)

    return main

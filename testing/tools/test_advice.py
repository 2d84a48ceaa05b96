"""Each kind of advice is earned by a kernel, and followed. That must save at least half of any
saving that it states, and else some time. `test_causes.py` has the cures that suit any kernel.

The changes are read from the advice's own words wherever those give numbers.
"""

import json
import re

import pytest
import tilelang.language as T
import torch
from gemm_kit import assert_exact, compiled, matmul
from tools_kernels import earn, facts_of, line_of

from benchmarks.workloads.decode_gemm import decode_gemm
from tilelang_mfma import report
from tilelang_mfma.tools.advice import cures
from tilelang_mfma.tools.advice.trials import with_stages

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def number(pattern, advice, default=None):
    found = re.search(pattern, advice["text"])
    return int(found[1]) if found else default


def retiled(advice, tile, threads, stages):
    found = re.search(r"M×N×K (\d+)×(\d+)×(\d+)", advice["text"])
    return (
        tuple(map(int, found.groups())) if found else tile,
        number(r"threads=(\d+)", advice, threads),
        number(r"num_stages=(\d+)", advice, stages),
    )


@pytest.mark.parametrize(
    ("topic", "chip", "size", "tile", "threads"),
    [
        ("grid", "gfx942", (256, 256, 512), (128, 128, 64), 256),
        ("padding", "gfx950", (4, 7168, 512), (128, 32, 64), 256),
        ("stall", "gfx950", (1024, 2048, 512), (32, 32, 64), 256),
        ("stall", "gfx90a", (160, 352, 512), (16, 32, 32), 128),
    ],
)
def test_a_better_tile(topic, chip, size, tile, threads):
    advice, follow = earn(topic, matmul(tile, size, tb=True, threads=threads, stages=2), chip)
    assert advice["buffers"] == ["a", "b", "c"]
    tile, threads, stages = retiled(advice, tile, threads, 2)
    follow(matmul(tile, size, tb=True, threads=threads, stages=stages))


def test_a_decode_is_sent_one_way_until_nothing_is_left():
    setting, times = ((4, 128, 128), 256, 2), []
    while len(times) < 4:
        (_, n, k), threads, stages = setting
        facts = facts_of(decode_gemm(4, 7168, 2048, "bfloat16", n, k, stages, threads))
        times.append(facts["microseconds"])
        (advice,) = [a for a in facts["advice"] if re.search("M×N×K|threads=", a["text"])] or [None]
        if advice is None:
            break
        setting = retiled(advice, *setting)
    assert 1 < len(times) < 4 and times == sorted(set(times), reverse=True)


def test_a_deep_decode_is_spread_over_more_compute_units():
    shape = (4, 7168, 2048, "bfloat16")
    advice, follow = earn("grid", decode_gemm(*shape))
    (_, n, k), threads, stages = retiled(advice, (4, 64, 128), 256, 4)
    follow(decode_gemm(*shape, n, k, stages, threads))


def test_a_good_gemm_gets_none():
    good = matmul((128, 128, 64), (2432, 4096, 512), tb=True, out="float16", stages=2)
    assert [advice["topic"] for advice in facts_of(good)["advice"]] == ["none"]


def test_a_tile_that_is_a_chunk_of_the_algorithm_is_left_alone():
    @T.prim_func
    def main(X: T.Tensor((256, 256), "float16"), Gram: T.Tensor((256, 128), "float32")):
        with T.Kernel(2, threads=256) as chunk:
            x = T.alloc_shared((128, 64), "float16")
            gram = T.alloc_fragment((128, 128), "float32")
            T.clear(gram)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(X[chunk * 128, k * 64], x)
                T.gemm_v2(x, x, gram, transpose_B=True)
            T.copy(gram, Gram[chunk * 128, 0])

    assert not any("M×N×K" in advice["text"] for advice in facts_of(main)["advice"])


def test_splitting_a_long_k():
    def summed(parts):
        @T.prim_func
        def main(
            A: T.Tensor((16, 16384), "float16"),
            B: T.Tensor((16, 16384), "float16"),
            C: T.Tensor((16, 16), "float32"),
        ):
            with T.Kernel(parts, threads=64) as part:
                a = T.alloc_shared((16, 256), "float16")
                b = T.alloc_shared((16, 256), "float16")
                c = T.alloc_fragment((16, 16), "float32")
                T.clear(c)
                for k in T.Pipelined(64 // parts, num_stages=2):  # The long sum.
                    T.copy(A[0, (part * (64 // parts) + k) * 256], a)
                    T.copy(B[0, (part * (64 // parts) + k) * 256], b)
                    T.gemm_v2(a, b, c, transpose_B=True)
                T.atomic_add(C, c)

        return main

    advice, follow = earn("split", summed(1))
    assert advice["source"] == line_of(__file__, "The long sum.")
    assert "last bits may change" in advice["text"]
    follow(summed(number(r"among (\d+) times", advice)))


def chain(rows, heads, length=512, causal=False, longest_first=False):
    """Attention with no softmax. A causal one ends in an atomic, so its grid keeps its order."""
    blocks = length // rows
    grid, shape = (heads, blocks) if longest_first else (blocks, heads), (heads, length, 64)

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        Done: T.Tensor((heads,), "int32"),
        Out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(*grid, threads=256) as (x, y):
            block = blocks - 1 - y if longest_first else x
            head = x if longest_first else y
            q = T.alloc_fragment((rows, 64), "float16")
            k = T.alloc_shared((64, 64), "float16")
            s = T.alloc_fragment((rows, 64), "float32")
            p = T.alloc_fragment((rows, 64), "float16")
            out = T.alloc_fragment((rows, 64), "float32")
            T.copy(Q[head, block * rows, 0], q)
            T.clear(out)
            for i in T.Pipelined(((block + 1) * rows if causal else length) // 64, num_stages=2):
                T.copy(K[head, i * 64, 0], k)
                T.gemm_v2(q, k, s, transpose_B=True, clear_accum=True)
                T.copy(s, p)
                T.gemm_v2(p, k, out)
            T.copy(out, Out[head, block * rows, 0])
            if causal and T.get_thread_binding() == 0:
                T.atomic_add(Done[head], 1)

    return main


@pytest.mark.parametrize(("topic", "rows", "heads"), [("grid", 128, 2), ("padding", 16, 76)])
def test_the_rows_of_a_chain_of_gemms(topic, rows, heads):
    advice, follow = earn(topic, chain(rows, heads))
    assert advice["buffers"] == ["s", "out"]
    follow(chain(number(r"(\d+) rows in place", advice), heads))


def test_starting_the_longest_workgroups_first():
    advice, follow = earn("order", chain(128, 80, 1024, causal=True))
    assert (
        "first axis" in advice["text"] and "last axis and count that index down" in advice["text"]
    )
    follow(chain(128, 80, 1024, causal=True, longest_first=True))


def test_smaller_blocks_without_a_gemm():
    def doubled(blocks):
        size = 2**17 // blocks

        @T.prim_func
        def main(X: T.Tensor((2**17,), "float32"), Y: T.Tensor((2**17,), "float32")):
            with T.Kernel(blocks, threads=256) as block:
                for i in T.Parallel(size):
                    Y[block * size + i] = X[block * size + i] * 2

        return main

    advice, follow = earn("grid", doubled(2))
    follow(doubled(2 * number(r"launch (\d+) times", advice)))


def looped(stages=2, chase=False, in_place=False, annotate=None):
    """A workgroup for each compute unit, with any of these flaws."""

    @T.prim_func
    def main(
        A: T.Tensor((304 * 64, 1024), "float16"),
        B: T.Tensor((64, 1024), "float16"),
        C: T.Tensor((304 * 64, 1024), "float16"),
    ):
        with T.Kernel(304, threads=256) as block:
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            if annotate is not None:
                T.annotate_layout(annotate(a, c))
            T.clear(c)
            column = T.alloc_var("int32", init=0)
            for k in T.Pipelined(16, num_stages=stages):  # Main loop.
                T.copy(A[block * 64, column if chase else k * 64], a)  # Loads a.
                T.copy(B[0, k * 64], b)
                if chase:
                    column += T.if_then_else(a[0, 0] > 1, 128, 64)
                T.gemm_v2(a, b, c, transpose_B=True)  # The GEMM.
                if in_place is not False:
                    T.copy(c, (A if in_place == "A" else C)[block * 64, 960 - k * 64])
            T.copy(c, C[block * 64, 0])

    return main


@pytest.mark.parametrize(
    ("flaw", "words", "mended"),
    [
        ({"chase": True}, "addresses that the loop's variable decides", {}),
        ({"in_place": "A"}, "write to another tensor", {"in_place": "C"}),
    ],
)
def test_prefetching(flaw, words, mended):
    advice, follow = earn("prefetch", looped(**flaw))
    assert words in advice["text"] and line_of(__file__, "Main loop.") in advice["text"]
    assert (advice["source"], advice["buffers"]) == (line_of(__file__, "Loads a."), ["a"])
    follow(looped(**mended))


def shallow(stages):
    """Its tile is a chunk of the algorithm, so only its stages can change."""

    @T.prim_func
    def main(X: T.Tensor((304 * 32, 1024), "float16"), Gram: T.Tensor((304 * 32, 32), "float32")):
        with T.Kernel(304, threads=64) as chunk:
            x, gram = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.clear(gram)
            for k in T.Pipelined(32, num_stages=stages):
                T.copy(X[chunk * 32, k * 32], x)
                T.gemm_v2(x, x, gram, transpose_B=True)
            T.copy(gram, Gram[chunk * 32, 0])

    return main


def test_more_stages():
    advice, follow = earn("prefetch", shallow(2), is_checked=True)
    follow(shallow(number(r"num_stages=(\d+)", advice)))


def test_a_change_that_does_not_pay_is_not_advised(monkeypatch):
    monkeypatch.setattr(cures, "with_stages", lambda loop, _: with_stages(loop, 0))
    first = json.loads(report(compiled(shallow(2))).json())["advice"][0]
    assert first["text"].endswith(cures.GENERAL["prefetch"]) and first["saves"] is None


def test_dropping_a_layout_that_conflicts():
    plain = looped(annotate=lambda a, c: {a: T.Layout((64, 64), lambda i, j: [i, j])})
    advice, follow = earn("bank-conflicts", plain, "gfx950", is_checked=True)
    assert "Drop `a` from T.annotate_layout" in advice["text"]
    assert advice["source"] == line_of(__file__, "The GEMM.")
    follow(looped())


def test_dropping_a_layout_that_has_to_be_converted():
    rows = T.Fragment((64, 64), lambda i, j: (i * 4 + j // 16, j % 16))
    advice, follow = earn("conversion", looped(annotate=lambda a, c: {c: rows}), is_checked=True)
    assert "drop `c` from T.annotate_layout" in advice["text"]
    follow(looped())


def test_padding_the_rows_of_a_shared_buffer():
    def row_sums(stride=None):
        @T.prim_func
        def main(X: T.Tensor((304, 128, 64), "float32"), Y: T.Tensor((304, 128), "float32")):
            with T.Kernel(304, threads=128) as block:
                x = T.alloc_shared((128, 64), "float32")
                total = T.alloc_var("float32", init=0)
                if stride:
                    T.annotate_layout({x: T.Layout((128, 64), lambda i, j: i * stride + j)})
                lane = T.get_thread_binding()
                T.copy(X[block, 0, 0], x)
                for j in T.serial(64):
                    total += x[lane, j]  # Down a column.
                Y[block, lane] = total

        return main

    advice, follow = earn("bank-conflicts", row_sums(), is_checked=True)
    assert (advice["source"], advice["buffers"]) == (line_of(__file__, "Down a column."), ["x"])
    follow(row_sums(number(r"x: T.Layout\(\(128, 64\), lambda i, j: i \* (\d+) \+ j\)", advice)))


def squared(size, threads):
    """Holds a fragment of `size` numbers through a loop. Naming a schedule keeps its threads."""
    blocks = 304 * 160 * 1024 // size

    @T.prim_func
    def main(X: T.Tensor((size,), "float32"), Y: T.Tensor((blocks, size), "int8")):
        with T.Kernel(blocks, threads=threads) as block:
            x = T.alloc_fragment((size,), "float32")
            T.copy(X, x)
            for k in T.serial(block % 2 + 24, annotations={"schedule": "compiler"}):
                for i in T.Parallel(size):
                    x[i] = x[i] * x[i] + k
            T.copy(x, Y[block, :])

    return main


@pytest.mark.parametrize(
    ("flawed", "words", "mended"),
    [
        ((320 * 64, 64), "threads=256", (320 * 64, 256)),
        ((160 * 1024, 1024), "halve `x` along its longer axis", (80 * 1024, 1024)),
    ],
)
def test_ending_spills(flawed, words, mended):
    advice, follow = earn("scratch", squared(*flawed), is_checked="threads" in words)
    assert words in advice["text"]
    follow(squared(*mended))


def test_moving_an_array_out_of_scratch():
    def histogram(shared):
        @T.prim_func
        def main(Bins: T.Tensor((64, 64), "int32"), Out: T.Tensor((304, 64), "int32")):
            with T.Kernel(304, threads=64) as block:
                lane = T.get_thread_binding()
                table = (
                    T.alloc_shared((128, 64), "int32") if shared else T.alloc_local(128, "int32")
                )
                own = (lane,) * shared
                for i in T.serial(128):
                    table[(i, *own)] = i
                at = T.alloc_var("int32", init=Bins[0, lane])
                for i in T.serial(64):
                    table[((at + i) % 128, *own)] += 1
                    at = table[(at % 128, *own)]
                Out[block, lane] = at

        return main

    advice, follow = earn("scratch", histogram(False))
    assert advice["buffers"] == ["table"] and "T.alloc_shared((128, 64)" in advice["text"]
    follow(histogram(True))


def weights(dtype, cast=False):
    """Its GEMM takes fp8, or else the kernel casts that first."""
    operand = "bfloat16" if cast else dtype

    @T.prim_func
    def main(
        X: T.Tensor((32, 512), operand),
        W: T.Tensor((256 * 32, 512), dtype),
        Y: T.Tensor((32, 256 * 32), "float16"),
    ):
        with T.Kernel(256, threads=256) as block:
            x = T.alloc_shared((32, 64), operand)
            w = T.alloc_shared((32, 64), operand)
            y = T.alloc_fragment((32, 32), "float32")
            T.clear(y)
            for k in T.Pipelined(8, num_stages=2):
                T.copy(X[0, k * 64], x)
                T.copy(W[block * 32, k * 64], w)
                T.gemm_v2(x, w, y, transpose_B=True)
            T.copy(y, Y[0, block * 32])

    return main


@pytest.mark.parametrize(
    ("chip", "dtype", "cast", "words"),
    [
        ("gfx942", "float8_e4m3fn", False, "Halve the values and double the scales"),
        ("gfx942", "float8_e4m3fn", True, "Halve the values and double the scales"),
        ("gfx950", "float8_e5m2fnuz", False, "values below 2**-14 lose their last bit"),
        ("gfx90a", "float8_e4m3fn", False, "holds each exactly"),
    ],
)
def test_storing_the_chips_own_type(chip, dtype, cast, words):
    advice, follow = earn("widening", weights(dtype, cast), chip)
    assert words in advice["text"] and set(advice["buffers"]) == {"W", *"X" * (not cast)}
    follow(weights(re.search(r"Store the values as (\w+)", advice["text"])[1], cast))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_the_recipe_for_ocp_fp8_keeps_every_finite_value(dtype):
    advice, _ = earn("widening", weights(dtype))
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(getattr(torch, dtype)).float()
    kind = getattr(torch, re.search(r"\(torch\.(\w+)\)", advice["text"])[1])
    kept = values.to(kind).float()
    if minus_zero := re.search(r"set each byte (0x\w+) .* to 0, then .view", advice["text"]):
        kept = 2 * torch.where(codes == int(minus_zero[1], 16), 0, codes).view(kind).float()
    assert_exact(kept[values.isfinite()], values[values.isfinite()])

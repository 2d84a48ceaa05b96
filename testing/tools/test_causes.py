"""Kernels with no GEMM and one flaw each, which no compiler can mend.

The report must name the flaw first, at its line, and following its cure must be faster.
"""

from dataclasses import replace

import pytest
import tilelang.language as T
from pytest import approx
from tools_kernels import earn, facts_of, line_of, tuned

from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim.timing import time_launch
from tilelang_mfma.sim.timing.estimates import Replay
from tilelang_mfma.tools import profile
from tilelang_mfma.tools.advice.cures import GENERAL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNITS, F32 = 304, "float32"


def vector(mended):
    @T.prim_func
    def main(X: T.Tensor((UNITS, 256), F32), Y: T.Tensor((UNITS, 256), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            x, total = T.alloc_fragment((256,), F32), T.alloc_fragment((256,), F32)
            T.copy(X[b, :], x)
            T.clear(total)
            for k in T.serial(32):
                for i in T.Parallel(256):
                    total[i] += T.exp2(x[i] * k) if mended else T.pow(x[i], k + 0.5)  # vector
            T.copy(total, Y[b, :])

    return main


def prefetch(mended):
    """Follows eight linked lists, in turn or at once."""
    turns, lists = (1, 8) if mended else (8, 1)

    @T.prim_func
    def main(Next: T.Tensor((UNITS, 8, 64), "int32"), Out: T.Tensor((UNITS, 8, 64), "int32")):
        with T.Kernel(UNITS, threads=64) as b:
            at = T.alloc_fragment((lists, 64), "int32")
            for turn in T.serial(turns):
                for n, i in T.Parallel(lists, 64):
                    at[n, i] = i
                for _ in T.serial(40):
                    for n, i in T.Parallel(lists, 64):
                        at[n, i] = Next[b, turn + n, at[n, i] & 63]  # prefetch
                T.copy(at, Out[b, turn : turn + lists, :])

    return main


def latency(mended):
    size = 1024 if mended else 64

    @T.prim_func
    def main(X: T.Tensor((2**20,), "int8"), Y: T.Tensor((2**20,), "int8")):
        with T.Kernel(2**20 // size, threads=64) as b:
            T.annotate_occupancy(1)
            tile = T.alloc_shared((2**15 + 1024,), "int8")
            T.copy(X[b * size : (b + 1) * size], tile[:size])  # latency
            for i in T.Parallel(size):
                Y[b * size + i] = tile[size - 1 - i]

    return main


def coalescing(mended):
    """Sums the rows of X, a thread to each, or the columns of its transpose."""
    shape = (UNITS, 64, 256) if mended else (UNITS, 256, 64 * 32)

    @T.prim_func
    def main(X: T.Tensor(shape, F32), Y: T.Tensor((UNITS, 256), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            t, total = T.get_thread_binding(), T.alloc_var(F32, init=0)
            for k in T.serial(64):
                total += X[b, k, t] if mended else X[b, t, k * 32]  # coalescing
            Y[b, t] = total

    return main


def atomics(mended):
    @T.prim_func
    def main(X: T.Tensor((UNITS, 32, 256), F32), Sum: T.Tensor((256,), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            x, part = T.alloc_fragment((32, 256), F32), T.alloc_fragment((256,), F32)
            T.copy(X[b, :, :], x)
            if mended:
                T.reduce_sum(x, part, dim=0)
                T.atomic_add(Sum, part)
            else:
                for k, i in T.Parallel(32, 256):
                    T.atomic_add(Sum[i], x[k, i])  # atomics

    return main


def memory(mended):
    stored = "float16" if mended else F32

    @T.prim_func
    def main(X: T.Tensor((2048, 4096), "float16"), Y: T.Tensor((2048, 4096), stored)):
        with T.Kernel(2048, threads=256) as b:
            x = T.alloc_fragment((4096,), "float16")
            T.copy(X[b, :], x)
            T.copy(x, Y[b, :])  # memory

    return main


def scratch(mended):
    """Each thread holds 160 numbers at once, or 80 twice, and has 128 registers."""
    turns, size = (2, 80) if mended else (1, 160)

    @T.prim_func
    def main(X: T.Tensor((160, 1024), F32), Y: T.Tensor((UNITS, 1024), F32)):
        with T.Kernel(UNITS, threads=1024) as b:
            t, total = T.get_thread_binding(), T.alloc_var(F32, init=0)
            own = T.alloc_local((size,), F32)
            for turn in T.serial(turns):
                for i in T.unroll(size):
                    own[i] = X[turn * size + i, t]
                for _ in T.serial(4):
                    for i in T.unroll(size):
                        total = total * own[i] + 1  # scratch
            Y[b, t] = total

    return main


def bank_conflicts(mended):
    @T.prim_func
    def main(X: T.Tensor((UNITS, 8192), F32), Y: T.Tensor((UNITS, 256), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            tile, total = T.alloc_shared((8192,), F32), T.alloc_var(F32, init=0)
            t = T.get_thread_binding()
            T.copy(X[b, :], tile)
            for k in T.serial(128):
                total += tile[(k * 256 + t if mended else t * 32 + k * 33) % 8192]  # bank-conflicts
            Y[b, t] = total

    return main


def lds(mended):
    """Each thread picks among two numbers of its own, in LDS or in registers."""

    @T.prim_func
    def main(X: T.Tensor((UNITS, 64), "int32"), Y: T.Tensor((UNITS, 64), "int32")):
        with T.Kernel(UNITS, threads=64) as b:
            tile, t = T.alloc_shared((2, 64), "int32"), T.get_thread_binding()
            at, first = T.alloc_var("int32", init=0), X[b, t]
            tile[0, t], tile[1, t] = first, ~first
            for _ in T.serial(400):
                at = (first ^ -(at & 1)) if mended else tile[at & 1, t]  # lds
            Y[b, t] = at

    return main


def barrier(mended):
    @T.prim_func
    def main(X: T.Tensor((UNITS, 256), F32), Y: T.Tensor((UNITS, 256), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            t = T.get_thread_binding()
            x = T.alloc_var(F32, init=X[b, t])
            for _ in T.unroll(256):
                x = x * x
                if not mended:
                    T.sync_threads()  # barrier
            Y[b, t] = x

    return main


def control(mended):
    steps = 8 if mended else 1

    @T.prim_func
    def main(X: T.Tensor((UNITS, 64), F32), Y: T.Tensor((UNITS, 64), F32)):
        with T.Kernel(UNITS, threads=64) as b:
            t = T.get_thread_binding()
            x, left = T.alloc_var(F32, init=X[b, t]), T.alloc_var("int32", init=0)
            while left * left < 512 * 512 + b:  # control
                for _ in T.unroll(steps):
                    x = x * x
                left += steps
            Y[b, t] = x

    return main


@pytest.mark.parametrize("topic", GENERAL)
def test_the_largest_cause_comes_first_with_a_cure_that_works(topic):
    kernel = globals()[topic.replace("-", "_")]
    advice, follow = earn(topic, kernel(mended=False))
    facts = facts_of(kernel(mended=False))
    assert advice == facts["advice"][0] and advice["text"].endswith(GENERAL[topic])
    assert advice["source"] == line_of(__file__, topic)
    assert f"take {advice['share']:.0%} of the time" in advice["text"]
    causes = facts["kernels"][0]["causes"]
    assert (causes[0]["topic"], causes[0]["source"]) == (topic, advice["source"])
    follow(kernel(mended=True))


def test_fast_maths_is_tried():
    @T.prim_func
    def main(X: T.Tensor((UNITS, 1024), F32), Y: T.Tensor((UNITS, 1024), F32)):
        with T.Kernel(UNITS, threads=256) as b:
            x = T.alloc_fragment((1024,), F32)
            T.copy(X[b, :], x)
            for _ in T.serial(32):
                for i in T.Parallel(1024):
                    x[i] = T.exp(x[i])
            T.copy(x, Y[b, :])

    advice, follow = earn("vector", main, is_checked=True)
    assert '{"tl.enable_fast_math": True}' in advice["text"]
    follow(main, pass_configs={"tl.enable_fast_math": True})


def test_a_fragment_that_is_read_across_threads():
    def mixed(across):
        @T.prim_func
        def main(X: T.Tensor((UNITS, 32, 32), F32), Y: T.Tensor((UNITS, 32, 32), F32)):
            with T.Kernel(UNITS, threads=256) as b:
                x, y = T.alloc_fragment((32, 32), F32), T.alloc_fragment((32, 32), F32)
                T.copy(X[b, :, :], x)
                for _ in T.serial(64):
                    for i, j in T.Parallel(32, 32):
                        y[i, j] = x[i, j] * (x[j, i] if across else x[i, j])
                    T.copy(y, x)
                T.copy(x, Y[b, :, :])

        return main

    advice, follow = earn("conversion", mixed(True))
    assert "`x` goes through LDS, as " in advice["text"]
    follow(mixed(False))


def chased(workgroups, words=64, steps=40):
    """Waits for one load after another, so that only more workgroups at a time can help."""

    @T.prim_func
    def main(Next: T.Tensor((workgroups, 64), "int32"), Out: T.Tensor((workgroups, 64), "int32")):
        with T.Kernel(workgroups, threads=64) as b:  # The kernel.
            table, t = T.alloc_shared((words,), "int32"), T.get_thread_binding()
            at = T.alloc_var("int32", init=t)
            for _ in T.serial(steps):
                at = Next[b, at & 63]
            table[words - 1 - t] = at
            Out[b, t] = table[words - 64 + t]

    return main


def test_a_few_bytes_that_cost_a_workgroup():
    advice, follow = earn("occupancy", chased(2 * UNITS, 2**13 + 128))
    assert advice["source"] == line_of(__file__, "The kernel.") and advice["buffers"] == ["table"]
    assert "33,280 bytes of LDS, 512 too many for 2" in advice["text"]
    before, after = (facts_of(chased(2 * UNITS, n))["microseconds"] for n in (2**13 + 128, 2**13))
    assert advice["share"] == approx(1 - after / before, abs=0.02)
    follow(chased(2 * UNITS, 2**13))
    idle = facts_of(chased(UNITS, 2**13 + 128))["advice"]
    assert "occupancy" not in [advice["topic"] for advice in idle], "no second workgroup waits"


def test_a_few_registers_that_cost_a_workgroup():
    def holding(occupancy):
        @T.prim_func
        def main(Next: T.Tensor((4, 132, 256), "int32"), Out: T.Tensor((4 * UNITS, 256), "int32")):
            with T.Kernel(4 * UNITS, threads=256) as b:
                T.annotate_occupancy(occupancy)
                held, t = T.alloc_local((128,), "int32"), T.get_thread_binding()
                at = T.alloc_var("int32", init=t)
                for i in T.unroll(128):
                    held[i] = Next[b % 4, i, t]
                for _ in T.serial(60):
                    at = Next[b % 4, 0, at & 255]
                    T.sync_threads()
                for i in T.unroll(128):
                    at = at * 3 ^ held[i]
                Out[b, t] = at

        return main

    advice, follow = earn("occupancy", holding(None), is_checked=True)
    assert "registers a lane" in advice["text"] and "T.annotate_occupancy(4)" in advice["text"]
    follow(holding(4))


def test_a_last_round_that_is_nearly_empty():
    advice, follow = earn("grid", chased(UNITS + 1, 2**14))
    assert f"their number a multiple of {UNITS}" in advice["text"]
    follow(chased(UNITS, 2**14, steps=41))


def test_the_causes_add_up_to_the_time():
    facts = facts_of(vector(mended=False))
    (kernel,) = facts["kernels"]
    listed = sum(cause["microseconds"] for cause in kernel["causes"])
    assert listed == approx(facts["microseconds"] - facts["time"]["parts"]["launch"], rel=0.02)


def test_watching_the_model_changes_none_of_its_times():
    (launch,) = executable_of(tuned()).launches()
    time = time_launch(launch.sample, launch.grid)
    plain, watched = (
        replay(time.run).estimate(4, time.latencies, staggered=True)
        for replay in (Replay, profile._Profiled)
    )
    assert replace(watched, stalls=()) == replace(plain, stalls=())


def test_a_barrier_is_blamed_on_what_its_late_wave_waits_for():
    @T.prim_func
    def main(
        Next: T.Tensor((UNITS, 64), "int32"),
        Y: T.Tensor((UNITS, 256), F32),
    ):
        with T.Kernel(UNITS, threads=256) as b:
            t, total = T.get_thread_binding(), T.alloc_var(F32, init=0)
            at = T.alloc_var("int32", init=t)
            for _ in T.serial(40):
                if t < 64:
                    at = Next[b, at & 63]  # One wave loads.
                    total += at
                T.sync_threads()
            Y[b, t] = total

    (first, *_) = facts_of(main)["kernels"][0]["causes"]
    assert (first["topic"], first["source"]) == ("prefetch", line_of(__file__, "One wave loads."))
    assert first["share"] > 0.7 and first["text"].startswith("global_load")


def test_a_wait_is_blamed_on_the_load_whose_result_is_wanted():
    """Loads return in order, so a wait for the pointer is also one for the tile before it."""

    @T.prim_func
    def main(
        X: T.Tensor((UNITS, 24, 64, 64), "float16"),
        Next: T.Tensor((256,), "int32"),
        Y: T.Tensor((UNITS, 64, 64), F32),
    ):
        with T.Kernel(UNITS, threads=256) as b:
            x, y = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), F32)
            at = T.alloc_fragment((64,), "int32")
            T.clear(y)
            T.clear(at)
            for k in T.Pipelined(24, num_stages=2):
                T.copy(X[b, k, 0, 0], x)
                for i in T.Parallel(64):
                    at[i] = Next[(Next[(Next[(at[i] + i) & 255] + i) & 255] + i) & 255]
                T.gemm(x, x, y, transpose_B=True)
                for i, j in T.Parallel(64, 64):
                    y[i, j] += at[i]
            T.copy(y, Y[b, 0, 0])

    waits = [
        cause for cause in facts_of(main)["kernels"][0]["causes"] if cause["topic"] == "prefetch"
    ]
    assert "at[i] = Next[" in waits[0]["statement"]
    assert waits[0]["share"] > 5 * sum(cause["share"] for cause in waits[1:])

"""Each stage's text and verifier, and that the plan alone decides the code."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
from gemm_kit import matmul, target
from tvm import tirx
from tvm.ir import structural_equal
from tvm.target import Target

import examples.gemm
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.kernel import emit_kernel
from tilelang_mfma.plan.budget import Concession
from tilelang_mfma.program.launch import AXES, ROOT, axes_of
from tilelang_mfma.program.nodes import Gemm, Loop, expand
from tilelang_mfma.schedule.steps import Do
from tilelang_mfma.seams.passes import plans_of
from tilelang_mfma.seams.stages import watching
from tilelang_mfma.tools.cli import main
from tilelang_mfma.tools.stages import STAGES, verify
from tilelang_mfma.tools.stages.playing import BrokenStage

TILE, SIZE = (128, 128, 64), (256, 256, 512)


def stages_of(function, chip="gfx942"):
    found = {}
    with watching(found.__setitem__):
        source = tilelang.lower(function, target=target(chip)).kernel_source
    return found | {"hip": re.sub(r"\bmain\w*", "main", source)}


@pytest.fixture(scope="module")
def gemm():
    return stages_of(matmul(TILE, SIZE, tb=True, stages=2), "gfx950")


def test_a_kernel_goes_through_every_stage_in_order(gemm):
    assert [*gemm] == [*STAGES, "hip"]


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_of_the_plain_gemm_fits_a_screen(gemm, stage):
    assert 5 < len(STAGES[stage].text(gemm[stage]).splitlines()) <= 30


def test_the_manual_shows_what_the_stages_print():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    found = stages_of(examples.gemm.matmul(4096, 4096, 4096))
    for stage in ("program", "plan", "schedule", "thread"):
        assert f"```text\n{STAGES[stage].text(found[stage])}\n```" in manual


def with_nodes(value, kind, change):
    nodes = expand(value.nodes, lambda node: [change(node) if isinstance(node, kind) else node])
    return replace(value, nodes=nodes)


def unnamed_loop(program):
    other = tirx.Var("other", "int32")
    return with_nodes(
        program, Loop, lambda n: replace(n, header=ir.with_loop(n.header, loop_var=other))
    )


def transposed_fragments(plan):
    return replace(plan, fragments={b: d.transposed() for b, d in plan.fragments.items()})


def all_at_zero(plan):
    spaces = {data: replace(s, bytes=range(len(s.bytes))) for data, s in plan.spaces.items()}
    return replace(plan, spaces=spaces)


def with_schedule(plan, **changes):
    return replace(plan, schedules={n: replace(s, **changes) for n, s in plan.schedules.items()})


def without(do):
    def broken(plan):
        ((_, schedule),) = plan.schedules.items()
        steady = tuple(event for event in schedule.order.steady if event.do is not do)
        return with_schedule(plan, order=schedule.order._replace(steady=steady))

    return broken


def masked_barriers(code):
    thread = axes_of(code)[AXES[0]].variable

    def mask(stmt):
        return (
            ir.when([thread < 64], stmt) if helpers.BARRIER_AFTER_LDS.is_called_by(stmt) else None
        )

    return ir.rewrite(code, mask, "Evaluate")


def renamed_root(launch):
    return ir.rewrite(
        launch,
        lambda b: ir.with_block(b, name_hint="other") if b.name_hint == ROOT else None,
        "SBlock",
    )


@pytest.mark.parametrize(
    ("stage", "break_it", "fault"),
    [
        ("tir", renamed_root, "no root block"),
        ("program", unnamed_loop, "i is not defined"),
        ("plan", transposed_fragments, "needs c in another layout"),
        ("plan", all_at_zero, "overlap in LDS"),
        (
            "plan",
            lambda plan: with_nodes(plan, Gemm, lambda n: replace(n, tiling=None)),
            "no tiling",
        ),
        ("schedule", lambda plan: replace(plan, schedules={}), "no schedule"),
        ("schedule", without(Do.WAIT_VMCNT), "before it has arrived"),
        ("schedule", without(Do.BARRIER), "a tile is"),
        ("thread", masked_barriers, "only some threads meet a barrier"),
    ],
)
def test_a_verifier_finds_what_is_broken(gemm, stage, break_it, fault):
    with pytest.raises(BrokenStage, match=fault):
        verify(stage, break_it(gemm[stage]))


def test_the_users_tir_is_not_one_threads(gemm):
    with pytest.raises(BrokenStage, match="a tile operator is left"):
        verify("thread", gemm["tir"])


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_plans_are_equal_just_if_their_code_is(chip):
    hints = [
        {},
        {"stages": 1},
        {"stages": 3},
        {"k_pack": 2},
        {"policy": T.GemmWarpPolicy.FullRow},
        {"schedule": "interleaved"},
        {"schedule": "alternating"},
        {"schedule": "compiler"},
        {"occupancy": 1},
        {"dtype": "bfloat16"},
    ]
    found = [stages_of(matmul(TILE, SIZE, tb=True, **{"stages": 2} | h), chip) for h in hints]
    plans, sources = ([stages[name] for stages in found] for name in ("schedule", "hip"))
    assert [*map(plans.index, plans)] == [*map(sources.index, sources)]
    assert 4 < len({*plans}) < len(hints)


def test_the_code_comes_from_the_plan_alone(gemm):
    plan = gemm["schedule"]

    def is_the_same(plan):
        return structural_equal(emit_kernel(plan), gemm["thread"], map_free_vars=True)

    ((_, schedule),) = plan.schedules.items()
    assert is_the_same(plan)
    assert not is_the_same(with_schedule(plan, unroll=2))
    assert not is_the_same(with_schedule(plan, in_agprs=True))
    assert not is_the_same(with_schedule(plan, order=schedule.order._replace(epilogue=None)))


def two_halves(rows):
    """A loop that uses one large tile, and then another."""

    @T.prim_func
    def main(X: T.Tensor((8, rows, 128), "float32"), Y: T.Tensor((8, rows, 128), "float32")):
        with T.Kernel(1, threads=256):
            first, second = (
                T.alloc_shared((rows, 128), "float32"),
                T.alloc_shared((rows, 128), "float32"),
            )
            for k in T.serial(8):
                T.copy(X[k, :, :], first)
                T.copy(first, Y[k, :, :])
                T.copy(Y[7 - k, :, :], second)
                T.copy(second, X[k, :, :])

    return main


def looked_up(rows):
    """Reads a fragment at places that a table gives, which takes a copy of it in LDS."""

    @T.prim_func
    def main(X: T.Tensor((rows, 128), "float32"), At: T.Tensor((rows,), "int32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((rows, 128), "float32")
            T.copy(X, x)
            for i, j in T.Parallel(rows, 128):
                X[i, j] = x[At[i], j]

    return main


@pytest.mark.parametrize(
    ("function", "concessions"),
    [
        (lambda: two_halves(64), set()),
        (lambda: two_halves(96), {Concession.SHARED_BYTES}),
        (lambda: looked_up(64), set()),
        (lambda: looked_up(256), {Concession.CHUNKED_COPIES}),
    ],
)
def test_a_plan_makes_only_the_concessions_that_it_needs(function, concessions):
    (plan,) = plans_of(function(), Target(target("gfx942")))[1]
    assert plan.budget.concessions == concessions


SCRIPT = """
import tilelang.language as T

def gemm(schedule=None):
    @T.prim_func
    def main(A: T.Tensor((64, 256), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2, annotations={"schedule": schedule}):
                T.copy(A[0, k * 64], a)
                T.gemm_v2(a, a, c, transpose_B=True)
            T.copy(c, C)
    return main
"""


@pytest.mark.parametrize(
    ("arguments", "printed", "status"),
    [
        ([], ["program", "plan", "schedule"], 0),
        (["--arch", "gfx942", "assembly", "tir", "hip"], ["tir", "hip", "assembly"], 0),
        (["--arg", "schedule=ping-pong"], ["program", "plan"], 1),
    ],
)
def test_the_command_prints_the_stages_that_a_kernel_reaches(
    arguments, printed, status, tmp_path, capsys
):
    (script := tmp_path / "kernel.py").write_text(SCRIPT)
    assert main(["stages", f"{script}:gemm", *arguments]) == status
    out, err = capsys.readouterr()
    assert [line[3:] for line in out.splitlines() if line.startswith("== ")] == printed
    assert ("threads=512" in err) == bool(status)


def test_plans_differ_with_a_layout_that_the_user_gives():
    def padded(pitch):
        @T.prim_func
        def main(X: T.Tensor((16, 16), "float32")):
            with T.Kernel(1, threads=64):
                x = T.alloc_shared((16, 16), "float32")
                T.annotate_layout(
                    {x: T.Layout((16, 16), lambda i, j: i * 16 + (i * pitch + j) % 16)}
                )
                T.copy(X, x)
                T.copy(x, X)

        return stages_of(main)["schedule"]

    assert padded(1) == padded(1) != padded(2)

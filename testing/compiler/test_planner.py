"""The planner alone: graphs with no kernel, and plans that are never lowered."""

import itertools
import json

import numpy as np
import pytest
import tilelang.language as T
from gemm_kit import matmul, target
from tvm.target import Target

from benchmarks.workloads.mla_decode import mla_decode
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.plan.layouts import Fragment, Sweep, Use, plan_layouts
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.record import record
from tilelang_mfma.plan.subscripts import Subscript, Term
from tilelang_mfma.program.nodes import Convert, Gemm, Reduce, walk
from tilelang_mfma.seams.passes import plans_of

I, J = (Subscript((Term(1, variable),)) for variable in range(2))  # noqa: E741
FORMS = {
    "[i, j]": ((I, J), lambda i, j: (i, j)),
    "[j, i]": ((J, I), lambda i, j: (j, i)),
    "[i]": ((I,), lambda i, j: (i,)),
    "[j]": ((J,), lambda i, j: (j,)),
    "[i, 2 * j]": ((I, Subscript((Term(2, 1),))), lambda i, j: (i, 2 * j)),
    "[i, j // 8]": ((I, Subscript((Term(1, 1, 8),))), lambda i, j: (i, j // 8)),
}


def held_by_each_thread(layout):
    coordinates = np.stack(Pattern(layout).table(), axis=-1)
    return [
        {at for at in map(tuple, own) if all(np.less(at, layout.shape))}
        for own in coordinates.tolist()
    ]


@pytest.mark.parametrize("threads", [64, 192, 256])
@pytest.mark.parametrize("shape", [(1, 8), (24, 32), (64, 64)])
@pytest.mark.parametrize("form", FORMS)
def test_a_thread_holds_what_its_iterations_touch(form, shape, threads):
    subscripts, element = FORMS[form]
    fragment = Fragment("f", tuple(n + 1 for n in element(shape[0] - 1, shape[1] - 1)), 4)
    loop = Sweep(shape, (Use(fragment, subscripts),), threads)
    layouts = plan_layouts([], [loop], [fragment])
    iterations = held_by_each_thread(layouts.of[loop])
    assert set().union(*iterations) == set(itertools.product(*map(range, shape)))
    for own, held in zip(iterations, held_by_each_thread(layouts.of[fragment]), strict=True):
        assert {element(*at) for at in own} <= held


def plan(function, chip="gfx942"):
    (found,) = plans_of(function, Target(target(chip)))[1]
    return found


def nodes_of(found, kind):
    return [node for node in walk(found.nodes) if isinstance(node, kind)]


def test_plans_are_equal_just_if_they_decide_the_same():
    tile, size = (128, 128, 32), (256, 256, 256)
    first, again, other = (plan(matmul(tile, size, stages=n)) for n in (2, 2, 0))
    assert len({first, again, other}) == 2 and first == again


def test_a_plan_is_serialised():
    found = plan(matmul((128, 64, 32), (256, 256, 256), stages=2))
    saved = json.loads(record(found))
    assert [fill["route"] for loop in saved["loops"] for fill in loop["fills"]] == ["registers"] * 2


@pytest.mark.parametrize(("stages", "buffers"), [(2, 2), (3, 3), (9, 5)])
def test_a_tile_has_as_many_buffers_as_lds_has_room_for(stages, buffers):
    found = plan(matmul((128, 128, 64), (1024, 1024, 1024), tb=True, stages=stages), "gfx950")
    assert [loop.buffers for loop in nodes_of(found, Pipeline)] == [buffers]
    assert found.lds_bytes == buffers * (32 << 10)


def chain(length, through_lds=False):
    @T.prim_func
    def main(X: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=256):
            w = T.alloc_shared((64, 64), "float16")
            allocate = T.alloc_shared if through_lds else T.alloc_fragment
            xs = [allocate((64, 64), "float16") for _ in range(length + 1)]
            T.copy(X, w)
            T.copy(X, xs[0])
            [layer(x, w, y) for x, y in itertools.pairwise(xs)]
            T.copy(xs[-1], X)

    return main


@T.macro
def layer(x, w, y):
    c = T.alloc_fragment((64, 64), "float32")
    T.gemm_v2(x, w, c, clear_accum=True)
    T.copy(c, y)


def test_a_chain_of_gemms_agrees_with_no_conversion():
    found = plan(chain(5))
    assert len(nodes_of(found, Gemm)) == 5 and not nodes_of(found, Convert)


@pytest.mark.parametrize(("rope_dim", "apart"), [(64, True), (488, False)])
def test_a_loops_exchanges_get_bytes_of_their_own_if_there_are_enough(rope_dim, apart):
    found = plan(mla_decode(16, 1, 1.0, rope_dim=rope_dim))
    scratches = [node.exchange.scratch for node in nodes_of(found, Reduce) if node.exchange]
    pairs = itertools.combinations((found.spaces[scratch.data] for scratch in scratches), 2)
    assert len(scratches) > 1 and any(one.meets(other) for one, other in pairs) != apart


def test_tiles_share_bytes_just_if_they_are_never_needed_at_once():
    found = plan(chain(12, through_lds=True))
    assert len(found.spaces) == 14 and found.lds_bytes == 2 * 64 * 64 * 2
    for one, other in itertools.combinations(found.spaces.values(), 2):
        assert not ({*one.life} & {*other.life} and one.bytes.start == other.bytes.start)

import re
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
from gemm_kit import assert_exact, check_matmul, compiled, integers, matmul, plan_of, target
from tilelang.tileop.gemm import Gemm
from tvm import tirx
from tvm.target import Target

from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter
from tilelang_mfma.layout.tir import offset_function
from tilelang_mfma.seams import passes
from tilelang_mfma.tileop import GemmInst, GemmMFMA

OTHER_TARGETS = {
    GemmInst.MMA: {"kind": "cuda", "arch": "sm_80"},
    GemmInst.WGMMA: {"kind": "cuda", "arch": "sm_90a"},
    GemmInst.TCGEN5MMA: {"kind": "cuda", "arch": "sm_100a"},
    GemmInst.WMMA: {"kind": "hip", "mcpu": "gfx1100"},
}


def program(gemm):
    @T.prim_func
    def main(
        A: T.Tensor((128, 64), "float16"),
        B: T.Tensor((128, 64), "float16"),
        C: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((128, 64), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.copy(A, a)
            T.copy(B, b)
            gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    return main


def source(function, where):
    with Target(where):
        return tilelang.lower(function, target=where).kernel_source


@pytest.fixture
def selected(monkeypatch):
    """What `GemmInst` reads from each GEMM that is lowered, and the class that it leads to."""
    seen, infer = [], Gemm.infer_layout

    def spy(node, where, threads):
        member = GemmInst.select(node, int(threads), where)
        seen.append((member, member.implementation(where)))
        return infer(node, where, threads)

    monkeypatch.setattr(Gemm, "infer_layout", spy)
    return seen


def test_the_numbers_and_predicates():
    members = [GemmInst.MMA, GemmInst.WGMMA, GemmInst.TCGEN5MMA, GemmInst.MFMA, GemmInst.WMMA]
    assert members == [0, 1, 2, 3, 4]
    for member in members:
        tests = [
            member.is_mma,
            member.is_wgmma,
            member.is_tcgen5mma,
            member.is_mfma,
            member.is_wmma,
        ]
        assert [test() for test in tests] == [other is member for other in members]


def test_the_members_are_the_keys_in_tilelangs_cpp():
    sources = (Path(tilelang.__file__).parent / "src").glob("*/op/gemm*.cc")
    pattern = re.compile(r'constexpr const char \*k\w+ = "(\w+\.[\w.]+)"')
    keys = {k for s in sources if "_sp" not in s.name for k in pattern.findall(s.read_text())}
    assert keys == {member.key for member in GemmInst}


@pytest.mark.parametrize("stages", [0, 2], ids=["in place", "scheduled"])
def test_every_gemm_goes_through_the_enum_the_class_and_the_emitter(stages, monkeypatch):
    calls = []

    def watch(owner, name):
        method = getattr(owner, name)

        def spy(*args, **options):
            calls.append(name)
            return method(*args, **options)

        monkeypatch.setattr(owner, name, spy)

    path = {
        GemmInst: ["select", "implementation"],
        GemmMFMA: ["infer_layout", "lower"],
        MatrixCoreIntrinEmitter: ["make_mfma_store_layout", "multiply"],
    }
    for owner, names in path.items():
        for name in names:
            watch(owner, name)
    options = {"stages": stages, "schedule": None if stages else "compiler"}
    text = source(matmul((64, 64, 64), (64, 64, 512), **options), target("gfx942:xnack-"))
    planning, lowering = ["infer_layout", "make_mfma_store_layout"], ["lower", "multiply"]
    assert calls == [*path[GemmInst], *planning, *path[GemmInst], *lowering]
    assert ("sched_barrier();" in text) == bool(stages)


@pytest.mark.parametrize("member", OTHER_TARGETS, ids=lambda member: member.name)
def test_elsewhere_it_is_tilelangs_gemm(member, selected):
    where = OTHER_TARGETS[member]
    assert source(program(T.gemm_v2), where) == source(program(T.gemm), where)
    # An accumulator in registers makes sm_100 fall back to MMA.
    expected = GemmInst.MMA if member.is_tcgen5mma() else member
    assert {found for found, _ in selected} == {expected}
    assert all(cls.__module__.startswith("tilelang.") for _, cls in selected)
    assert member.implementation(Target(where)).__module__.startswith("tilelang.")


@pytest.mark.parametrize("member", [GemmInst.MMA, GemmInst.WMMA], ids=lambda member: member.name)
def test_elsewhere_our_own_arguments_are_refused(member):
    def gemm(*args, **options):
        return T.gemm_v2(*args, **options, instruction="32x32x8")

    with pytest.raises(ValueError, match=r"32x32x8.*compile for gfx90a"):
        source(program(gemm), OTHER_TARGETS[member])


def test_the_class_plans_alone_inside_tilelangs_own_pipeline(monkeypatch):
    monkeypatch.setattr(passes, "find_arch", lambda _: None)
    monkeypatch.setattr(tilelang.env, "is_cache_enabled", lambda: False)
    a, b = integers((128, 64)), integers((128, 64), seed=1)
    kernel = compiled(program(T.gemm_v2), "gfx90a")
    assert "tl_mfma::f32_16x16x16_f16" in kernel.get_kernel_source()
    assert_exact(kernel(a, b), a.double() @ b.double().T)


def with_waves_swapped(make):
    """Changes what the emitter infers: the two digits of the wave's number change places."""

    def changed(emitter, buffer, *role):
        given = make(emitter, buffer, *role)

        def thread(i, j, *replica):
            values = dict(zip(given.get_forward_vars()[-2:], (i, j), strict=True))
            free = tirx.analysis.undefined_vars(given.thread, list(values))
            old = tirx.stmt_functor.substitute(
                given.thread, values | dict(zip(free, replica, strict=False))
            )
            return old % 64 + old // 64 % 2 * 128 + old // 128 * 64

        return T.Fragment(
            buffer.shape,
            forward_thread_fn=thread,
            forward_index_fn=lambda *at: offset_function(given)(*at[:2]),
            replicate=int(given.replicate_size),
        )

    return changed


def holders(kernel, name):
    return next(found["axes"] for found in plan_of(kernel)["fragments"] if found["name"] == name)


@pytest.mark.parametrize(
    ("flow", "methods", "changed", "conversions"),
    [
        ("SS", ["make_mfma_store_layout"], "c", 0),
        ("RR", ["make_mfma_store_layout", "make_mfma_load_layout"], "abc", 0),
        ("RS", ["make_mfma_load_layout"], "a", 1),
    ],
)
def test_the_code_follows_the_emitters_layouts(flow, methods, changed, conversions, monkeypatch):
    monkeypatch.setattr(tilelang.env, "is_cache_enabled", lambda: False)
    options = {"tile": (64, 64, 32), "size": (64, 64, 128), "flow": flow, "stages": 2}
    before = check_matmul("gfx942", **options)
    held = {name: holders(before, name) for name in changed}  # A GPU's kernel is planned anew.
    for name in methods:
        make = getattr(MatrixCoreIntrinEmitter, name)
        monkeypatch.setattr(MatrixCoreIntrinEmitter, name, with_waves_swapped(make))
    after = check_matmul("gfx942", **options)
    assert all(held[name] != holders(after, name) for name in changed)
    assert len(plan_of(after)["conversions"]) == conversions
    assert before.get_kernel_source() != after.get_kernel_source()


def test_lower_works_from_its_layout_map(monkeypatch):
    function, lower = matmul((64, 64, 32)), GemmMFMA.lower
    before = source(function, target("gfx942"))

    def lowering_with(change):
        def changed(gemm, layouts, *more):
            c = gemm.gemm_node.cRegion.buffer
            return lower(gemm, {**layouts, c: change(layouts[c], c)}, *more)

        monkeypatch.setattr(GemmMFMA, "lower", changed)
        return source(function, target("gfx942"))

    assert lowering_with(with_waves_swapped(lambda given, _: given)) != before
    by_rows = T.Fragment((64, 64), forward_fn=lambda i, j: (i * 4 + j // 16, j % 16))
    with pytest.raises(ValueError, match="no MFMA takes c as layout_map lays it out"):
        lowering_with(lambda *_: by_rows)

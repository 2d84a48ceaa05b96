import re
from pathlib import Path

import pytest
import tilelang
import tilelang.language as T
from kernels import assert_exact, compiled, integers, matmul, target
from tilelang.tileop.gemm import Gemm
from tvm.target import Target

from tilelang_mfma.intrinsics import MatrixCoreIntrinEmitter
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
    text = source(matmul((64, 64, 64), (64, 64, 512), stages=stages), target("gfx942:xnack-"))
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

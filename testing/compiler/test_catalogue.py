import numpy as np
import pytest
import tilelang.language as T
import torch
from gemm_kit import assembly_of, assert_exact, check_matmul, compiled, integers
from mfma_reference import MFMAS

from tilelang_mfma.arch import get_arch
from tilelang_mfma.device.formats import E2M1, E4M3, OPERAND_FORMATS
from tilelang_mfma.intrinsics.catalogue import BY_NAME, INSTRUCTIONS, MIXED

ON_CHIPS = [(i.name, chip) for i in INSTRUCTIONS for chip in i.cycles]


def table(distribution):
    at = distribution.coordinates(*np.indices((64, distribution.registers)))
    return np.stack(np.broadcast_arrays(*at), axis=-1)


def test_the_catalogue_is_the_published_one():
    assert set(BY_NAME) == set(MFMAS)


@pytest.mark.parametrize("name", BY_NAME)
def test_a_record_matches_the_reference(name):
    ours, theirs = BY_NAME[name], MFMAS[name]
    assert (ours.m, ours.n, ours.k) == (theirs.size, theirs.size, theirs.k)
    assert (ours.builtin, ours.blocks, ours.scaled) == (
        theirs.builtin,
        theirs.blocks,
        theirs.scaled,
    )
    assert dict(ours.cycles) == theirs.cycles

    def side_by_side(operand, bits=None):
        """We put the blocks of a multi-block instruction next to each other along N."""
        found = theirs.lane_map(operand, bits)
        if operand != "A":
            found[..., 1] += ours.n * found[..., 2]
        return found[..., :2]

    for bits in (8, 6, 4) if MIXED in ours.kinds else (None,):
        assert np.array_equal(table(ours.operand(0, bits)), side_by_side("A", bits))
        assert np.array_equal(table(ours.operand(1, bits))[..., ::-1], side_by_side("B", bits))
    assert np.array_equal(table(ours.result()), side_by_side("D"))
    if ours.scaled:
        assert np.array_equal(table(ours.scale(0))[:, 0], theirs.scale_map("A"))
        assert np.array_equal(table(ours.scale(1))[:, 0, ::-1], theirs.scale_map("B"))
    if MIXED in ours.kinds:
        arch = get_arch("gfx950")
        assert ours.cycles_on(arch, E2M1, E2M1) == theirs.cycles["gfx950"] // 2
        assert ours.cycles_on(arch, E2M1, E4M3) == theirs.cycles["gfx950"]


def dtype_for(kind, chip):
    kind = {MIXED: "fp8", "xf32": "f32"}.get(kind, kind)
    (found,) = (f for f in OPERAND_FORMATS if f.kind == kind and f.native_on(get_arch(chip)))
    return found.dtypes[0]


def has_instruction(kernel, name):
    """gfx90a writes its mnemonics with fewer underscores, and without the block count."""

    def bare(text):
        return text.replace("_16b", "").replace("_1k", "").replace("_", "")

    return bare(f"v_mfma_{name} ") in bare(assembly_of(kernel))


@pytest.mark.parametrize(("name", "chip"), [c for c in ON_CHIPS if not BY_NAME[c[0]].scaled])
def test_an_instruction_gives_the_float64_product(name, chip):
    instruction = BY_NAME[name]
    a, b = (dtype_for(kind, chip) for kind in instruction.kinds)
    tile = (2 * instruction.m, instruction.columns, 2 * instruction.k)
    kernel = check_matmul(chip, tile, dtype=a, b_dtype=b, tb=True, threads=64, instruction=name)
    assert has_instruction(kernel, name)


@pytest.mark.parametrize("name", [i.name for i in INSTRUCTIONS if i.scaled])
def test_a_scaled_instruction_gives_the_float64_product(name):
    m, k, dtype = 64, 256, "float8_e4m3fn"

    @T.prim_func
    def main(
        A: T.Tensor((m, k), dtype),
        B: T.Tensor((m, k), dtype),
        SA: T.Tensor((m, k // 32), "uint8"),
        SB: T.Tensor((m, k // 32), "uint8"),
        C: T.Tensor((m, m), "float32"),
    ):
        with T.Kernel(1, threads=128):
            c = T.alloc_fragment((m, m), "float32")
            T.gemm_v2(
                A, B, c, False, True, clear_accum=True, scale_a=SA, scale_b=SB, instruction=name
            )
            T.copy(c, C)

    a, b = integers((m, k), dtype), integers((m, k), dtype, seed=1)
    scales = [integers((m, k // 32), "uint8", 125, 129, seed) for seed in (2, 3)]
    sa, sb = (torch.exp2(s.double() - 127).repeat_interleave(32, dim=1) for s in scales)
    kernel = compiled(main, "gfx950")
    assert_exact(kernel(a, b, *scales), (a.double() * sa) @ (b.double() * sb).T)
    assert has_instruction(kernel, name)

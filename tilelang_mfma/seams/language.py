"""What we add to TileLang's language: `T.gemm_v2` and `T.annotate_occupancy`."""

from __future__ import annotations

import sys
from numbers import Integral
from typing import Any

import tilelang.language as T
from tilelang.tileop.base import GemmWarpPolicy
from tilelang.utils.language import to_buffer_region
from tvm import tirx

from tilelang_mfma.program.call import GemmCall, Region
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.kernel import OCCUPANCY


def gemm_v2(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | tirx.PrimExpr = False,
    k_pack: int = 1,
    *,
    instruction: str | None = None,
    a_format: str | None = None,
    b_format: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    a_preshuffled: bool = False,
    b_preshuffled: bool = False,
    scale_a_preshuffled: bool = False,
    scale_b_preshuffled: bool = False,
) -> tirx.PrimExpr:
    """C += A·B, on the matrix cores.

    Args:
        A: An M×K buffer or slice, in shared memory, a fragment or global memory.
        B: Likewise, K×N.
        C: An M×N fragment.
        transpose_A: A is given as K×M.
        transpose_B: B is given as N×K.
        policy: How the waves should preferably share C.
        clear_accum: Compute C = A·B instead. It may be a run-time condition.
        k_pack: 1 or 2: a hint of how many instructions' worth of K a lane may read at once.
        instruction: A shape such as "32x32x8", or a catalogue name, in place of the planner's.
        a_format: What A's bytes hold, where its dtype cannot say: "e2m1", "e2m3" or "e3m2" packed
            along K into uint8, an fp8 kind in uint8, or "xf32" for float32.
        b_format: Likewise for B.
        scale_a: MX scales of A, as M × K/32 E8M0 bytes.
        scale_b: MX scales of B, as N × K/32.
        a_preshuffled: A is a slice of what `preshuffle` returns, and `transpose_A` has no effect.
        b_preshuffled: Likewise for B.
        scale_a_preshuffled: `scale_a` is a slice of what `preshuffle(..., scales=True)` returns.
        scale_b_preshuffled: Likewise for `scale_b`.

    The keyword-only arguments need gfx90a, gfx942 or gfx950. Without them this is `T.gemm` on
    every other target.
    """
    caller = sys._getframe(1)
    where = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    with blaming(where):
        *operands, c = map(_region, (A, B, *(s for s in (scale_a, scale_b) if s is not None), C))
    call = GemmCall(
        operands=tuple(operands),
        c=c,
        transposed=(bool(transpose_A), bool(transpose_B)),
        policy=int(GemmWarpPolicy(policy)),
        clear=clear_accum if isinstance(clear_accum, bool | int) else tirx.convert(clear_accum),
        k_pack=k_pack,
        instruction=instruction,
        formats=(a_format, b_format),
        preshuffled=(bool(a_preshuffled), bool(b_preshuffled)),
        scaled=tuple(side for side, given in enumerate((scale_a, scale_b)) if given is not None),
        scales_preshuffled=(bool(scale_a_preshuffled), bool(scale_b_preshuffled)),
    )
    with blaming(where, (region.buffer for region in (*operands, c))):
        call.check()
    return call.to_tir()


def annotate_occupancy(workgroups: int | None) -> None:
    """Asks for so many of this kernel's workgroups on each compute unit. None leaves it to us."""
    if workgroups is None:
        return
    if isinstance(workgroups, bool) or not isinstance(workgroups, Integral) or workgroups < 1:
        raise ValueError(f"the occupancy is {workgroups!r}: give 1 or more workgroups, or None")
    if T.KernelLaunchFrame.Current() is None:
        raise ValueError("the occupancy belongs to one launch: annotate it inside T.Kernel")
    T.sblock_attr({OCCUPANCY: int(workgroups)})


def _region(operand: Any) -> Region:
    if isinstance(operand, tirx.Var) and T.has_let_value(operand):
        operand = T.get_let_value(operand)
    if not isinstance(operand, tirx.Buffer | tirx.BufferRegion | tirx.BufferLoad):
        raise ValueError(f"gemm_v2 was given {operand!r}: pass a buffer or a slice of one")
    return Region.of(to_buffer_region(operand))

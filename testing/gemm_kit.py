"""Kernels and references that several tests share."""

import json

import tilelang
import tilelang.language as T
import torch

from tilelang_mfma.runtime import executable_of

CHIPS = ("gfx90a", "gfx942", "gfx950")


def target(chip):
    return {"kind": "hip", "mcpu": chip}


def compiled(function, chip="gfx942", out_idx=-1, **options):
    return tilelang.compile(function, out_idx=out_idx, target=target(chip), **options)


def plan_of(kernel):
    (lowered,) = executable_of(kernel).lowered.kernels.values()
    return json.loads(lowered.plan)


def assembly_of(kernel):
    return executable_of(kernel).build.assembly


def integers(shape, dtype="float16", low=-2, high=2, seed=0):
    """Small integers, whose products and sums every type here holds exactly."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(low, high + 1, shape, generator=generator).to(getattr(torch, dtype))


def assert_exact(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0)


def accumulator_of(dtype):
    return {"int8": "int32", "float64": "float64"}.get(dtype, "float32")


def matmul(
    tile,
    size=None,
    *,
    flow="SS",
    ta=False,
    tb=False,
    dtype="float16",
    b_dtype=None,
    accum=None,
    out=None,
    threads=256,
    stages=0,
    schedule=None,
    occupancy=None,
    **options,
):
    """C = A·B. `flow` says whether each operand is in shared memory or in registers."""
    bm, bn, bk = tile
    m, n, k = size or tile
    b_dtype, accum = b_dtype or dtype, accum or accumulator_of(dtype)
    allocate = {"S": T.alloc_shared, "R": T.alloc_fragment}
    notes = {} if schedule is None else {"schedule": schedule}

    @T.prim_func
    def main(
        A: T.Tensor((k, m) if ta else (m, k), dtype),
        B: T.Tensor((n, k) if tb else (k, n), b_dtype),
        C: T.Tensor((m, n), out or accum),
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (bx, by):
            if occupancy is not None:
                T.annotate_occupancy(occupancy)
            a = allocate[flow[0]]((bk, bm) if ta else (bm, bk), dtype)
            b = allocate[flow[1]]((bn, bk) if tb else (bk, bn), b_dtype)
            c = T.alloc_fragment((bm, bn), accum)
            T.clear(c)
            for i in T.Pipelined(T.ceildiv(k, bk), num_stages=stages, annotations=notes):
                if ta:
                    T.copy(A[i * bk, by * bm], a)
                else:
                    T.copy(A[by * bm, i * bk], a)
                if tb:
                    T.copy(B[bx * bn, i * bk], b)
                else:
                    T.copy(B[i * bk, bx * bn], b)
                T.gemm_v2(a, b, c, ta, tb, **options)
            T.copy(c, C[by * bm, bx * bn])

    return main


def run_matmul(kernel, size, *, ta=False, tb=False, dtype="float16", b_dtype=None, **_):
    m, n, k = size
    a, b = integers((m, k), dtype), integers((k, n), b_dtype or dtype, seed=1)
    result = kernel(a.T.contiguous() if ta else a, b.T.contiguous() if tb else b)
    assert_exact(result, (a.double() @ b.double()).to(result.dtype))


def check_matmul(chip, tile, size=None, **options):
    """Compile, run, and compare with the float64 product."""
    kernel = compiled(matmul(tile, size, **options), chip)
    run_matmul(kernel, size or tile, **options)
    return kernel

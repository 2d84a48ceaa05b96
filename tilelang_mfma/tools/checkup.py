"""Runs one small GEMM on a given instruction, and compares it with torch."""

import re

import tilelang
import tilelang.language as T
import torch

from tilelang_mfma.arch import WAVE, Arch
from tilelang_mfma.device.formats import F32, SCALE_BLOCK, XF32, Format
from tilelang_mfma.intrinsics.catalogue import Instruction
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.runtime.adapter import SIMULATOR
from tilelang_mfma.seams.language import gemm_v2
from tilelang_mfma.tools.instructions import find_instruction

_SCALE_BIAS = 127


def multiply(instruction: Instruction, arch: Arch, *formats: Format) -> None:
    """Raises unless the kernel uses the instruction and gives the exact result."""
    m, n, k = 2 * instruction.m, instruction.columns, 2 * instruction.k
    dtypes = [(F32 if f is XF32 else f).dtypes[0] for f in formats]
    target = {"kind": "hip", "mcpu": arch.name}
    kernel = tilelang.compile(_gemm(instruction, m, n, k, *dtypes), out_idx=-1, target=target)
    used = re.findall(r"^\s*v_mfma_(\w+)", executable_of(kernel).build.assembly, re.MULTILINE)
    if {find_instruction(name) for name in used} != {instruction}:
        raise RuntimeError(f"the kernel uses {', '.join(sorted(set(used))) or 'no MFMA'}")

    generator = torch.Generator().manual_seed(0)
    numbers = [torch.randint(-2, 3, (rows, k), generator=generator) for rows in (m, n)]
    blocks = max(k // SCALE_BLOCK, 1)
    exponents = [torch.randint(-1, 2, (rows, blocks), generator=generator) for rows in (m, n)]
    inputs = [x.to(getattr(torch, dtype)) for x, dtype in zip(numbers, dtypes, strict=True)]
    inputs += [(exponent + _SCALE_BIAS).to(torch.uint8) for exponent in exponents]
    a, b = (
        x.double() * 2.0 ** (exponent * instruction.scaled).repeat_interleave(k // blocks, 1)
        for x, exponent in zip(numbers, exponents, strict=True)
    )
    device = "cpu" if kernel.execution_backend == SIMULATOR.name else "cuda"
    result = kernel(*(x.to(device) for x in inputs)).cpu().double()
    if wrong := int((result != a @ b.T).sum()):
        raise RuntimeError(f"{wrong} of {m * n} results differ from torch's")


def _gemm(instruction: Instruction, m: int, n: int, k: int, *dtypes: str) -> object:
    accumulator, blocks = instruction.accumulator.dtypes[0], max(k // SCALE_BLOCK, 1)
    a_type, b_type = T.Tensor((m, k), dtypes[0]), T.Tensor((n, k), dtypes[1])
    a_scales, b_scales = T.Tensor((m, blocks), "uint8"), T.Tensor((n, blocks), "uint8")
    c_type = T.Tensor((m, n), accumulator)

    @T.prim_func
    def checkup(A: a_type, B: b_type, SA: a_scales, SB: b_scales, C: c_type) -> None:  # type: ignore[valid-type]
        with T.Kernel(1, threads=WAVE):
            a, b = T.alloc_shared((m, k), dtypes[0]), T.alloc_shared((n, k), dtypes[1])
            c = T.alloc_fragment((m, n), accumulator)
            T.copy(A, a)
            T.copy(B, b)
            gemm_v2(
                a,
                b,
                c,
                transpose_B=True,
                clear_accum=True,
                instruction=instruction.name,
                scale_a=SA if instruction.scaled else None,
                scale_b=SB if instruction.scaled else None,
            )
            T.copy(c, C)

    return checkup

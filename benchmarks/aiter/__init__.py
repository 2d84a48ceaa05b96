"""AMD's hand-written AITER kernels, from a wheel that is downloaded on first use, on the simulator.

call = fp4_gemm(fp4_kernels()[0], 4096, 4096, 4096)
run = call.sample([0])
"""

from benchmarks.aiter.backward import attention_backward
from benchmarks.aiter.bf16 import bf16_gemm, bf16_tile, decode_gemm
from benchmarks.aiter.calls import Call
from benchmarks.aiter.code_objects import DisassemblyError
from benchmarks.aiter.forward import attention
from benchmarks.aiter.fp4 import (
    fp4_gemm,
    fp4_kernels,
    fp4_table,
    fp4_tile,
    fp4_with_tile,
    tuned_fp4_gemm,
)
from benchmarks.aiter.int8 import int8_gemm, int8_kernels, int8_tile
from benchmarks.aiter.mla import mla_decode

__all__ = [
    "Call",
    "DisassemblyError",
    "attention",
    "attention_backward",
    "bf16_gemm",
    "bf16_tile",
    "decode_gemm",
    "fp4_gemm",
    "fp4_kernels",
    "fp4_table",
    "fp4_tile",
    "fp4_with_tile",
    "int8_gemm",
    "int8_kernels",
    "int8_tile",
    "mla_decode",
    "tuned_fp4_gemm",
]

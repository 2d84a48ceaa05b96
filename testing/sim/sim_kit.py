"""Compiles small HIP kernels and runs them on NumPy arrays."""

import functools
import re

import numpy as np

from tilelang_mfma import sim, toolchain
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.toolchain.wait_states import MARK

CHIPS = tuple(ARCHS)
PREAMBLE = """
#define KERNEL extern "C" __global__ void
#define BUILTIN(name) __builtin_amdgcn_##name
#define LANE (threadIdx.x % 64)
#define WAVE BUILTIN(readfirstlane)(threadIdx.x / 64)
template <class T, int N> using vec = T __attribute__((ext_vector_type(N)));
using u8 = unsigned char; using u16 = unsigned short;
using u32 = unsigned; using u64 = unsigned long;
using i8 = signed char; using i16 = short; using i32 = int; using i64 = long;
using f16 = _Float16; using bf16 = __bf16; using f32 = float; using f64 = double;
"""


@functools.cache
def assembly(source, chip, flags=()):
    """Less the wait states that the toolchain adds, so that a seeded hazard stays."""
    text = toolchain.find_compiler().assembly(PREAMBLE + source, chip, flags)
    return re.sub(rf"s_nop \d+ {MARK}", "", text)


@functools.cache
def kernels(source, chip, flags=()):
    return sim.parse(assembly(source, chip, flags)).kernels


def run(kernel, grid=1, block=64, options=None, **args):
    """Launches with the keyword arguments in order. Arrays become tensors of those names."""
    values = [
        sim.Tensor(name, value.reshape(-1).view(np.uint8))
        if isinstance(value, np.ndarray)
        else value
        for name, value in args.items()
    ]
    return sim.launch(kernel, grid, block, values, **(options or {}))


def mnemonics(kernel):
    return {instruction.mnemonic for instruction in kernel.instructions}

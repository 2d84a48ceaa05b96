"""A NumPy simulator of compiled gfx90a, gfx942 and gfx950 machine code.

kernel = parse(assembly).kernels["matmul"]
run = launch(kernel, grid=(8, 8), block=256, args=[Tensor("A", a), Tensor("B", b), 1024])
"""

from tilelang_mfma.sim.dispatch import launch
from tilelang_mfma.sim.errors import (
    Fault,
    Finding,
    InstructionLimitExceeded,
    KernelTrap,
    LaunchTooLarge,
    SanitizerError,
    SimulationError,
    UnsupportedInstruction,
)
from tilelang_mfma.sim.isa import hazards
from tilelang_mfma.sim.memory import Tensor
from tilelang_mfma.sim.parser import parse
from tilelang_mfma.sim.program import Argument, Instruction, Kernel, Program, Resources
from tilelang_mfma.sim.results import Run, Step

__all__ = [
    "Argument",
    "Fault",
    "Finding",
    "Instruction",
    "InstructionLimitExceeded",
    "Kernel",
    "KernelTrap",
    "LaunchTooLarge",
    "Program",
    "Resources",
    "Run",
    "SanitizerError",
    "SimulationError",
    "Step",
    "Tensor",
    "UnsupportedInstruction",
    "hazards",
    "launch",
    "parse",
]

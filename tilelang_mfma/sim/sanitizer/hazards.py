"""MFMA hazards that involve inline assembly.

The hardware does not interlock the matrix cores. The compiler pads its own code with `s_nop`, but
it cannot see into inline assembly. So where one of two dependent instructions is inline, every
path between them must have enough wait states: one for each instruction, and N+1 for `s_nop N`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from tilelang_mfma.arch import Arch
from tilelang_mfma.sim import registers
from tilelang_mfma.sim.errors import UnsupportedInstruction
from tilelang_mfma.sim.isa import mfma
from tilelang_mfma.sim.isa.operands import Op
from tilelang_mfma.sim.program import Instruction, Kernel, register

_CLOCKS_PER_PASS = 4
_REACH = 20
"""No hazard needs more wait states than this."""
_AFTER_VALU = 2
_NEVER_FALL_THROUGH = ("s_branch", "s_endpgm", "s_setpc_b64")


def _registers(*operands: str) -> int:
    found = (register(operand) for operand in operands)
    return sum({1 << n for r in found if r for n in registers.members(registers.bit_set(r))})


class HazardCheck:
    def __init__(self, kernel: Kernel, decode: Callable[[Instruction, Arch], Op]) -> None:
        self._code, self._arch, self._decode = kernel.instructions, kernel.arch, decode
        self._needed = any(i.inline and not i.mnemonic.startswith("s_") for i in self._code)
        self._jumps_to: dict[int, list[int]] = defaultdict(list)
        for index, instruction in enumerate(self._code if self._needed else ()):
            if "branch" in instruction.mnemonic and instruction.operands[0] in kernel.labels:
                self._jumps_to[kernel.labels[instruction.operands[0]]].append(index)

    def at(self, index: int) -> tuple[str, str] | None:
        """The register that this instruction uses too early, if any, and why."""
        later = self._code[index]
        if not self._needed or later.mnemonic.startswith("s_"):
            return None
        for earlier, elapsed in self._before(index):
            if (earlier.inline or later.inline) and earlier.mnemonic.startswith("v_"):
                for shared, needed in self._dependences(earlier, later):
                    if shared and elapsed < needed:
                        detail = (
                            f"it needs {needed} wait states after {earlier} and has {elapsed}: "
                            "add s_nop, or use the compiler's builtin"
                        )
                        return registers.name(shared), detail
        return None

    def _before(self, index: int) -> Iterator[tuple[Instruction, int]]:
        """The instructions that can run shortly before this one, and the wait states between."""
        nearest: dict[int, int] = {}
        stack = [(index, 0)]
        while stack:
            at, elapsed = stack.pop()
            falls = at > 0 and self._code[at - 1].mnemonic not in _NEVER_FALL_THROUGH
            for source in [at - 1] * falls + self._jumps_to.get(at, []):
                if elapsed < nearest.get(source, _REACH):
                    nearest[source] = elapsed
                    earlier = self._code[source]
                    yield earlier, elapsed
                    idle = int(earlier.operands[0], 0) if earlier.mnemonic == "s_nop" else 0
                    stack.append((source, elapsed + 1 + idle))

    def _dependences(self, earlier: Instruction, later: Instruction) -> list[tuple[int, int]]:
        """Sets of registers, each with the wait states that it needs. These are LLVM's figures."""
        producer, consumer = mfma.find(earlier, self._arch), mfma.find(later, self._arch)
        if not producer and not consumer:
            return []
        try:
            first, second = self._decode(earlier, self._arch), self._decode(later, self._arch)
        except UnsupportedInstruction:  # It is reported if it runs.
            return []
        written = first.writes & registers.VECTOR_BITS
        if not producer:
            return [(written & second.reads, _AFTER_VALU)]

        passes = mfma.cycles(producer, earlier, self._arch) // _CLOCKS_PER_PASS
        result, overlap = passes + 3, passes
        if self._arch.name != "gfx90a" and producer.a == "f32":
            result -= 1
        elif self._arch.name != "gfx90a" and producer.a != "f64":
            longer = self._arch.name == "gfx950" and passes > 2
            result, overlap = result + longer, overlap + 1 + longer
        if not consumer:
            return [(written & second.touches, result)]
        addend = _registers(later.operands[3])
        factors = _registers(*later.operands[1:3], *later.operands[4:])
        return [(written & factors, result), (written & addend * (addend != written), overlap)]

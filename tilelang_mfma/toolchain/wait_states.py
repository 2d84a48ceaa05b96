"""Adds the wait states that final assembly lacks, on every path through it.

The chips do not interlock some dependences, so software must put other instructions or `s_nop`
between the two sides. LLVM does that for most, but cannot read inline assembly and misses some
pairs and paths. This pass walks forward from each instruction, through branches, loops and calls,
and pads wherever the shortest path is shorter than `hazards.py` allows.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from tilelang_mfma.arch import find_arch

from . import machine_code
from .hazards import Hazards
from .machine_code import LABEL, ControlFlow
from .packed_f32 import without_faulty_selects

MARK = "; added wait states"
"""The comment on each `s_nop` of ours."""
_TARGET = re.compile(r'\.amdgcn_target\s+"[^"]*?(gfx\w+)')
_LONGEST_NOP = 16


def padded(assembly: str) -> str:
    """Pads the assembly so that no path has a hazard, and rewrites faulty packed instructions.

    The assembly of an unsupported chip is returned as it is.
    """
    target = _TARGET.search(assembly)
    if not (arch := target and find_arch(target[1])):
        return assembly
    if arch.faulty_packed_selects:
        assembly = without_faulty_selects(assembly)
    code = machine_code.read(assembly)
    pieces, done = [], 0
    for index, states in sorted(_padding(code, Hazards(arch.name)).items()):
        start = code.starts[index + 1]
        pieces.append(assembly[done:start])
        indent = "\t" * (assembly[start - 1] == "\t")
        for left in range(states, 0, -_LONGEST_NOP):
            pieces.append(f"s_nop {min(left, _LONGEST_NOP) - 1} {MARK}\n{indent}")
        done = start
    return "".join([*pieces, assembly[done:]])


def _padding(code: ControlFlow, hazards: Hazards) -> Mapping[int, int]:
    """Returns the wait states to add, by the instruction or label that falls through into them."""
    padding = Counter[int]()
    for later, earlier, needed in sorted(_violations(code, hazards)):
        if (elapsed := _following(code, earlier, needed, padding).get(later)) is not None:
            # Either end is on every path between the two. Take the one that runs less often.
            is_outside = code.loop_depth(earlier) < code.loop_depth(later)
            padding[earlier if is_outside else later - 1] += needed - elapsed
    return padding


def _violations(code: ControlFlow, hazards: Hazards) -> Iterator[tuple[int, int, int]]:
    """Yields each instruction that comes too soon after another, that other, and the states due."""
    instructions = code.instructions
    for index, earlier in enumerate(instructions):
        exposed = earlier.writes | earlier.late
        if not exposed or not (reach := hazards.reach(earlier)):
            continue
        ignores_registers = exposed & machine_code.EXEC or "dgemm" in earlier.kinds
        follower = LABEL
        for at, elapsed in _following(code, index, reach, {}).items():
            later = instructions[at]
            follower = later if follower is LABEL else follower
            if ignores_registers or exposed & (later.reads | later.writes):
                needed = hazards.between(earlier, later, follower)
                if elapsed < needed:
                    yield at, index, needed


def _following(
    code: ControlFlow, index: int, reach: int, padding: Mapping[int, int]
) -> dict[int, int]:
    """Maps each instruction within `reach` wait states of this one to its shortest distance."""
    instructions, jumps = code.instructions, code.jumps
    nearest: dict[int, int] = {}
    paths = [(index + 1, padding.get(index, 0))] if code.falls_through(index) else []
    while paths:
        at, elapsed = paths.pop()
        while elapsed < nearest.get(at, reach):
            nearest[at] = elapsed
            elapsed += instructions[at].states
            if at in jumps:
                paths += [(target, elapsed) for target in jumps[at]]
            if not code.falls_through(at):
                break
            elapsed += padding.get(at, 0)
            at += 1
    return nearest

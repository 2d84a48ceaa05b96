"""Detects the two ways in which some releases of LLVM miscompile MX scales.

- The selectors that pick a scale's byte are lost (llvm-project pull request 140183).
- A scale is put in an SGPR or an inline constant, where gfx950 reads bits 30:23 whatever the
  selector says (pull request 158117).
"""

from __future__ import annotations

import itertools
import re
import struct

CHIP = "gfx950"
PROBE = """
using Operand = int __attribute__((ext_vector_type(8)));
using Accumulator = float __attribute__((ext_vector_type(4)));
extern "C" __attribute__((global)) void probe(Operand *x, Accumulator *c, int *scales) {
  int i = __builtin_amdgcn_workitem_id_x();
  c[i] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      x[i], x[i + 64], c[i], 0, 0, 1, scales[i], 2, scales[i + 64]);
}
"""
"""One scaled MFMA, which takes byte 1 of A's scales and byte 2 of B's."""

_LOAD_SCALES = 0xD3AC
"""The upper half of a scaled MFMA's first dword."""
_OP_SEL, _OP_SEL_HI = 11, 27
"""Where its first and second dwords hold the low and high bits of the selectors, A's first."""
_SCALES = re.compile(r"^\s*v_mfma_scale_\w+ (?:[^,\n]+, ){4}([^,\s]+), (\S+)", re.MULTILINE)


def are_in(assembly: str) -> bool:
    return _SCALES.search(assembly) is not None


def are_in_vgprs(assembly: str) -> bool:
    """Checks that each scale is in a VGPR, or is the constant 0, whose bytes are all alike."""
    operands = (operand for pair in _SCALES.findall(assembly) for operand in pair)
    return all(operand.startswith("v") or operand == "0" for operand in operands)


def probe_is_right(code_object: bytes) -> bool:
    """Checks that the compiled `PROBE` has kept its byte selectors."""
    dwords = struct.unpack_from(f"<{len(code_object) // 4}I", code_object)
    return any(
        (first >> 16, first >> _OP_SEL & 3, second >> _OP_SEL_HI & 3) == (_LOAD_SCALES, 0b01, 0b10)
        for first, second in itertools.pairwise(dwords)
    )

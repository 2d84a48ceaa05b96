"""The number formats that matrix cores multiply."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilelang_mfma.arch import Arch


@dataclass(frozen=True)
class Minifloat:
    """Describes a float of at most 8 bits: its fields, and the codes that are not numbers."""

    exponent: int
    mantissa: int
    bias: int
    specials: Literal["none", "ieee", "all_ones", "negative_zero"] = "none"


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    dtypes: tuple[str, ...]
    """TileLang's names for it. Formats below a byte are packed into uint8, low bits first."""
    kind: str
    """Its name in a mnemonic."""
    minifloat: Minifloat | None = None
    selector: int | None = None
    """Its code in the format fields of the f8f6f4 instructions."""

    @property
    def size(self) -> int:
        """Gives the bytes in an element of the buffer that stores it."""
        return max(self.bits // 8, 1)

    def stored(self, count: int) -> int:
        """Counts the buffer elements that `count` numbers take."""
        return count * self.bits // (8 * self.size)

    def numbers(self, stored: int) -> int:
        """Inverts `stored`."""
        return stored * 8 * self.size // self.bits

    def native_on(self, arch: Arch) -> bool:
        """Tells whether the chip has this kind of minifloat, of the two kinds OCP and FNUZ."""
        if self.minifloat is None:
            return True
        return arch.fp8 == ("fnuz" if self.minifloat.specials == "negative_zero" else "ocp")


F64 = Format("f64", 64, ("float64",), "f64")
F32 = Format("f32", 32, ("float32",), "f32")
XF32 = Format("xf32", 32, ("custom[tfloat32]",), "xf32")
F16 = Format("f16", 16, ("float16",), "f16")
BF16 = Format("bf16", 16, ("bfloat16",), "bf16")
I32 = Format("i32", 32, ("int32",), "i32")
I8 = Format("i8", 8, ("int8",), "i8")
E4M3 = Format("e4m3", 8, ("float8_e4m3fn",), "fp8", Minifloat(4, 3, 7, "all_ones"), 0)
E5M2 = Format("e5m2", 8, ("float8_e5m2",), "bf8", Minifloat(5, 2, 15, "ieee"), 1)
E4M3_FNUZ = Format("e4m3fnuz", 8, ("float8_e4m3fnuz",), "fp8", Minifloat(4, 3, 8, "negative_zero"))
E5M2_FNUZ = Format("e5m2fnuz", 8, ("float8_e5m2fnuz",), "bf8", Minifloat(5, 2, 16, "negative_zero"))
E2M3 = Format("e2m3", 6, (), "fp6", Minifloat(2, 3, 1), 2)
E3M2 = Format("e3m2", 6, (), "bf6", Minifloat(3, 2, 3), 3)
E2M1 = Format("e2m1", 4, (), "fp4", Minifloat(2, 1, 1), 4)

FLOAT8_FORMATS = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
OPERAND_FORMATS = (F64, F32, XF32, F16, BF16, I8, *FLOAT8_FORMATS, E2M3, E3M2, E2M1)

FLOAT4 = "float4_e2m1fn"
"""TileLang's type for e2m1. The compiler turns it into packed bytes as it reads a kernel."""

SCALE_BLOCK = 32
"""Numbers along K that share one MX scale."""


def format_of(operand: str, dtype: str, arch: Arch, name: str | None = None) -> Format:
    """Finds the format of a buffer of `dtype`, or the one that `name` says its bytes hold."""
    if dtype == "float8_e4m3":  # TileLang's name for whichever kind the chip has.
        dtype = (E4M3_FNUZ if E4M3_FNUZ.native_on(arch) else E4M3).dtypes[0]
    if name is None:
        for found in OPERAND_FORMATS:
            if dtype in found.dtypes:
                return found
        known = ", ".join(f.dtypes[0] for f in OPERAND_FORMATS if f.dtypes and f is not XF32)
        raise ValueError(
            f"{operand} has dtype {dtype}, which matrix cores do not multiply: cast it to one of "
            f"{known}, or pass packed fp4 or fp6 as uint8 with {operand.lower()}_format"
        )
    for found in OPERAND_FORMATS:
        if found.name == name:
            holders = (*found.dtypes, *(("uint8",) if found.minifloat else ()))
            holders += F32.dtypes if found is XF32 else ()
            if dtype not in holders:
                raise ValueError(
                    f"{operand} has dtype {dtype}, but format {name!r} is stored as "
                    f"{' or '.join(holders)}: change the buffer's dtype or the format"
                )
            return found
    known = ", ".join(f.name for f in OPERAND_FORMATS)
    raise ValueError(f"{operand} has the unknown format {name!r}: use one of {known}")

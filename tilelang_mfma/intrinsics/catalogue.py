"""The MFMA instructions, one line each.

An instruction computes D = X·Yᵀ + D, for X of M×K and Y of N×K. The hardware manuals call X and Y
A and B; here those names belong to the user's matrices, which may go in either way round. Every
lane map follows from the shape, so a record holds only what cannot be derived.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from tilelang_mfma.arch import ARCHS, WAVE, Arch
from tilelang_mfma.device.formats import F32, F64, I32, OPERAND_FORMATS, SCALE_BLOCK, Format
from tilelang_mfma.layout.distribution import Axis, Distribution, registers, threads

MIXED = "f8f6f4"
"""The operand kind of the instructions that take any 8-, 6- or 4-bit float."""

_C_TYPES = {"f64": "double", "f32": "float", "xf32": "float", "f16": "_Float16", "i32": "int"}
_BITS = {f.kind: f.bits for f in OPERAND_FORMATS}


@dataclass(frozen=True)
class Instruction:
    name: str
    """The newest chip's mnemonic, without `v_mfma_`."""
    builtin: str
    m: int
    n: int
    k: int
    kinds: tuple[str, str]
    accumulator: Format
    cycles: Mapping[str, int] = field(compare=False)
    """By chip, for the chips that have it."""
    blocks: int = 1
    """Independent matrices in one MFMA. All get the same X, so N is `blocks` times as wide."""
    scaled: bool = False

    def __post_init__(self) -> None:
        if self.m * self.columns % WAVE or self.k % self.groups:
            raise ValueError(f"{self.name} does not spread evenly over a wave")

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def columns(self) -> int:
        return self.n * self.blocks

    @property
    def groups(self) -> int:
        """Counts the lane groups, which divide K in the operands and the rows in the result."""
        return WAVE // self.columns

    @property
    def depth(self) -> int:
        """Counts the numbers of each operand in one lane."""
        return self.k // self.groups

    @property
    def results(self) -> int:
        """Counts the elements of D in one lane."""
        return self.m // self.groups

    @property
    def result_run(self) -> int:
        """Counts the neighbouring rows of D in one lane."""
        return 1 if self.accumulator is F64 else 4

    def k_axis(self, run: int) -> Axis:
        """Distributes K over the lane groups, `run` numbers at a time."""
        return Axis.of(registers(run), threads(self.groups, self.columns))

    def native_run(self, bits: int) -> int:
        """Counts a lane's neighbours along K in hardware: all its numbers, or 16 of 8 bits."""
        return min(self.depth, 16) if bits == 8 else self.depth

    def operand(self, index: int, bits: int | None = None) -> Distribution:
        """Gives the distribution of X (0) or Y (1), with K last."""
        extent = (self.m, self.columns)[index]
        k = self.k_axis(self.native_run(bits or _BITS.get(self.kinds[index], 8)))
        return Distribution((extent, self.k), (Axis.of(threads(extent, 1)), k), WAVE)

    def scale(self, index: int) -> Distribution:
        """Gives the distribution of the MX scales of X (0) or Y (1)."""
        rows = self.operand(index)
        shape = (rows.shape[0], self.k // SCALE_BLOCK)
        return Distribution(shape, (rows.axes[0], self.k_axis(1)), WAVE)

    def result(self) -> Distribution:
        axes = (self.k_axis(self.result_run), Axis.of(threads(self.columns, 1)))
        return Distribution((self.m, self.columns), axes, WAVE)

    def takes(self, x: Format, y: Format, arch: Arch) -> bool:
        return arch.name in self.cycles and all(
            given.native_on(arch)
            and (given.selector is not None if kind == MIXED else given.kind == kind)
            for given, kind in zip((x, y), self.kinds, strict=True)
        )

    def cycles_on(self, arch: Arch, *formats: Format) -> int:
        """Gives its cycles. The f8f6f4 forms take half as many when no operand has 8 bits."""
        narrow = bool(formats) and max(f.bits for f in formats) < 8
        return self.cycles[arch.name] // (2 if narrow else 1)

    @property
    def c_types(self) -> tuple[tuple[str, int], tuple[str, int]]:
        """Gives the element type and length of the builtin's operands, and of its accumulator."""
        kind = self.kinds[0]
        if kind in _C_TYPES:
            operand = (_C_TYPES[kind], self.depth)
        elif kind == "bf16":
            operand = ("__bf16" if self.depth == 8 else "short", self.depth)
        else:
            operand = ("long long", 1) if self.depth == 8 else ("int", self.depth // 4)
        return operand, (_C_TYPES[self.accumulator.kind], self.results)


def _mfma(name: str, builtin: str, *cycles: int) -> Instruction:
    """Parses a mnemonic such as `f32_16x16x32_fp8_bf8`. `cycles` is by chip, and 0 if absent."""
    scaled = name.startswith("scale_")
    result, shape, *kinds = name.removeprefix("scale_").split("_")
    blocks = int(kinds.pop(0)[:-1]) if kinds and kinds[0] == "16b" else 1
    m, n, rest = shape.split("x")
    k = rest.removesuffix("i8").removesuffix("bf16")
    kinds = kinds or [rest[len(k) :]]
    return Instruction(
        name=name,
        builtin=f"__builtin_amdgcn_mfma_{builtin or name}",
        m=int(m),
        n=int(n),
        k=int(k),
        kinds=(kinds[0], kinds[-1]),
        accumulator={f.kind: f for f in (F32, F64, I32)}[result],
        cycles={chip: count for chip, count in zip(ARCHS, cycles, strict=False) if count},
        blocks=blocks,
        scaled=scaled,
    )


# The builtin, where it is not named after the mnemonic; then cycles on gfx90a, gfx942 and gfx950.
INSTRUCTIONS: tuple[Instruction, ...] = (
    _mfma("f64_16x16x4_f64", "f64_16x16x4f64", 32, 32, 64),
    _mfma("f32_16x16x4_f32", "f32_16x16x4f32", 32, 32, 32),
    _mfma("f32_32x32x2_f32", "f32_32x32x2f32", 64, 64, 64),
    _mfma("f32_16x16x8_xf32", "", 0, 16, 0),
    _mfma("f32_32x32x4_xf32", "", 0, 32, 0),
    _mfma("f32_16x16x32_f16", "", 0, 0, 16),
    _mfma("f32_32x32x16_f16", "", 0, 0, 32),
    _mfma("f32_16x16x16_f16", "f32_16x16x16f16", 32, 16, 16),
    _mfma("f32_32x32x8_f16", "f32_32x32x8f16", 64, 32, 32),
    _mfma("f32_4x4x4_16b_f16", "f32_4x4x4f16", 8, 8, 8),
    _mfma("f32_16x16x32_bf16", "", 0, 0, 16),
    _mfma("f32_32x32x16_bf16", "", 0, 0, 32),
    _mfma("f32_16x16x16_bf16", "f32_16x16x16bf16_1k", 32, 16, 16),
    _mfma("f32_32x32x8_bf16", "f32_32x32x8bf16_1k", 64, 32, 32),
    _mfma("f32_4x4x4_16b_bf16", "f32_4x4x4bf16_1k", 8, 8, 8),
    _mfma("f32_16x16x8bf16", "", 32, 0, 0),
    _mfma("f32_32x32x4bf16", "", 64, 0, 0),
    _mfma("i32_16x16x64_i8", "", 0, 0, 16),
    _mfma("i32_32x32x32_i8", "", 0, 0, 32),
    _mfma("i32_16x16x32_i8", "", 0, 16, 16),
    _mfma("i32_32x32x16_i8", "", 0, 32, 32),
    _mfma("i32_16x16x16i8", "", 32, 0, 0),
    _mfma("i32_32x32x8i8", "", 64, 0, 0),
    *(
        _mfma(f"f32_{shape}_{x}_{y}", "", 0, cycles, cycles)
        for shape, cycles in (("16x16x32", 16), ("32x32x16", 32))
        for x, y in product(("fp8", "bf8"), repeat=2)
    ),
    *(
        _mfma(f"{scale}f32_{shape}_{MIXED}", f"scale_f32_{shape}_{MIXED}", 0, 0, cycles)
        for shape, cycles in (("16x16x128", 32), ("32x32x64", 64))
        for scale in ("", "scale_")
    ),
)

BY_NAME: Mapping[str, Instruction] = {instruction.name: instruction for instruction in INSTRUCTIONS}

"""The matrix cores: D = A·B + C, with each matrix spread over a wave's registers.

Lane `l` of an M×M instruction holds row `l % M` of A and column `l % M` of B, and `l // M` picks
its share of K, or its block if there are several. D's columns go with the lanes in the same way,
and its rows come in runs of four. Each result is summed in float64 and rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tilelang_mfma.arch import ARCHS, WAVE, Arch
from tilelang_mfma.sim.isa import floats, formats
from tilelang_mfma.sim.isa.alu import Table
from tilelang_mfma.sim.isa.operands import DTYPES, LANES, Decoder, Execute, Reader
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.matrices import Decode, Matrices, multiply
from tilelang_mfma.sim.program import Instruction, register

Array = np.ndarray
SELECTABLE = ("fp8", "bf8", "fp6", "bf6", "fp4")
"""The formats that `cbsz` and `blgp` choose for the f8f6f4 instructions."""
_SCALE_BLOCK = 32
_XF32_BITS = np.uint32(0xFFFFE000)
_FLUSHES_DENORMALS = ("gfx90a",)
# The lane from which each lane takes B, for each value of `blgp`.
_B_LANES = (
    LANES,
    LANES % 32,
    LANES | 32,
    (LANES + 16) % WAVE,
    *(LANES % 16 + 16 * n for n in range(4)),
)


@dataclass(frozen=True)
class Mfma:
    size: int
    """M, which is also N."""
    k: int
    a: str
    b: str
    d: str
    cycles: Mapping[str, int]
    """Clocks on the matrix core, for each chip that has the instruction."""
    blocks: int = 1

    def mnemonic(self, arch: Arch) -> str:
        shape = f"v_mfma_{self.d}_{self.size}x{self.size}x{self.k}"
        if arch.name == "gfx90a":
            full_rate = self.a == "bf16" and len(self.cycles) > 1
            return shape + self.a + "_1k" * full_rate
        types = f"{self.a}_{self.b}" if self.a in SELECTABLE else self.a
        return shape + f"_{self.blocks}b" * (self.blocks > 1) + f"_{types}"


def _both_sizes(k: int, a: str, d: str, b: str = "", **cycles: int) -> list[Mfma]:
    """A 16×16 instruction, and the 32×32 one with half its K and twice its cycles."""
    doubled = {name: 2 * count for name, count in cycles.items()}
    return [Mfma(16, k, a, b or a, d, cycles), Mfma(32, k // 2, a, b or a, d, doubled)]


def _catalogue() -> dict[tuple[str, str], Mfma]:
    rows = [
        *_both_sizes(4, "f32", "f32", gfx90a=32, gfx942=32, gfx950=32),
        *_both_sizes(8, "xf32", "f32", gfx942=16),
        *_both_sizes(8, "bf16", "f32", gfx90a=32),
        *_both_sizes(16, "i8", "i32", gfx90a=32),
        *_both_sizes(32, "i8", "i32", gfx942=16, gfx950=16),
        *_both_sizes(64, "i8", "i32", gfx950=16),
        *_both_sizes(128, "f8f6f4", "f32", gfx950=32),
        Mfma(16, 4, "f64", "f64", "f64", {"gfx90a": 32, "gfx942": 32, "gfx950": 64}),
    ]
    for half in ("f16", "bf16"):
        rows += _both_sizes(16, half, "f32", gfx90a=32, gfx942=16, gfx950=16)
        rows += _both_sizes(32, half, "f32", gfx950=16)
        rows.append(Mfma(4, 4, half, half, "f32", dict.fromkeys(ARCHS, 8), blocks=16))
    for a in SELECTABLE[:2]:
        for b in SELECTABLE[:2]:
            rows += _both_sizes(32, a, "f32", b, gfx942=16, gfx950=16)
    named = {(name, row.mnemonic(ARCHS[name])): row for row in rows for name in row.cycles}
    return named | {
        (name, mnemonic.replace("mfma", "mfma_scale")): row
        for (name, mnemonic), row in named.items()
        if row.a == "f8f6f4"
    }


CATALOGUE = _catalogue()
"""By the names of the chip and the instruction."""


def find(instruction: Instruction, arch: Arch) -> Mfma | None:
    return CATALOGUE.get((arch.name, instruction.mnemonic.removesuffix("_e64")))


def operand_formats(mfma: Mfma, instruction: Instruction) -> tuple[str, str]:
    if mfma.a != "f8f6f4":
        return mfma.a, mfma.b
    modifiers = instruction.modifiers
    return SELECTABLE[modifiers.get("cbsz", 0)], SELECTABLE[modifiers.get("blgp", 0)]


def cycles(mfma: Mfma, instruction: Instruction, arch: Arch) -> int:
    """Clocks on the matrix core. With no 8-bit operand, f8f6f4 runs twice as fast."""
    widest = max(map(formats.width_of, operand_formats(mfma, instruction)))
    return mfma.cycles[arch.name] // (2 if widest < 8 else 1)


def operand_map(size: int, k: int, blocks: int, width: int) -> tuple[Array, Array, Array]:
    """For each lane and element of A: its block, row and k. For B, read column for row."""
    count = size * k * blocks // WAVE
    lane, element = np.indices((WAVE, count))
    group, block = divmod(lane // size, blocks)
    run = min(count, 16) if width == 8 else count  # 32 bytes come as two runs, K/2 apart.
    return block, lane % size, group * run + element % run + element // run * (k // 2)


def result_map(size: int, blocks: int, width: int) -> tuple[Array, Array, Array]:
    """For each lane and element of C and D: its block, row and column."""
    lane, element = np.indices((WAVE, size * size * blocks // WAVE))
    group, block = divmod(lane // size, blocks)
    run, groups = (1 if width == 64 else 4), WAVE // (size * blocks)
    return block, (element // run * groups + group) * run + element % run, lane % size


@cache
def _word_order(size: int, k: int, blocks: int, width: int) -> tuple[Array, Array]:
    """The register and the lane of each dword of A, indexed by block, row and place along K."""
    elements = np.empty((blocks, size, k), np.intp)
    elements[operand_map(size, k, blocks, width)] = np.arange(elements.size).reshape(WAVE, -1)
    first, bit = divmod(np.arange(0, k * width, 32), width)
    lane, row = divmod(
        (elements[..., first] * width + bit) // 32, elements.size * width // 32 // WAVE
    )
    return row, lane


@cache
def _row_order(size: int, blocks: int, width: int) -> tuple[tuple[int, ...], ...]:
    """The row of D, counted through all blocks, that each `size` lanes of each register hold."""
    block, row, _ = result_map(size, blocks, width)
    return tuple(map(tuple, (block * size + row)[::size].T.tolist()))


@cache
def _flushed_values(dtype: np.dtype) -> Array:
    values = formats.values_of(dtype)
    tiny = np.finfo(np.float16 if dtype == np.float16 else np.float32).tiny
    return np.where(np.abs(values) < tiny, 0, values)


def _flushes(name: str, arch: Arch) -> bool:
    return arch.name in _FLUSHES_DENORMALS and name in ("f16", "bf16")


def _converter(name: str, arch: Arch) -> Callable[[Array], Array]:
    """Converts dwords to the float64 values packed in them, along the last axis."""
    dtype, width = formats.dtype_of(name, arch), formats.width_of(name)
    if name == "xf32":
        return lambda words: formats.decode(words & _XF32_BITS, dtype)
    if width > 16:
        return lambda words: formats.decode(words, dtype)
    table = _flushed_values(dtype) if _flushes(name, arch) else formats.values_of(dtype)
    if width == 4:
        pairs = table[formats.split(np.arange(256, dtype=np.uint8), 4)].reshape(256, 2)
        return lambda words: pairs.take(words.view(np.uint8), axis=0).reshape(*words.shape[:-1], -1)
    return lambda words: table.take(formats.split(words, width))


def _words(d: Decoder, operand: str, count: int, name: str) -> Reader:
    """Reads `count` registers, or an inline constant repeated in them."""
    if register(operand):
        first = d.rows(operand).start
        return lambda c: c.v[first : first + count, c.sel]
    read = d.bits(operand, "f64" if name == "f64" else "f32")
    return lambda c: np.broadcast_to(
        np.resize(read(c).view(np.uint32), count)[:, None, None], (count, c.size, WAVE)
    )


@cache
def _decoder(
    shape: tuple[int, int, int], name: str, chip: str, scaled: bool, broadcast: tuple[int, int, int]
) -> Decode:
    """Builds the `Decode` for an operand of this (size, k, blocks) and format.

    If it is `scaled`, a last register holds each lane's E8M0 scale. `broadcast` is `cbsz` and
    `abid`, which share A among blocks, and `blgp`, which shares B among lanes.
    """
    (size, k, blocks), (cbsz, abid, blgp) = shape, broadcast
    rows, lanes = _word_order(size, k, blocks, formats.width_of(name))
    if 1 < 1 << cbsz <= blocks:
        lanes = lanes[(np.arange(blocks) >> cbsz << cbsz) + abid]
    order, convert = rows * WAVE + _B_LANES[blgp][lanes], _converter(name, ARCHS[chip])
    if not scaled:
        return lambda words: convert(words.take(order, axis=1))

    scale_lanes = np.arange(size)[None, :, None] + np.arange(k) // _SCALE_BLOCK * size
    return lambda words: (
        convert(words.take(order, axis=1))
        * formats.power_of_two(words[:, -WAVE:]).take(scale_lanes, axis=1)
    )


def _operand(d: Decoder, mfma: Mfma, position: int) -> Callable[[Cohort], Matrices]:
    """Reads A (position 0) or B transposed (position 1), with its MX scales applied."""
    operand, name = d.operands[1 + position], operand_formats(mfma, d.instruction)[position]
    cbsz, abid, blgp = (d.modifiers.get(modifier, 0) for modifier in ("cbsz", "abid", "blgp"))
    broadcast = (0, 0, blgp) if position else (cbsz, abid, 0)
    if mfma.a in ("f8f6f4", "f64"):  # These give the modifiers other meanings.
        broadcast = 0, 0, 0
    scaled = len(d.operands) > 4
    decode = _decoder((mfma.size, mfma.k, mfma.blocks), name, d.arch.name, scaled, broadcast)
    count = mfma.size * mfma.k * mfma.blocks // WAVE * formats.width_of(name) // 32
    read = _words(d, operand, count, name)
    if scaled:
        read = _with_scales(d, position, read)
    return lambda c: c.machine.mfma_operands.get(position, operand, read(c), decode)


def _with_scales(d: Decoder, position: int, read: Reader) -> Reader:
    scales = d.bits(d.operands[4 + position])
    shift = 8 * (d.flag("op_sel", position) + 2 * d.flag("op_sel_hi", position))
    return lambda c: np.concatenate([read(c), c.spread(scales(c) >> shift & 0xFF)[None]])


def _decode(d: Decoder) -> Execute:
    mfma = find(d.instruction, d.arch)
    if mfma is None:
        raise d.unsupported(d.arch.name)
    read_a, read_b = _operand(d, mfma, 0), _operand(d, mfma, 1)
    rows = d.rows(d.operands[0], write=True)
    read_c = _words(d, d.operands[3], rows.stop - rows.start, mfma.d)
    order = _row_order(mfma.size, mfma.blocks, formats.width_of(mfma.d))
    accumulate = partial(_ACCUMULATE[mfma.d], d)
    stored = np.float32 if mfma.d == "f32" else np.uint32
    flushes = _flushes(mfma.a, d.arch)

    def run(c: Cohort) -> None:
        ab = multiply(read_a(c), read_b(c), order).reshape(-1, c.size, WAVE)
        result = accumulate(ab, read_c(c))
        if flushes:
            result = floats.flush(result.astype(np.float32))
        c.v.view(stored)[rows, c.sel] = result  # The matrix cores ignore EXEC.

    return run


def _accumulate_f32(d: Decoder, ab: Array, words: Array) -> Array:
    """Returns float64, which the store rounds."""
    return np.add(ab, words.view(np.float32), out=ab)


def _accumulate_i32(d: Decoder, ab: Array, words: Array) -> Array:
    return ab.astype(np.int32).view(np.uint32) + words


def _accumulate_f64(d: Decoder, ab: Array, words: Array) -> Array:
    addend = formats.unpack(words, 64).view(DTYPES["f64"]) * (-1) ** d.flag("neg", 2)
    sign = (-1) ** (d.flag("neg", 0) + d.flag("neg", 1))
    return formats.pack(sign * ab.transpose(1, 2, 0) + addend, 64)


_ACCUMULATE = {"f32": _accumulate_f32, "i32": _accumulate_i32, "f64": _accumulate_f64}

TABLE: Table = {mnemonic: _decode for _, mnemonic in CATALOGUE}

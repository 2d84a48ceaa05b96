"""Advises on number formats that the chip lacks, and says what becomes of the values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tvm import tirx

from tilelang_mfma.arch import Arch
from tilelang_mfma.device import ir
from tilelang_mfma.device.formats import BF16, E4M3, E5M2, OPERAND_FORMATS, Format
from tilelang_mfma.tools.advice.case import FORMATS, TILE, Case, Cure, at, listed, named
from tilelang_mfma.tools.compiled import Record
from tilelang_mfma.tools.outline import SourceGemm

_BY_DTYPE = {found.dtypes[0]: found for found in OPERAND_FORMATS if found.dtypes}


def widening(case: Case) -> Iterator[Cure]:
    arch, widened = case.arch, [(g, p) for g, p in case.gemms if _widens(g)]
    stored = {name: kind for name, kind in _inputs(case, widened) if not kind.native_on(arch)}
    if not stored or not (widened or arch.fp8):
        return
    kinds = list(dict.fromkeys(stored.values()))
    source = widened[0][1].source if widened else case.outline.source
    yield Cure(
        f"{arch.name} has no {listed(kind.name for kind in kinds)}, so the "
        f"{'GEMM' if widened else 'T.Kernel'}{at(source)} converts {named(stored)} in software. "
        + " ".join(dict.fromkeys(_cure(kinds, kind, arch) for kind in kinds)),
        list(stored),
        # Tiles that suit the conversion would not suit the kernel without it.
        [TILE] * bool(widened),
        topic="widening",
    )


def _inputs(case: Case, gemms: Sequence[tuple[Record, SourceGemm]]) -> Iterator[tuple[str, Format]]:
    """Yields the format of each tensor that is only read, and of these GEMMs' operands."""
    outline = case.outline
    for buffer in (access.buffer for access in ir.nodes(outline.root, tirx.BufferLoad)):
        read = ir.is_global(buffer) and buffer.name not in outline.written
        if read and str(buffer.dtype) in _BY_DTYPE:
            yield buffer.name, _BY_DTYPE[str(buffer.dtype)]
    tensors = {each.tile.buffer: each.tensor.buffer for each in outline.copies if each.loads}
    for gemm, written in gemms:
        for key, buffer in zip(("a_type", "b_type"), written.buffers, strict=False):
            yield tensors.get(buffer, buffer).name, FORMATS[gemm[key]]


def _widens(gemm: Record) -> bool:
    are_small = all(FORMATS[gemm[key]].minifloat for key in ("a_type", "b_type"))
    return are_small and gemm["a_type"] != gemm["multiplied_as"][0]


def _own(foreign: Format, arch: Arch) -> Format:
    """Finds the chip's fp8 with the same fields or with room for them, or else bfloat16."""
    kind = foreign.kind if foreign.bits == 8 else E4M3.kind
    return next((f for f in OPERAND_FORMATS if f.kind == kind and f.native_on(arch)), BF16)


def _cure(kinds: Sequence[Format], foreign: Format, arch: Arch) -> str:
    own = _own(foreign, arch)
    dtype = own.dtypes[0]
    store = f"Store {f'the {foreign.name}' if len(kinds) > 1 else 'the values'} as {dtype}"
    if own.bits > foreign.bits or not own.minifloat:
        return f"{store}, which holds each exactly, and shorten the tile's K if LDS then overflows."
    cast = f"{store}, by x.float().to(torch.{dtype})."
    if arch.fp8 == "ocp":
        least = 1 - own.minifloat.bias
        return f"{cast} That changes results a little: values below 2**{least} lose their last bit."
    if foreign is E5M2:  # Its top exponent holds no numbers, so FNUZ has room for them all.
        return f"{cast} That is exact for finite values."
    return (
        f"{store}, but not by a cast, which makes NaN of all above 240. Halve the values and "
        "double the scales: set each byte 0x80 (minus zero, which would be NaN) to 0, then "
        f".view(torch.{dtype}). With no scales, double the result for each operand so changed. "
        "That is exact for finite values."
    )

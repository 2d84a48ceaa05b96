"""Describes a GEMM call as the user wrote it, and checks it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import arith, tirx
from tvm.ir import Op

from tilelang_mfma.arch import Arch
from tilelang_mfma.device.formats import OPERAND_FORMATS, SCALE_BLOCK, XF32, format_of
from tilelang_mfma.device.ir import element_size, is_fragment, load, plain, store
from tilelang_mfma.intrinsics.preshuffle import BLOCK_ROWS, BLOCK_SCALES
from tilelang_mfma.intrinsics.tiling import Problem, roles
from tilelang_mfma.layout.distribution import Index, ceil_div
from tilelang_mfma.layout.moves import WIDEST
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.effects import READ, WRITE

GEMMS = GEMM, SCALED_GEMM = "tl.tileop.gemm", "tl.tileop.gemm_blockscaled"
OPTIONS = "mfma.options"
"""The annotation with what only this backend understands, as JSON."""

_GRANULARITIES = ("sf_a_granularity_k", "sf_b_granularity_k")


@dataclass(frozen=True, eq=False)
class Region:
    buffer: tirx.Buffer
    origin: tuple[Index, ...]
    extents: tuple[Index, ...]

    @staticmethod
    def of(source: Any) -> Region:
        """Reads a buffer, a `BufferRegion`, or the `tl.region` call that tile operators take."""
        if isinstance(source, tirx.Buffer):
            buffer, origin, extents = source, [0] * len(source.shape), source.shape
        elif isinstance(source, tirx.BufferRegion):
            buffer = source.buffer
            origin, extents = [r.min for r in source.region], [r.extent for r in source.region]
        else:
            start = source.args[0]
            buffer, origin, extents = start.buffer, start.indices, list(source.args)[2:]
        return Region(buffer, tuple(map(plain, origin)), tuple(map(plain, extents)))

    def argument(self, mask: int) -> tirx.Call:
        start = load(self.buffer, self.origin)
        return tirx.call_intrin("handle", Op.get("tl.region"), start, mask, *self.extents)

    def rewritten(self, change: Callable[[Any], Any]) -> Region:
        """Applies `change` to the first element's load. New leading axes get extent 1."""
        start = change(load(self.buffer, self.origin))
        ones = (1,) * (len(start.indices) - len(self.extents))
        return Region(start.buffer, tuple(map(plain, start.indices)), ones + self.extents)

    @property
    def spanned(self) -> list[int]:
        return [dim for dim, n in enumerate(self.extents) if not (isinstance(n, int) and n == 1)]

    @property
    def shape(self) -> tuple[Index, ...]:
        """The extents of the `spanned` axes."""
        return tuple(self.extents[dim] for dim in self.spanned)

    def at(self, steps: Sequence[Index]) -> list[Index]:
        """Gives an element's indices in the buffer, from its place along the `spanned` axes."""
        by_dim = dict(zip(self.spanned, steps, strict=True))
        return self.offset([by_dim.get(dim, 0) for dim in range(len(self.origin))])

    def offset(self, steps: Sequence[Index]) -> list[Index]:
        """Gives an element's indices in the buffer, from its place along the last axes."""
        padded = [0] * (len(self.origin) - len(steps)) + list(steps)
        return [start + step for start, step in zip(self.origin, padded, strict=True)]

    def load(self, steps: Sequence[Index]) -> tirx.BufferLoad:
        return load(self.buffer, self.offset(steps))

    def store(self, steps: Sequence[Index], value: Index) -> tirx.BufferStore:
        return store(self.buffer, self.offset(steps), value)

    @property
    def in_registers(self) -> bool:
        return is_fragment(self.buffer)

    @property
    def whole(self) -> bool:
        numbers = all(isinstance(i, int) for i in (*self.origin, *self.extents))
        shape = tuple(map(plain, self.buffer.shape))
        return numbers and not any(self.origin) and self.extents == shape

    def last(self, count: int, name: str) -> tuple[int, ...]:
        """Gives the last `count` extents, and checks that they are constants and the others 1."""
        extents = self.extents
        constant = all(isinstance(extent, int) and extent > 0 for extent in extents)
        if len(extents) < count or not constant or any(n != 1 for n in extents[:-count]):
            raise ValueError(
                f"{name} is a region of shape {list(extents)} in {self.buffer.name}: it must have "
                f"constant, positive extents on its last {count} axes, and one index on each other"
            )
        return extents[-count:]


@dataclass(frozen=True, eq=False)
class GemmCall:
    operands: tuple[Region, ...]
    """A and B, then their scales if they have any."""
    c: Region
    transposed: tuple[bool, bool]
    policy: int
    clear: Index
    k_pack: int = 1
    instruction: str | None = None
    formats: tuple[str | None, str | None] = (None, None)
    preshuffled: tuple[bool, bool] = (False, False)
    scaled: tuple[int, ...] = ()
    """The sides that have scales."""
    scales_preshuffled: tuple[bool, bool] = (False, False)
    granularities: tuple[int, int] = (SCALE_BLOCK, SCALE_BLOCK)
    """Elements along K that share a scale, for A and for B."""
    k_start: Index = 0
    """Where this call's K starts, within the K that the scales cover."""
    annotations: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(call: tirx.Call) -> GemmCall:
        a, b, c, transpose_a, transpose_b, _, _, _, policy, clear, *rest = call.args
        regions = tuple(Region.of(region) for region in (a, b, *rest[3:5]))
        transposed = bool(transpose_a), bool(transpose_b)
        found = GemmCall(regions, Region.of(c), transposed, int(policy), plain(clear))
        if len(regions) > 2:
            sizes: Any = tuple(int(call.annotations[key]) for key in _GRANULARITIES)
            found = replace(found, scaled=(0, 1), granularities=sizes, k_start=plain(rest[5]))
        found = found.with_annotations(call.annotations or {})
        return replace(found, operands=regions[: 2 + len(found.scaled)])

    def with_annotations(self, annotations: Mapping[str, Any]) -> GemmCall:
        options = json.loads(text_of(annotations.get(OPTIONS, "{}")))
        fields: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in options.items()}
        return replace(self, k_pack=int(annotations.get("k_pack", 1)), **fields)

    def to_tir(self) -> tirx.Call:
        m, n, k = self.shape()
        annotations = dict(self.annotations)
        if self.k_pack != 1:
            annotations["k_pack"] = as_expr(self.k_pack)
        options = {
            "instruction": self.instruction,
            "formats": any(self.formats) and self.formats,
            "preshuffled": any(self.preshuffled) and self.preshuffled,
            "scaled": len(self.scaled) == 1 and self.scaled,
            "scales_preshuffled": any(self.scales_preshuffled) and self.scales_preshuffled,
        }
        if given := {key: value for key, value in options.items() if value}:
            annotations[OPTIONS] = tirx.StringImm(json.dumps(given))
        a, b, *scales = (region.argument(READ) for region in self.operands)
        clear = self.clear if isinstance(self.clear, tirx.PrimExpr) else bool(self.clear)
        c = self.c.argument(WRITE if clear is True else READ | WRITE)
        args = [a, b, c, *self.transposed, m, n, k, self.policy, clear, 0, *self.c.origin[-2:]]
        if scales:
            args += [scales[0], scales[-1], self.k_start]  # TileLang's operator always takes two.
            annotations |= dict(zip(_GRANULARITIES, map(as_expr, self.granularities), strict=True))
        op = Op.get(SCALED_GEMM if scales else GEMM)
        return tirx.call_intrin("handle", op, *args, annotations=annotations)

    @property
    def roles(self) -> tuple[str, ...]:
        return roles(self.scaled)

    def unscaled(self) -> GemmCall:
        return replace(self, operands=self.operands[:2], scaled=())

    def scales(self, side: int) -> tuple[Region, str]:
        """Gives the scales of a side that has them, and their role."""
        operand = 2 + self.scaled.index(side)
        return self.operands[operand], self.roles[operand]

    def k_last(self, side: int) -> bool:
        return self.preshuffled[side] or self.transposed[side] == bool(side)

    def stored_shape(self, side: int) -> tuple[int, int]:
        """Gives the side's extent along M or N, and along K in elements of its buffer."""
        region, name = self.operands[side], self.roles[side]
        if not self.preshuffled[side]:
            rows, columns = region.last(2, name)
            return (rows, columns) if self.k_last(side) else (columns, rows)
        down, across, *block = region.last(4, name)
        expected = [BLOCK_ROWS, WIDEST // element_size(region.buffer)]
        if block != expected or [plain(n) for n in list(region.buffer.shape)[-2:]] != expected:
            raise ValueError(
                f"{name} is preshuffled, so it must be whole blocks of {expected}, not {block}: "
                "slice only the first two axes of what tilelang_mfma.preshuffle returns"
            )
        return down * block[0], across * block[1]

    def shape(self) -> tuple[int, int, int]:
        """Gives M, N and K, and checks that the operands agree on them."""
        bits = {f.name: f.bits for f in OPERAND_FORMATS if f.bits < 8}
        (m, stored_a), (n, stored_b) = self.stored_shape(0), self.stored_shape(1)
        k_a, k_b = (
            stored * 8 / bits.get(name or "", 8)
            for stored, name in zip((stored_a, stored_b), self.formats, strict=True)
        )
        c = self.c.last(2, "C")
        if (m, n) != c or k_a != k_b or k_a % 1:
            raise ValueError(
                f"the shapes disagree: A is {m}×{k_a:g} and B is {k_b:g}×{n}, after transpose_A="
                f"{self.transposed[0]} and transpose_B={self.transposed[1]}, and C is "
                f"{c[0]}×{c[1]}; they must be M×K, K×N and M×N, so check the tiles and the flags"
            )
        return m, n, int(k_a)

    def check(self) -> None:
        """Checks what every target asks of the arguments."""
        if isinstance(self.k_pack, bool) or self.k_pack not in (1, 2):
            raise ValueError(f"k_pack is {self.k_pack!r}: use 1 or 2")
        for side in (side for side in (0, 1) if side not in self.scaled):
            if self.scales_preshuffled[side]:
                raise ValueError(
                    f"the scales of {self.roles[side]} are said to be preshuffled, but there are "
                    f"none: pass {roles([side])[2]}"
                )
        *rows, k = self.shape()
        for side in self.scaled:
            self._check_scales(side, rows[side], k)

    def scales_shape(self, side: int) -> tuple[int, ...]:
        region, name = self.scales(side)
        if not self.scales_preshuffled[side]:
            return region.last(2, name)
        (down, across, rows, columns), block = region.last(4, name), [BLOCK_ROWS, BLOCK_SCALES]
        stored = [plain(n) for n in list(region.buffer.shape)[-2:]], element_size(region.buffer)
        if stored != (block, 1) or rows != BLOCK_ROWS or (across > 1 and columns != BLOCK_SCALES):
            raise ValueError(
                f"{name} is preshuffled, so it must be blocks of {block} bytes, not "
                f"{[rows, columns]} of {region.buffer.dtype}: slice what "
                "tilelang_mfma.preshuffle(..., scales=True) returns on its first two axes, and on "
                "its last only within one block"
            )
        return down * rows, across * columns

    def _check_scales(self, side: int, rows: int, k: int) -> None:
        region, name = self.scales(side)
        dtype, granularity = str(region.buffer.dtype), self.granularities[side]
        found, columns = self.scales_shape(side)
        if dtype not in ("uint8", "float8_e8m0fnu", "uint32") or granularity % SCALE_BLOCK:
            raise ValueError(
                f"{name} is {dtype} with one scale for {granularity} numbers: scales must be E8M0 "
                f"bytes (uint8, or four in a uint32), each for a multiple of {SCALE_BLOCK} numbers"
            )
        start = self.k_start if isinstance(self.k_start, int) else 0
        needed = ceil_div(start + k, granularity * element_size(region.buffer))
        if found != rows or columns < needed:
            raise ValueError(
                f"{name} is {found}×{columns}, but {rows} rows of K={k} need {rows}×{needed}: "
                "give one row of scales for each row of A, or column of B"
            )

    def check_for_mfma(self) -> None:
        self.check()
        c = self.c.buffer
        if not is_fragment(c):
            raise ValueError(
                f"C is {c.name}, in {c.scope()} memory, but MFMA accumulates in registers: "
                "allocate it with T.alloc_fragment, and copy it out afterwards"
            )
        for name, region in zip(self.roles, self.operands, strict=True):
            if region.buffer.data.same_as(c.data) and not _apart(region, self.c):
                raise ValueError(
                    f"{name} and C are both {c.name}, so the GEMM would overwrite its own "
                    f"input: copy {c.name} to another fragment and pass that as {name}"
                )
            if str(region.buffer.dtype) in XF32.dtypes:
                raise ValueError(
                    f"{name} is {region.buffer.name}, of type tfloat32, which TileLang cannot "
                    'write in HIP: declare it float32, and give T.gemm_v2 the format "xf32"'
                )
            if region.buffer.scope() in ("local", "local.var"):
                raise ValueError(
                    f"{name} is {region.buffer.name}, which is private to each thread: allocate it "
                    "with T.alloc_fragment or T.alloc_shared"
                )

    def problem(self, arch: Arch) -> Problem:
        sides = zip(self.roles, self.operands, self.formats, strict=False)
        a, b = (format_of(name, str(x.buffer.dtype), arch, given) for name, x, given in sides)
        return Problem(arch, *self.shape(), (a, b), (self.k_last(0), self.k_last(1)), self.scaled)

    def replacing(self, operands: Sequence[Region], c: Region) -> GemmCall:
        return replace(self, operands=tuple(operands), c=c)

    def with_regions(self, change: Callable[[Region], Region]) -> GemmCall:
        return self.replacing([*map(change, self.operands)], change(self.c))


def _apart(first: Region, second: Region) -> bool:
    """Whether two regions of one buffer provably share no element."""
    analyzer = arith.Analyzer()
    spans = zip(first.origin, first.extents, second.origin, second.extents, strict=False)
    return first.buffer.same_as(second.buffer) and any(
        analyzer.can_prove(tirx.any(as_expr(a + m) <= b, as_expr(b + n) <= a))
        for a, m, b, n in spans
    )


def text_of(annotation: Any) -> str:
    """Reads an annotation that is a string or a `StringImm`."""
    return str(getattr(annotation, "value", annotation))

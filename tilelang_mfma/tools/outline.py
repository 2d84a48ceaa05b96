"""Outlines a `T.Kernel` as written, so that a report can speak of its buffers, loops and lines."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.call import GEMMS, GemmCall, Region
from tilelang_mfma.program.effects import BARRIER
from tilelang_mfma.program.kernel import LAYOUTS, source_of
from tilelang_mfma.program.launch import ROOT

REGION, _THREAD_INDEX = "tl.region", "tl.launch_thread_idx"


@dataclass(frozen=True, eq=False)
class TensorCopy:
    """A `T.copy` or `T.atomic_add` between a tensor and one of the kernel's own buffers."""

    statement: tirx.Evaluate
    tensor: Region
    tile: Region
    loads: bool


@dataclass(frozen=True, eq=False)
class SourceGemm:
    """A GEMM, and the innermost loop around it."""

    source: str
    call: GemmCall
    loop: tirx.For | None

    @property
    def buffers(self) -> list[tirx.Buffer]:
        """Lists A, B and C."""
        return [region.buffer for region in (*self.call.operands[:2], self.call.c)]


@dataclass(frozen=True, eq=False)
class Reach:
    """How one axis of a GEMM's tile lies in a tensor."""

    start: Index
    size: Index | None
    """The tensor's extent. None if the tile's place in it is looked up."""
    by_grid: bool
    by_loop: bool


@dataclass(frozen=True, eq=False)
class Outline:
    root: tirx.Stmt
    block_indices: tuple[tirx.Var, ...] = ()
    thread_indices: tuple[tirx.Var, ...] = ()

    @property
    def source(self) -> str:
        return source_of(self.root)

    @cached_property
    def loops(self) -> list[tirx.For]:
        """Lists the serial loops, innermost first."""
        return [n for n in ir.nodes(self.root, tirx.For) if n.kind != tirx.ForKind.PARALLEL]

    @cached_property
    def buffers(self) -> list[tirx.Buffer]:
        """Lists the buffers that it allocates with a constant shape."""
        own = (b for block in ir.nodes(self.root, tirx.SBlock) for b in block.alloc_buffers)
        return list(filter(_is_fixed, own))

    @cached_property
    def annotated(self) -> set[str]:
        """Names the buffers in `T.annotate_layout`."""
        blocks = ir.nodes(self.root, tirx.SBlock)
        laid = {getattr(k, "data", k) for b in blocks for k in b.annotations.get(LAYOUTS, {})}
        return {buffer.name for buffer in self.buffers if buffer.data in laid}

    @cached_property
    def counts_threads(self) -> bool:
        """Whether it uses a thread's own number, and so may rely on how many there are."""
        return ir.mentions(self.root, self.thread_indices)

    @cached_property
    def syncs(self) -> set[str]:
        """Lists the lines that call `T.sync_threads`."""
        return {
            source_of(s) for s in ir.nodes(self.root, tirx.Evaluate) if ir.op_name(s) == BARRIER
        }

    @cached_property
    def gemms(self) -> list[SourceGemm]:
        return [
            SourceGemm(source_of(each), GemmCall.of(each.value), self._loop_around(each))
            for each in ir.nodes(self.root, tirx.Evaluate)
            if ir.op_name(each) in GEMMS
        ]

    @cached_property
    def copies(self) -> list[TensorCopy]:
        found = []
        for each in ir.nodes(self.root, tirx.Evaluate):
            ends = list(each.value.args)[:2] if ir.op_name(each) not in ("", *GEMMS) else []
            if [ir.op_name(end) for end in ends] == [REGION] * 2:
                source, target = map(Region.of, ends)
                if (loads := ir.is_global(source.buffer)) != ir.is_global(target.buffer):
                    tensor, tile = (source, target) if loads else (target, source)
                    found.append(TensorCopy(each, tensor, tile, loads))
        return [each for each in found if _is_fixed(each.tile.buffer)]

    @cached_property
    def written(self) -> set[str]:
        """Names the tensors that it stores to."""
        stores = (each.buffer for each in ir.nodes(self.root, tirx.BufferStore))
        copied = (each.tensor.buffer for each in self.copies if not each.loads)
        return {buffer.name for buffer in (*stores, *copied) if ir.is_global(buffer)}

    def copies_in(self, loop: tirx.For | None) -> list[TensorCopy]:
        """Lists the copies whose innermost loop this is."""
        return [each for each in self.copies if self._loop_around(each.statement) == loop]

    def _loop_around(self, statement: tirx.Stmt) -> tirx.For | None:
        around = (n for n in self.loops if any(map(statement.same_as, ir.nodes(n.body))))
        return next(around, None)

    @cached_property
    def _by_line(self) -> dict[str, list[tirx.Stmt]]:
        found: dict[str, list[tirx.Stmt]] = {}
        for each in ir.nodes(self.root, tirx.Stmt):
            if not isinstance(each, tirx.SeqStmt) and (source := source_of(each)):
                found.setdefault(source, []).append(each)
        return found

    def statements(self, source: str) -> list[tirx.Stmt]:
        """Lists those that start on one line, innermost first."""
        return self._by_line.get(source, [])

    def buffers_at(self, source: str) -> list[tirx.Buffer]:
        """Lists the buffers that one line's statements touch, in their bodies too."""
        kinds = tirx.BufferLoad | tirx.BufferStore
        accesses = (a for each in self.statements(source) for a in ir.nodes(each, kinds))
        return list(dict.fromkeys(access.buffer for access in accesses))

    def loop_at(self, source: str) -> tirx.For | None:
        """Finds the innermost serial loop that is on this line, or around it."""
        loops = (self._loop_around(each) for each in self.statements(source))
        return next((n for n in self.loops if source_of(n) == source), next(loops, None))

    def reach(self, call: GemmCall, axis: int) -> Reach | None:
        """Finds how M, N or K (0, 1 or 2) lies in a tensor, if any copy shows it."""
        return next(self._reaches(call, axis), None)

    def is_chunked(self, call: GemmCall) -> bool:
        """Whether two axes run over the same rows, so that the tile is part of the algorithm."""
        starts = [
            (axis, reach.start)
            for axis in range(3)
            for reach in self._reaches(call, axis)
            if reach.by_grid or reach.by_loop
        ]
        return any(i != j and ir.same(a, b) for (i, a), (j, b) in combinations(starts, 2))

    def _reaches(self, call: GemmCall, axis: int) -> Iterator[Reach]:
        holders = [(call.c, axis - 2)] if axis < 2 else []
        for side in (side for side in (0, 1) if axis in (side, 2) and not call.preshuffled[side]):
            holders.append((call.operands[side], -1 if call.k_last(side) == (axis == 2) else -2))
        for region, dim in holders:
            for tensor, tile in self._pairs(region):
                along = dict(zip(tile.spanned, tensor.spanned, strict=False))
                at = along.get(dim % len(tile.extents))
                if at is not None and ir.same(tensor.extents[at], region.extents[dim]):
                    yield self._reach(tensor, at)

    def _pairs(self, region: Region) -> Iterator[tuple[Region, Region]]:
        if ir.is_global(region.buffer):
            yield region, region
        yield from ((t.tensor, t.tile) for t in self.copies if t.tile.buffer == region.buffer)

    def _reach(self, tensor: Region, dim: int) -> Reach:
        start = tensor.origin[dim]
        for bind in reversed(ir.nodes(self.root, tirx.Bind)):
            if ir.mentions(start, [bind.var]):
                start = ir.substitute(start, {bind.var: bind.value})
        return Reach(
            start,
            None if ir.nodes(start, tirx.BufferLoad) else ir.plain(tensor.buffer.shape[dim]),
            ir.mentions(start, self.block_indices),
            ir.mentions(start, [loop.loop_var for loop in self.loops]),
        )


def _is_fixed(buffer: tirx.Buffer) -> bool:
    return all(isinstance(size, tirx.IntImm) for size in buffer.shape)


def outlines(function: tirx.PrimFunc, count: int) -> list[Outline]:
    """Outlines each of `count` compiled kernels, or gives empty ones if the count differs."""
    roots = [block for block in ir.nodes(function.body, tirx.SBlock) if block.name_hint == ROOT]
    if len(roots) != count:
        return [Outline(tirx.Evaluate(0))] * count
    loops = ir.nodes(function.body, tirx.For)
    blocks = tuple(n.loop_var for n in loops if n.kind == tirx.ForKind.THREAD_BINDING)
    binds = ir.nodes(function.body, tirx.Bind)
    threads = tuple(bind.var for bind in binds if ir.op_name(bind.value) == _THREAD_INDEX)
    return [Outline(root, blocks, threads) for root in roots]

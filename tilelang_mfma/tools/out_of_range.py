"""Counts the reads beyond a tensor, which give zeros and so can hide a wrong offset.

The machine code cannot tell them from loads that the user's own conditions, or a prefetch past the
last iteration, switch off. So a twin of the function runs. It has an atomic counter before each
read that is not known to be in range, and only those statements that the counters depend on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tilelang.language as T
import torch
from tvm import tirx

from tilelang_mfma import sim
from tilelang_mfma.device import ir
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import BREAKS, CONTINUE, POINTERS, READ, RETURN, WRITE, Effects
from tilelang_mfma.program.facts import Facts, within
from tilelang_mfma.program.kernel import OCCUPANCY, source_of
from tilelang_mfma.program.launch import ROOT
from tilelang_mfma.runtime import Launch
from tilelang_mfma.sim.timing.census import spread
from tilelang_mfma.tools.compiled import Compiled
from tilelang_mfma.tools.outline import REGION

_COUNTERS = "out_of_range_counters"
_BUDGET = 1_000_000
"""Instructions that the twin may run beyond each launch's first and last workgroup: about 0.5 s."""
_LEAST_WAVE_COST = 50
_MOST_LAUNCHES = 16
_LEAVES, _BLOCKS = ("BufferStore", "Evaluate", "Bind"), ("For", "IfThenElse", "While")
_IM2COL = "im2col"
"""It reads beyond the tensor on purpose, as padding."""


@dataclass(frozen=True)
class OutOfRange:
    """One kernel's reads out of range."""

    workgroups: int | None
    """How many ran. None if every read is known to be in range."""
    elements: dict[tuple[str, str], int]
    """By tensor and line."""


def count_reads(compiled: Compiled, inputs: Sequence[Any]) -> list[OutOfRange | None]:
    """Counts each kernel's, or gives None where they cannot be counted."""
    function, unknown = compiled.function, [None] * len(compiled.kernels)
    roots = [block for block in ir.nodes(function.body, tirx.SBlock) if block.name_hint == ROOT]
    if len(roots) != len(unknown):
        return list(unknown)
    counting = _Counting(function, [kernel.outline.counts_threads for kernel in compiled.kernels])
    twin = ir.rewrite(function, counting.root, "SBlock", outermost=True)
    doubted = {kernel for kernel, *_ in counting.slots[len(roots) :]}
    counts = _run(compiled, counting.finished(twin), inputs) if doubted else None

    def found(kernel: int) -> OutOfRange | None:
        if kernel not in doubted:
            return OutOfRange(None, {})
        if counts is None or not counts[kernel]:
            return None
        slots = list(zip(counting.slots, counts, strict=False))[len(roots) :]
        return OutOfRange(counts[kernel], {s[1:]: n for s, n in slots if n and s[0] == kernel})

    return list(map(found, range(len(roots))))


def _run(compiled: Compiled, twin: tirx.PrimFunc, inputs: Sequence[Any]) -> list[int] | None:
    if (executable := compiled.changed(twin)) is None:
        return None
    tensors = (value for value in inputs if isinstance(value, torch.Tensor))
    device = next((tensor.device for tensor in tensors), "meta")
    size = int(twin.buffer_map[twin.params[-1]].shape[0])
    counters = torch.zeros(size, dtype=torch.int64, device=device)
    launches = executable.sandboxed_launches([*inputs, counters])[:_MOST_LAUNCHES]
    try:
        for launch in launches:
            if not _sample(launch, _BUDGET // len(launches)):
                break
    except sim.SimulationError:
        return None
    arguments = (each for launch in launches for each in launch.args)
    ours = next((a for a in arguments if isinstance(a, sim.Tensor) and a.name == _COUNTERS), None)
    return None if ours is None else ours.contents().view(np.int64).tolist()


def _sample(launch: Launch, budget: int) -> bool:
    """Runs some workgroups, with the first and the last. Tells whether later launches can run."""
    count, quietly = prod(launch.grid), {"trace": False, "sanitize": False}
    first = launch.sample([0], **quietly)
    affordable = budget // (first.cost + _LEAST_WAVE_COST * first.waves)
    others = sorted({*spread(count, max(affordable, 1)).tolist(), count - 1} - {0})
    written = first.traffic.written | launch.sample(others, **quietly).traffic.written
    return len(others) == count - 1 or written <= {_COUNTERS}


class _Counting:
    """Puts in the counters. The first ones count each kernel's workgroups."""

    def __init__(self, function: tirx.PrimFunc, counts_threads: Sequence[bool]) -> None:
        self._facts, self._counts_threads = Facts().with_code(function.body), counts_threads
        self.slots = [(kernel, "", "") for kernel in range(len(counts_threads))]
        """Each counter's kernel, tensor and line."""
        most = len(self.slots) + len(ir.nodes(function.body, tirx.Stmt)) * len(function.params)
        self._counters, self._kernel = tirx.decl_buffer((most,), "int64", _COUNTERS), -1

    def root(self, block: tirx.SBlock) -> tirx.SBlock | None:
        if block.name_hint != ROOT:
            return None
        self._kernel += 1
        started = _once(self._add(self._kernel, 1))
        body = ir.sequence([started, self._block(block.body, source_of(block), False)])
        notes = {key: value for key, value in block.annotations.items() if key != OCCUPANCY}
        return ir.with_block(block, body=body, annotations=notes)

    def finished(self, twin: tirx.PrimFunc) -> tirx.PrimFunc:
        """Gives the twin its counters as a last parameter, and drops what they do not need."""
        handle, needed, before = tirx.Var(_COUNTERS, "handle"), {self._counters.data}, 0

        def sliced(block: tirx.SBlock) -> tirx.SBlock | None:
            is_root = block.name_hint == ROOT
            return ir.with_block(block, body=_sliced(block.body, needed)) if is_root else None

        while len(needed) > before:
            before, body = len(needed), ir.rewrite(twin.body, sliced, "SBlock", outermost=True)
        buffers = {**twin.buffer_map, handle: self._counters}
        return tirx.PrimFunc([*twin.params, handle], body, twin.ret_type, buffers, twin.attrs)

    def _block(self, body: tirx.Stmt, source: str, in_parallel: bool) -> tirx.Stmt:
        def counted(stmt: tirx.Stmt) -> tirx.Stmt:
            place = source_of(stmt) or source
            inside = in_parallel or getattr(stmt, "kind", None) == tirx.ForKind.PARALLEL
            reads = (read for value in _values(stmt) for read in _reads(value, []))
            counters = [c for read in reads for c in self._count(stmt, *read, place, in_parallel)]
            return ir.sequence([*counters, _mapped(stmt, lambda b: self._block(b, place, inside))])

        return ir.rewrite(body, counted, *_LEAVES, *_BLOCKS, outermost=True)

    def _count(
        self, stmt: tirx.Stmt, read: Region, conditions: list[Any], source: str, in_parallel: bool
    ) -> Iterator[tirx.Stmt]:
        shape, facts = read.buffer.shape, self._facts
        # TileLang takes an index that is surely negative to count from the end.
        first = [
            i + n if facts.bounds(i)[1] < 0 else i for i, n in zip(read.origin, shape, strict=True)
        ]
        last = [start + extent - 1 for start, extent in zip(first, read.extents, strict=True)]
        if not (doubts := facts.unproved(*within(first, shape), *within(last, shape))):
            return
        inside = (
            tirx.max(tirx.min(_long(end) + 1, _long(size)) - tirx.max(_long(start), 0), 0)
            for start, end, size in zip(first, last, shape, strict=True)
        )
        outside = prod(tirx.max(_long(extent), 0) for extent in read.extents) - prod(inside)
        if (slot := (self._kernel, read.buffer.name, source)) not in self.slots:
            self.slots.append(slot)
        counter = self._add(self.slots.index(slot), outside)
        for condition in reversed([*conditions, tirx.Not(tirx.all(*doubts))]):
            counter = ir.when([condition], counter)
        tiles = [region.buffer for region, _ in _regions(stmt)]
        is_own = self._counts_threads[self._kernel] and (
            not tiles or any(map(ir.is_private, tiles))
        )
        yield counter if in_parallel or is_own else _once(counter)

    def _add(self, slot: int, amount: Any) -> tirx.Stmt:
        return tirx.Evaluate(T.atomic_add(self._counters[slot], _long(amount)))


def _long(value: Any) -> tirx.PrimExpr:
    return as_expr(value).astype("int64")


def _once(stmt: tirx.Stmt) -> tirx.Stmt:
    """Has a workgroup run the statement once, where each of its threads would."""
    return tirx.For(tirx.Var("once", "int32"), 0, 1, tirx.ForKind.PARALLEL, stmt)


def _values(stmt: tirx.Stmt) -> list[tirx.PrimExpr]:
    """Lists what a statement evaluates itself, outside any body."""
    if isinstance(stmt, tirx.For):
        return [stmt.min, stmt.extent]
    if isinstance(stmt, tirx.IfThenElse | tirx.While):
        return [stmt.condition]
    return [stmt.value, *getattr(stmt, "indices", ())]


def _mapped(stmt: tirx.Stmt, change: Any) -> tirx.Stmt:
    """Changes a statement's bodies. A serial loop loses its pipelining, which needs its GEMM."""
    if isinstance(stmt, tirx.For):
        notes = {} if stmt.kind == tirx.ForKind.SERIAL else stmt.annotations
        return ir.with_loop(stmt, body=change(stmt.body), annotations=notes)
    if isinstance(stmt, tirx.While):
        return tirx.While(stmt.condition, change(stmt.body))
    if isinstance(stmt, tirx.IfThenElse):
        otherwise = None if stmt.else_case is None else change(stmt.else_case)
        return tirx.IfThenElse(stmt.condition, change(stmt.then_case), otherwise)
    return stmt


def _regions(stmt: tirx.Stmt) -> list[tuple[Region, int]]:
    """Lists the regions that a tile operator takes, each with its mask."""
    arguments = stmt.value.args if ir.op_name(stmt) else ()
    return [(Region.of(a), int(a.args[1])) for a in arguments if ir.op_name(a) == REGION]


def _reads(value: tirx.PrimExpr, conditions: list[Any]) -> list[tuple[Region, list[Any]]]:
    """Lists an expression's reads of tensors, each with the conditions under which it is made."""
    found = []

    def visit(node: Any) -> Any:
        name, parts = ir.op_name(node), []
        if isinstance(node, tirx.And | tirx.Or):
            needed = node.a if isinstance(node, tirx.And) else tirx.Not(node.a)
            parts = [(node.a, []), (node.b, [needed])]
        elif name == ir.CHOICE or isinstance(node, tirx.Select):
            test, yes, no = (
                node.args if name else (node.condition, node.true_value, node.false_value)
            )
            parts = [(test, []), (yes, [test]), (no, [tirx.Not(test)])]
            parts = parts if test.dtype.lanes == 1 else parts[:1]
        elif name in (REGION, *POINTERS) or isinstance(node, tirx.BufferLoad):
            load = node.args[0] if name else node
            parts = [(index, []) for index in load.indices]
            is_read = not name or (name == REGION and int(node.args[1]) == READ)
            if is_read and ir.is_global(load.buffer) and (region := _region(node)):
                found.append((region, conditions))
        elif not name.endswith(_IM2COL) and not isinstance(node, tirx.Let):
            return None
        found.extend(read for part, more in parts for read in _reads(part, conditions + more))
        return node

    ir.rewrite(value, visit, "BufferLoad", "Call", "And", "Or", "Select", "Let", outermost=True)
    return found


def _region(node: Any) -> Region | None:
    """Gives what a load or a region covers, unless an index is a vector with gaps."""
    if not isinstance(node, tirx.BufferLoad):
        return Region.of(node)
    spans = [
        (i.base, int(i.lanes)) if isinstance(i, tirx.Ramp) and ir.is_one(i.stride) else (i, 1)
        for i in node.indices
    ]
    if not spans or any(start.dtype.lanes > 1 for start, _ in spans):
        return None
    return Region(node.buffer, *zip(*spans, strict=True))


def _sliced(body: tirx.Stmt, needed: set[tirx.Var]) -> tirx.Stmt:
    """Keeps the statements that write or name anything `needed`, and adds what those need."""

    def kept(stmt: tirx.Stmt) -> tirx.Stmt:
        if isinstance(stmt, tirx.For | tirx.IfThenElse | tirx.While):
            new = _mapped(stmt, lambda inner: _sliced(inner, needed))
            leaves = ir.nodes(new, tirx.BufferStore | tirx.Evaluate)
            is_needed = any(isinstance(s, tirx.BufferStore) or ir.op_name(s) for s in leaves)
        else:
            new, changes = stmt, {*Effects.of(stmt).writes}
            changes |= {region.buffer.data for region, mask in _regions(stmt) if mask & WRITE}
            changes |= {stmt.var} if isinstance(stmt, tirx.Bind) else set()
            is_needed = bool(changes & needed) or ir.op_name(stmt) in (*BREAKS, CONTINUE, RETURN)
        if not is_needed:
            return tirx.Evaluate(0)
        used = Effects.of(*_values(stmt))
        needed.update(used.reads, used.variables)
        return new

    return ir.rewrite(body, kept, *_LEAVES, *_BLOCKS, outermost=True)

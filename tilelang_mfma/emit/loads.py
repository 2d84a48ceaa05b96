"""The loads of a pipeline's copies, for any iteration.

A load for an iteration beyond the last gets an empty descriptor, so it reads no memory, and a loop
may have fewer iterations than stages, or none.
"""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import (
    OPAQUE_SGPR,
    SCHED_BARRIER,
    TABLE_ENTRY,
    UNIFORM,
    WAIT_VMCNT,
)
from tilelang_mfma.emit.copies import Staging
from tilelang_mfma.emit.direct import Direct
from tilelang_mfma.emit.gathers import Retime
from tilelang_mfma.emit.items import Item, Work
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.nodes import Map, walk


class Loads:
    def __init__(self, storage: Storage, pipeline: Pipeline) -> None:
        self._facts, self._is_rolled = storage.kernel.facts, not pipeline.is_short
        self.staged = {c: Staging(storage, c) for c in pipeline.copies if not c.direct}
        self.direct = {c: Direct(storage, pipeline, c) for c in pipeline.copies if c.direct}
        self._is_followed = bool(self.direct) and storage.plan.needs_lds_after(pipeline)
        maps = (n for n in walk(pipeline.bodies[0]) if type(n) is Map and self.direct)
        calls = (call for node in maps for call in ir.nodes(node.body, tirx.Call))
        self._awaits_a_table = any(map(TABLE_ENTRY.is_called_by, calls))
        self.header: tirx.For = ir.with_loop(pipeline.header, annotations={})
        self._successor, self._first, self._storage = pipeline.successor, list[tirx.Stmt](), storage
        self._counting: list[tirx.Stmt] = []
        if ir.nodes(self.header.extent, tirx.Select):  # Too long to spell out at every use.
            named = ir.array("trip_count", 1, self.header.extent.dtype)
            count = self.header.extent
            count = UNIFORM.value("int32", count) if count.dtype.bits == 32 else count
            self._counting = [tirx.AllocBuffer(named), ir.store(named, [0], count)]
            self.header = ir.with_loop(self.header, extent=named[0])
        self.done = self.header.loop_var - self.header.min
        """Iterations so far."""

    def landing(self) -> list[Item]:
        """Waits for loads beyond the last iteration, which write zeros, if LDS is used again."""
        return [Work(WAIT_VMCNT[0]())] * self._is_followed

    def tables_landing(self) -> list[Item]:
        """Waits ahead of the loop for a table that only its arithmetic reads.

        LLVM would wait at the first use, and so for all direct loads on every iteration.
        """
        return [Work(WAIT_VMCNT[0]())] * self._awaits_a_table

    def retime(self, number: Index, copy: Copy) -> Retime:
        """Moves code to an iteration. A copy whose loads are not all cut off stops at the last."""
        header = self.header
        if len(ir.nodes(copy.body.value, tirx.BufferLoad)) > len(copy.reads):
            last = tirx.max(header.extent - 1, 0)
            number = tirx.min(as_expr(number).astype(last.dtype), last)
        return lambda stmt: ir.substitute(stmt, {header.loop_var: header.min + number})

    def exists(self, number: Index) -> list[tirx.PrimExpr]:
        return self._facts.unproved(number < self.header.extent)

    def declarations(self) -> list[tirx.Stmt]:
        """Declares the loads' arrays, and loads what must precede the first iteration's loads."""
        parts: list[Staging | Direct] = [*self.staged.values(), *self.direct.values()]
        body = self._counting + [stmt for part in parts for stmt in part.declarations()]
        if self._successor:  # Their arrays outlive one iteration of the outer loop.
            self._storage.lasting += [stmt for stmt in body if isinstance(stmt, tirx.AllocBuffer)]
            body = [stmt for stmt in body if not isinstance(stmt, tirx.AllocBuffer)]
        for copy, staging in self.staged.items():
            body += staging.look_up(self.retime(0, copy), first=True)
        for copy in self.direct:
            for number in range(1 - copy.iterations, 0):
                body += self.into_lds(copy, number)
        return body

    def first(self, code: Sequence[tirx.Stmt]) -> list[tirx.Stmt]:
        """Gives the first iteration's loads, which the run before this one may have made."""
        successor = self._successor
        self._first += code
        return [ir.when([successor.is_first], ir.sequence(code))] if successor and code else [*code]

    def for_the_successor(self) -> list[Item]:
        """Makes those `first` loads for the next run. No wave may still be using the tiles."""
        if self._successor is None:
            return []
        code = ir.substitute(ir.sequence(self._first), self._successor.values)
        # Left as they were, the registers would stay live from the pipeline's last loads on.
        unused = ir.sequence(stmt for staging in self.staged.values() for stmt in staging.clear())
        branch = tirx.IfThenElse(self._successor.exists, code, unused)
        return [Work(ir.sequence([branch, SCHED_BARRIER()]))]

    def into_registers(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        staging = self.staged[copy]
        this, following = self.retime(number, copy), self.retime(number + 1, copy)
        loads = staging.load(this, following, self.exists(number))
        shift = [] if isinstance(number, int) and not number else staging.shift()
        return ir.written_at(copy.place.source, *shift, *loads)

    def into_lds(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        served = max(number, 0) if isinstance(number, int) else number
        active = self.exists(served)
        if active and self._is_rolled and not isinstance(served, int):
            active = [OPAQUE_SGPR.value(served.dtype, served) < self.header.extent]
        pieces = self.direct[copy].prefetches(number, self.retime(served, copy), active)
        return ir.written_at(copy.place.source, *pieces)

    def prefetches(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        """Lists the pieces that bring an iteration's tile into LDS, and the next into registers."""
        if copy.direct:
            return ir.statements(ir.sequence(self.into_lds(copy, number)))
        stored, loaded, following = (self.retime(number + ahead, copy) for ahead in range(3))
        return self.staged[copy].prefetches(stored, loaded, following, self.exists(number + 1))

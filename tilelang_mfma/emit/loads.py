"""The loads of a pipeline's copies, for any trip.

A load for a trip beyond the last gets an empty descriptor, so it reads no memory, and a loop may
have fewer trips than stages, or none.
"""

from __future__ import annotations

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import HERE, UNIFORM, WAIT_FOR_LOADS
from tilelang_mfma.emit.copies import Staging
from tilelang_mfma.emit.direct import Direct
from tilelang_mfma.emit.gathers import Trip
from tilelang_mfma.emit.steps import Step, Work
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.plan.prefetch import Pipeline
from tilelang_mfma.program.copies import Copy


class Loads:
    def __init__(self, storage: Storage, pipeline: Pipeline) -> None:
        self._facts, self._is_rolled = storage.kernel.facts, not pipeline.is_short
        self.staged = {c: Staging(storage, c) for c in pipeline.copies if not c.direct}
        self.direct = {c: Direct(storage, pipeline, c) for c in pipeline.copies if c.direct}
        self._is_followed = bool(self.direct) and storage.plan.needs_lds_after(pipeline)
        self.header: tirx.For = ir.with_loop(pipeline.header, annotations={})
        self._counting: list[tirx.Stmt] = []
        if ir.nodes(self.header.extent, tirx.Select):  # Too long to spell out at every use.
            trips = ir.array("trips", 1, self.header.extent.dtype)
            count = self.header.extent
            count = UNIFORM.value("int32", count) if count.dtype.bits == 32 else count
            self._counting = [tirx.AllocBuffer(trips), ir.store(trips, [0], count)]
            self.header = ir.with_loop(self.header, extent=trips[0])
        self.done = self.header.loop_var - self.header.min
        """Trips so far."""

    def landing(self) -> list[Step]:
        """Loads for trips beyond the last write zeros, so others must wait to use their LDS."""
        return [Work(WAIT_FOR_LOADS[0]())] * self._is_followed

    def trip(self, number: Index, copy: Copy) -> Trip:
        """Beyond the last trip, a copy whose loads are not all cut off repeats the last."""
        header = self.header
        if len(ir.nodes(copy.body.value, tirx.BufferLoad)) > len(copy.reads):
            last = tirx.max(header.extent - 1, 0)
            number = tirx.min(as_expr(number).astype(last.dtype), last)
        return lambda stmt: ir.substitute(stmt, {header.loop_var: header.min + number})

    def exists(self, number: Index) -> list[tirx.PrimExpr]:
        return self._facts.unproved(number < self.header.extent)

    def declarations(self) -> list[tirx.Stmt]:
        """With what must be loaded before the first trip's loads."""
        parts: list[Staging | Direct] = [*self.staged.values(), *self.direct.values()]
        body = self._counting + [stmt for part in parts for stmt in part.declarations()]
        for copy, staging in self.staged.items():
            body += staging.look_up(self.trip(0, copy), first=True)
        for copy in self.direct:
            for number in range(1 - copy.trips, 0):
                body += self.into_ring(copy, number)
        return body

    def into_registers(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        staging = self.staged[copy]
        trips = self.trip(number, copy), self.trip(number + 1, copy)
        loads = staging.load(*trips, self.exists(number))
        shift = [] if isinstance(number, int) and not number else staging.shift()
        return ir.written_at(copy.place.source, *shift, *loads)

    def into_ring(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        served = max(number, 0) if isinstance(number, int) else number
        active = self.exists(served)
        if active and self._is_rolled and not isinstance(served, int):
            active = [HERE.value(served.dtype, served) < self.header.extent]
        pieces = self.direct[copy].refills(number, self.trip(served, copy), active)
        return ir.written_at(copy.place.source, *pieces)

    def refills(self, copy: Copy, number: Index) -> list[tirx.Stmt]:
        """What brings a trip's tile into LDS. Registers then take the next trip's."""
        if copy.direct:
            return ir.statements(ir.sequence(self.into_ring(copy, number)))
        stored, loaded, following = (self.trip(number + ahead, copy) for ahead in range(3))
        return self.staged[copy].refills(stored, loaded, following, self.exists(number + 1))

"""Describes a pipelined loop's body as the scheduler's steps, and keeps the code of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, count

from tvm import tirx

from tilelang_mfma.arch import (
    BANK_BYTES,
    BYTES_IN_FLIGHT,
    ISSUE_CYCLES,
    LDS_LATENCY,
    MEMORY_LATENCY,
    SIMDS_PER_CU,
    WAVE,
)
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.emit.copies import now
from tilelang_mfma.emit.items import Work
from tilelang_mfma.emit.loads import Loads
from tilelang_mfma.emit.nodes import emit_gemm, emit_leaf
from tilelang_mfma.emit.pieces import Piece, Touch, cut, joined
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.intrinsics.nest import Nest, Packing, Read
from tilelang_mfma.intrinsics.transfer import Transfer
from tilelang_mfma.plan.budget import registers
from tilelang_mfma.plan.costs import Cost
from tilelang_mfma.plan.pipelines import Pipeline
from tilelang_mfma.plan.planner import Plan
from tilelang_mfma.plan.schedules import Iteration
from tilelang_mfma.program.copies import Copy
from tilelang_mfma.program.effects import Access, Effects
from tilelang_mfma.program.nodes import Gemm, Node, Opaque, scratch_of
from tilelang_mfma.schedule.steps import Cell, Step, Unit

_MEMORY = Cell(-1)
"""All that the loop writes in global memory."""
_AFTER_AN_MFMA = 16
"""Cycles from the end of an MFMA until the vector unit may read its result. `gfx942/256x128-scaled`
is estimated 1% slower at 0, and 1% faster at 32."""


@dataclass(frozen=True, eq=False)
class StepCode:
    """A step, and its code for the loop's current iteration."""

    step: Step
    source: str
    piece: Piece | None = None
    shared: Sequence[Access] = ()
    """What barriers may have to keep apart."""
    copy: Copy | None = None
    """Whose loads it issues."""
    rank: int = 0
    """Among the copy's prefetches. Those have no piece, as each iteration's is made anew."""


class LoopBodies:
    """Makes the bodies of a plan's loops when they are asked for, and keeps them."""

    def __init__(self, plan: Plan) -> None:
        self.storage = Storage(plan)
        self.of = cache(partial(Body, self.storage))

    def describe(self, loop: Pipeline) -> Iteration:
        return self.of(loop).iteration


class Body:
    def __init__(self, storage: Storage, pipeline: Pipeline) -> None:
        # A fragment is loaded into spare registers, and leaves them before the next load.
        spared = {c: replace(c, ahead=2) for c in pipeline.copies if c.target.in_registers}
        body = tuple(spared.get(n, n) if isinstance(n, Copy) else n for n in pipeline.bodies[0])
        self.loop = pipeline = replace(pipeline, bodies=(body,))
        self._storage, self.kernel, self.loads = storage, storage.kernel, Loads(storage, pipeline)
        self.addresses = [s for each in self.loads.staged.values() for s in each.hoist_addresses()]
        self._pace, effects = storage.kernel.arch.pace, pipeline.inner_effects
        self._tiles = {copy.target.buffer.data: copy for copy in pipeline.copies}
        self._steady = (effects.reads - storage.kernel.changed_by(effects)) | self._tiles.keys()
        self._numbers: dict[tirx.Var, int] = defaultdict(count().__next__)
        self._names: dict[tirx.Var, tirx.PrimExpr] = {}
        self._read: set[Cell] = set()
        self._waves_meet = any(map(_writes_lds, {*pipeline.bodies[0]} - {*pipeline.copies}))
        self.codes: list[StepCode] = []
        self.before: list[tirx.Stmt] = []
        """Declarations, and the loads for the first iteration."""
        self.staged: dict[Transfer, tirx.Buffer] = {}
        """The registers that the GEMMs' reads fill."""
        self._blocks: dict[tuple[tirx.Buffer, range], None] = {}
        for node in body:
            self._add(node)
        self._unpack_interleaved_accumulators()
        copies = [[i for i, s in enumerate(self.codes) if s.copy is c] for c in pipeline.copies]
        staging = sum(each.registers for each in self.loads.staged.values())
        self.iteration = Iteration(self._steps(), copies, staging)

    def _add(self, node: Node) -> None:
        loads = self.loads
        if isinstance(node, Gemm):
            self._gemm(node)
        elif isinstance(node, Opaque) and isinstance(node.stmt, tirx.Bind):
            self._name(node, emit_leaf(self._storage, node)[0].code)
        elif not (isinstance(node, Copy) and node.prefetched):
            for work in emit_leaf(self._storage, node):
                self._work(node, work)
        elif node.target.in_registers:
            self._load(node, ir.sequence(loads.into_registers(node, loads.done + 1)))
            self._work(node, Work(ir.sequence(loads.staged[node].store(now))))
        else:
            self._prefetches(node)

    def _prefetches(self, copy: Copy) -> None:
        tile = frozenset([self._cell(_reading(copy.target.buffer))])
        codes = self.loads.prefetches(copy, self.loads.done)
        loading = [not copy.direct or helpers.BUFFER_LOAD_TO_LDS.is_called_by(c) for c in codes]
        cycles = MEMORY_LATENCY * copy.bytes / BYTES_IN_FLIGHT / sum(loading)
        for rank, loads in enumerate(loading):
            buffers = self.loop.buffers * copy.direct
            step = Step(Unit.MEMORY, writes=tile, cycles=cycles * loads, buffers=buffers)
            step = replace(step, is_direct=loads and copy.direct)
            self.codes.append(StepCode(step, copy.place.source, copy=copy, rank=rank))

    def _unpack_interleaved_accumulators(self) -> None:
        """Forbids packed arithmetic where neighbours belong to different MFMAs, and would move."""
        apart = {c.data for c, registers in self._blocks if registers.step > 1}
        for number, made in enumerate(self.codes):
            if made.piece and any(touch.storage in apart for touch in made.piece.touches):
                step, piece = replace(made.step, saving=0), replace(made.piece, packed=None)
                self.codes[number] = replace(made, step=step, piece=piece)

    def _steps(self) -> list[Step]:
        """Adds registers to the steps. A touch of an unknown element meets all of its array."""
        users = {a.storage for a in self.loop.inner_effects.accesses if a.is_private}
        touches = [made.piece.touches if made.piece else () for made in self.codes]
        cells: dict[tirx.Var, dict[int, Cell]] = defaultdict(dict)
        for touch in chain(*touches):
            known, store = cells[touch.storage], self._numbers[touch.storage]
            known.setdefault(-1, Cell(store, -1))
            for number in () if touch.storage in users else touch.elements or ():
                known[number] = Cell(store, number, touch.size / BANK_BYTES)

        def met(found: Iterable[Touch]) -> Iterable[Cell]:
            for touch in found:
                known = cells[touch.storage]
                exact = touch.elements is not None and len(known) > 1
                yield from map(known.__getitem__, touch.elements or ()) if exact else known.values()

        return [
            replace(
                made.step,
                reads=made.step.reads.union(met(touch for touch in own if touch.reads)),
                writes=made.step.writes.union(met(touch for touch in own if touch.writes)),
            )
            for made, own in zip(self.codes, touches, strict=True)
        ]

    def accumulators(self) -> list[tuple[tirx.Buffer, range]]:
        """Lists the accumulators that nothing but MFMAs touches."""
        others = (made.piece for made in self.codes if made.step.unit is Unit.VECTOR)
        touched = {touch.storage for piece in others if piece for touch in piece.touches}
        return [block for block in self._blocks if block[0].data not in touched]

    def _name(self, node: Node, bind: tirx.Bind) -> None:
        """Names a value. One that reads nothing is computed wherever it is used."""
        value = ir.substitute(bind.value, self._names)
        if Effects.of(value).accesses:
            array = ir.array(bind.var.name, 1, bind.var.dtype)
            code = ir.sequence([tirx.AllocBuffer(array), ir.store(array, [0], value)])
            self._work(node, Work(code, node.effects.accesses))
            value = array[0]
        self._names[bind.var] = value

    def _work(self, node: Node, work: Work) -> None:
        declarations, pieces = cut(ir.substitute(work.code, self._names), self._pace)
        self.before += declarations
        accesses = [access for access in work.touches if access.in_memory]
        if any(map(self._changes, accesses)) and any(piece.in_memory for piece in pieces):
            pieces = [joined(pieces)]  # Barriers would come between them.
        self.codes += [self._step_code(node, piece, accesses) for piece in pieces]

    def _step_code(self, node: Node, piece: Piece, accesses: Sequence[Access] = ()) -> StepCode:
        accesses, cost = accesses if piece.in_memory else (), piece.cost
        shared = list(filter(self._changes, accesses))
        written = frozenset(cell for a in accesses if a.writes for cell in self._overwritten(a))
        step = Step(
            Unit.VECTOR,
            frozenset(self._cell(access) for access in accesses if access.reads),
            written,
            max(cost.cycles, ISSUE_CYCLES * piece.in_memory),
            LDS_LATENCY if piece.in_memory else cost.latency,
            cost.saving,
            cost.always_packed,
            shares=written,
        )
        return StepCode(step, node.place.source, piece, shared)

    def _load(self, copy: Copy, code: tirx.Stmt) -> None:
        """Adds a step that takes values out of spare registers, and loads the next iteration's."""
        declarations, pieces = cut(code, self._pace)
        self.before += declarations
        made = self._step_code(copy, joined(pieces))
        self.codes.append(replace(made, step=replace(made.step, loads=True), copy=copy))

    def _gemm(self, node: Gemm) -> None:
        nests: list[Nest] = []

        def kept(nest: Nest) -> tirx.Stmt:
            nests.append(nest)
            return tirx.Evaluate(0)

        if isinstance(node.call.clear, int) and node.call.clear:
            c = self._storage.arrays[node.call.c.buffer]
            self._work(node, Work(ir.loop(int(c.shape[0]), lambda r: ir.store(c, [r], 0))))
            node = replace(node, call=replace(node.call, clear=False))
        clearing = emit_gemm(self._storage, node, kept)
        self._work(node, Work(clearing, Effects.of(node.call.clear).accesses))
        (nest,) = nests
        # What an earlier GEMM has read of a tile is still there, if the tile cannot have changed.
        nest.share({t: r for t, r in self.staged.items() if not self._changes(_reading(t.buffer))})
        for transfer, array in nest.staged.items():
            if transfer not in self.staged:
                self.staged[transfer] = array
                self.before += [tirx.AllocBuffer(array), transfer.declare()]

        operands: dict[int, dict[int, set[Cell]]] = defaultdict(lambda: defaultdict(set))
        for read in nest.reads:
            cell = self._operand(read, node.place.source)
            for user in read.users:
                operands[user][read.operand].add(cell)
        packs: dict[int, list[StepCode]] = defaultdict(list)
        for packing in nest.pack_apart() if self._waves_meet else ():
            cells, *_ = [operands[user].pop(packing.operand) for user in packing.users]
            packs[packing.users[0]].append(self._pack(node, packing, frozenset(cells)))
        step = Step(Unit.MATRIX, cycles=nest.tiling.cycles / len(nest.mfmas))
        for number, mfma in enumerate(nest.mfmas):
            (c, results), reads = mfma.result, frozenset(chain(*operands[number].values()))
            self._blocks[c, results] = None
            own = replace(step, reads=reads, writes=reads if mfma.masks else frozenset())
            own = replace(
                own, latency=_AFTER_AN_MFMA, result=Cell(self._numbers[c.data], results[0])
            )
            used = [*((*operand, mfma.masks) for operand in mfma.operands), (c, results, True)]
            touches = [
                Touch(array.data, frozenset(at), ir.element_size(array), True, writes)
                for array, at, writes in used
            ]
            piece = Piece(mfma.code, touches, keeper=helpers.KEEP_MFMA_ALIVE(c, results[0]))
            self.codes += [*packs[number], StepCode(own, node.place.source, piece)]

    def _pack(self, node: Gemm, packing: Packing, reads: frozenset[Cell]) -> StepCode:
        """Makes a step of repacking an operand, so that it can fill a wait for other waves."""
        words, size = packing.words, ir.element_size(packing.words)
        touch = Touch(words.data, frozenset(range(int(words.shape[0]))), size, False, True)
        cost = Cost(ISSUE_CYCLES * registers(ir.shape_of(words), size))
        step = Step(Unit.VECTOR, reads, cycles=cost.cycles)
        self.before.append(tirx.AllocBuffer(words))
        return StepCode(step, node.place.source, Piece(packing.code, [touch], cost))

    def _operand(self, read: Read, source: str) -> Cell:
        """Gives the cell that an LDS read fills, and makes the read a step when first asked."""
        kernel, access = self._storage.kernel, _reading(read.transfer.buffer)
        size = read.move.count * ir.element_size(read.registers)
        cell = Cell(self._numbers[read.registers.data], read.move.register, size / BANK_BYTES)
        if cell not in self._read:
            self._read.add(cell)
            phases = kernel.arch.lds_reads[max(size, BANK_BYTES)]
            cycles = len(phases.groups) * min(kernel.threads // WAVE, SIMDS_PER_CU)
            step = Step(Unit.LDS, frozenset([self._cell(access)]), frozenset([cell]), cycles)
            copy = self._tiles.get(access.storage)
            direct = self.loads.direct.get(copy) if copy else None
            shift = copy.target.origin[0] * direct.pitch if copy and direct else 0
            shared = [access] * self._changes(access)
            self.codes.append(StepCode(step, source, Piece(read.issue(shift)), shared))
        return cell

    def _changes(self, access: Access) -> bool:
        """Whether the loop may write there, other than by a prefetch."""
        return access.storage not in self._steady

    def _cell(self, access: Access) -> Cell:
        is_apart = access.storage in self._storage.plan.spaces or not self._changes(access)
        return Cell(self._numbers[access.storage]) if is_apart else _MEMORY

    def _overwritten(self, access: Access) -> list[Cell]:
        """Lists its cell, and those of whatever has the same bytes of LDS at another time."""
        spaces = self._storage.plan.spaces
        if (own := spaces.get(access.storage)) is None:
            return [self._cell(access)]
        return [Cell(self._numbers[data]) for data, space in spaces.items() if space.meets(own)]


def _writes_lds(node: Node) -> bool:
    return scratch_of(node) is not None or any(a.in_lds and a.writes for a in node.effects.accesses)


def _reading(tile: tirx.Buffer) -> Access:
    return Access.to(tile, True, False)

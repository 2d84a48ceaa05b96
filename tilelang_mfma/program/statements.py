"""A traced function as a flat list of statements, each with the loops and branches around it.

It takes any function. What it cannot follow may touch any element.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import CONTINUE, READ, WRITE, Access, Effects

_ELEMENTWISE = ("tl.tileop.copy", "tl.tileop.async_copy", "tl.tileop.fill")


class Kind(Enum):
    WORKGROUP = auto()
    THREAD = auto()
    PARALLEL = auto()
    SERIAL = auto()
    BRANCH = auto()


@dataclass(frozen=True, eq=False)
class Level:
    """A variable that counts from 0 to `bound`, or a branch whose condition is `bound`."""

    kind: Kind
    variable: tirx.Var | None
    bound: Any
    """None for a `while`."""


Nest = tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    position: int
    nest: Nest
    """Outermost first."""
    effects: Effects
    defines: tirx.Var | None = None

    def levels(self, *kinds: Kind) -> list[Level]:
        return [level for level in self.nest if level.kind in kinds]

    @property
    def launch(self) -> Level | None:
        """Its kernel's outermost axis. None for host code."""
        return next(iter(self.levels(Kind.WORKGROUP)), None)


class Statements:
    """The nth parallel axis has the same variable in every statement, a `T.copy`'s included."""

    def __init__(self, function: tirx.PrimFunc) -> None:
        self.all: list[Statement] = []
        self.loaded: dict[tirx.Var, tirx.PrimExpr] = {}
        """The names whose values come from memory. All others are replaced by their values."""
        self._values: dict[tirx.Var, Index] = {}
        self._counters: dict[tirx.Var, tirx.PrimExpr] = {}
        """What each `T.alloc_var` holds just now, where that is known."""
        self._pointers: dict[tirx.Var, tirx.Var] = {}
        self._threads: dict[int, tirx.Var] = {}
        self._axes: dict[int, tirx.Var] = {}
        self._used = set(ir.nodes(function.body, tirx.Var))
        self._visit(function.body, ())

    def _visit(self, stmt: Any, nest: Nest) -> None:
        match stmt:
            case tirx.SeqStmt():
                for part in stmt.seq:
                    self._visit(part, nest)
            case tirx.SBlockRealize():
                for axis, value in zip(stmt.block.iter_vars, stmt.iter_values, strict=True):
                    self._values[axis.var] = self._value(value, nest)
                counts = enumerate(stmt.block.annotations.get("tl.launch_threads", ()))
                threads = (Level(Kind.THREAD, self._threads[i], as_expr(n)) for i, n in counts)
                self._visit(stmt.block.init, nest := (*nest, *threads))
                self._visit(stmt.block.body, nest)
            case tirx.For():
                self._repeat(stmt.body, self._loop(stmt, nest), nest)
            case tirx.While():
                endless = Level(Kind.SERIAL, tirx.Var("iteration", "int32"), None)
                self._repeat(stmt.body, (*nest, endless), nest, stmt.condition)
            case tirx.IfThenElse():
                holds = self._value(stmt.condition.astype("bool"), nest)
                for side, test in (stmt.then_case, holds), (stmt.else_case, tirx.Not(holds)):
                    self._visit(side, (*nest, Level(Kind.BRANCH, None, test)))
                    self._forget(() if side is None else Effects.of(side).writes)
            case tirx.AttrStmt() if ir.is_launch(stmt):
                level = Level(_kind_of(stmt.node), stmt.node.var, self._value(stmt.value, nest))
                self._visit(stmt.body, (*nest, level))
            case tirx.AttrStmt():
                self._visit(stmt.body, nest)
            case tirx.Bind():
                self._bind(stmt, nest)
            case tirx.Evaluate() if ir.op_name(stmt).startswith("tl.tileop."):
                regions = (x for x in stmt.value.args if ir.op_name(x) == "tl.region")
                self._forget(Region.of(region).buffer.data for region in regions)
                self._operator(self._known(stmt.value), nest)
            case tirx.Stmt():
                self._add(nest, effects := Effects.of(stmt := self._known(stmt)))
                self._forget(effects.writes)
                if _sets_a_variable(stmt) and _is_arithmetic(stmt.value):
                    self._counters[stmt.buffer.data] = stmt.value

    def _known(self, root: Any) -> Any:
        """With each name and variable replaced by its value, where that is known."""
        if self._counters:
            self._forget(a.storage for a in Effects.of(root).accesses if a.indices is None)
            root = ir.rewrite(root, lambda load: self._counters.get(load.buffer.data), "BufferLoad")
        return ir.substitute(root, self._values)

    def _forget(self, storage: Iterable[tirx.Var]) -> None:
        for data in storage:
            self._counters.pop(data, None)

    def _repeat(self, body: tirx.Stmt, nest: Nest, outer: Nest, condition: Any = None) -> None:
        """A loop's body. A variable that each iteration adds one fixed step to is followed."""
        effects, before = Effects.of(body), dict(self._counters)
        self._forget(effects.writes)
        is_serial = len(nest) > len(outer) and nest[-1].kind is Kind.SERIAL
        regions = (Region.of(x) for x in ir.nodes(body) if ir.op_name(x) == "tl.region")
        self._forget(unseen := {region.buffer.data for region in regions})
        followed = {}
        for store in filter(_sets_a_variable, ir.statements(body)):
            data, current = store.buffer.data, ir.load(store.buffer, store.indices)
            writes = sum(a.writes and a.storage.same_as(data) for a in effects.accesses)
            if is_serial and data in before.keys() - unseen and writes == 1:
                step = as_expr(ir.plain(self._known(store.value - current)))
                is_fixed = not ir.mentions(step, [nest[-1].variable, *ir.defined(body)])
                if is_fixed and _is_arithmetic(step) and CONTINUE not in effects.calls:
                    followed[data] = before[data] + nest[-1].variable * step
        self._counters |= followed
        self._visit(body if condition is None else tirx.IfThenElse(condition, body, None), nest)
        self._forget(effects.writes)

    def _add(self, nest: Nest, effects: Effects, defines: tirx.Var | None = None) -> None:
        accesses = (
            replace(a, storage=self._pointers.get(a.storage, a.storage)) for a in effects.accesses
        )
        effects = replace(effects, accesses=tuple(accesses))
        self.all.append(Statement(len(self.all), nest, effects, defines))

    def _value(self, value: tirx.PrimExpr, nest: Nest) -> tirx.PrimExpr:
        """One that touches memory becomes a statement, and gets a name."""
        if _is_arithmetic(value := self._known(value)):
            return value
        self.loaded[name := tirx.Var("loaded", value.dtype)] = value
        self._add(nest, Effects.of(value), name)
        return name

    def _bind(self, stmt: tirx.Bind, nest: Nest) -> None:
        name, value = stmt.var, stmt.value
        if ir.op_name(value) == "tl.launch_thread_idx":
            self._threads[int(value.args[0])] = name
        elif str(name.dtype) == "handle" and isinstance(value, tirx.Var):
            self._pointers[name] = self._pointers.get(value, value)
        elif str(name.dtype) == "handle":
            self._value(value, nest)
        elif name in self._used or not Effects.of(value).is_pure:  # A named slice is never used.
            self._values[name] = self._value(value, nest)

    def _loop(self, loop: tirx.For, nest: Nest) -> Nest:
        start, count = self._value(loop.min, nest), self._value(loop.extent, nest)
        if loop.kind == tirx.ForKind.PARALLEL:
            nest, number = self._parallel(nest, count)
        else:
            kind = Kind.SERIAL if loop.thread_binding is None else _kind_of(loop.thread_binding)
            nest = (*nest, Level(kind, number := loop.loop_var, count))
        step = 1 if loop.step is None else self._value(loop.step, nest)
        self._values[loop.loop_var] = start + number * step
        return nest

    def _parallel(self, nest: Nest, count: Index) -> tuple[Nest, Index]:
        """The nest with one more parallel axis, and the position along it."""
        if ir.same(count, 1):
            return nest, 0
        depth = sum(level.kind is Kind.PARALLEL for level in nest)
        axis = self._axes.setdefault(depth, tirx.Var(f"axis{depth}", "int32"))
        return (*nest, Level(Kind.PARALLEL, axis, as_expr(count))), axis

    def _operator(self, call: tirx.Call, nest: Nest) -> None:
        given = [argument for argument in call.args if ir.op_name(argument) == "tl.region"]
        regions = list(map(Region.of, given))
        others = [argument for argument in call.args if ir.op_name(argument) != "tl.region"]
        effects = Effects.of(*others, *(n for r in regions for n in (*r.origin, *r.extents)))
        shapes = [[region.extents[dim] for dim in region.spanned] for region in regions]
        places: Sequence[Any] = [None] * len(regions)
        if ir.op_name(call) in _ELEMENTWISE and len(set(map(len, shapes))) == 1:
            steps = []
            for first, *rest in zip(*shapes, strict=True):
                longer = [tirx.max(first, n) for n in rest if not ir.same(first, n)]
                nest, step = self._parallel(nest, (longer or [first])[0])
                steps.append(step)
            places = [tuple(map(as_expr, region.at(steps))) for region in regions]
        else:
            effects |= Effects(calls=frozenset([ir.op_name(call)]))
        masks = [int(region.args[1]) for region in given]
        accesses = (
            Access.to(region.buffer, bool(mask & READ), bool(mask & WRITE), at)
            for region, mask, at in zip(regions, masks, places, strict=True)
        )
        self._add(nest, effects | Effects(tuple(accesses)))


def _is_arithmetic(value: tirx.PrimExpr) -> bool:
    effects = Effects.of(value)
    return not effects.accesses and not effects.calls


def _sets_a_variable(stmt: tirx.Stmt) -> bool:
    is_store = isinstance(stmt, tirx.BufferStore) and stmt.buffer.scope() == "local.var"
    return is_store and str(stmt.buffer.dtype) in ("int32", "int64")


def _kind_of(axis: tirx.IterVar) -> Kind:
    return Kind.WORKGROUP if axis.thread_tag.startswith("blockIdx") else Kind.THREAD

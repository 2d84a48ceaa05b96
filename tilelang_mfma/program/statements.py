"""Flattens a traced function into statements, each with the loops and branches around it.

It takes any function. What it cannot follow may touch any element.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import CONTINUE, READ, WRITE, Access, Effects, is_arithmetic

_ELEMENTWISE = ("tl.tileop.copy", "tl.tileop.async_copy", "tl.tileop.fill")


LevelKind = Literal["workgroup", "thread", "parallel", "serial", "branch"]


@dataclass(frozen=True, eq=False)
class Level:
    """A variable that counts from 0 to `bound`, or a branch whose condition is `bound`."""

    kind: LevelKind
    variable: tirx.Var | None
    bound: Any
    """None for a `while`."""


Levels = tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Statement:
    position: int
    nest: Levels
    """Outermost first."""
    effects: Effects
    defines: tirx.Var | None = None

    def levels(self, kind: LevelKind) -> list[Level]:
        return [level for level in self.nest if level.kind == kind]

    @property
    def launch(self) -> Level | None:
        """Its kernel's outermost axis. None for host code."""
        return next(iter(self.levels("workgroup")), None)


class Statements:
    """Lists them. The nth parallel axis has one variable in all, a `T.copy`'s included."""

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

    def _visit(self, stmt: Any, nest: Levels) -> None:
        match stmt:
            case tirx.SeqStmt():
                for part in stmt.seq:
                    self._visit(part, nest)
            case tirx.SBlockRealize():
                for axis, value in zip(stmt.block.iter_vars, stmt.iter_values, strict=True):
                    self._values[axis.var] = self._value(value, nest)
                counts = enumerate(stmt.block.annotations.get("tl.launch_threads", ()))
                threads = (Level("thread", self._threads[i], as_expr(n)) for i, n in counts)
                self._visit(stmt.block.init, nest := (*nest, *threads))
                self._visit(stmt.block.body, nest)
            case tirx.For():
                self._loop_body(stmt.body, self._loop(stmt, nest), nest)
            case tirx.While():
                endless = Level("serial", tirx.Var("iteration", "int32"), None)
                self._loop_body(stmt.body, (*nest, endless), nest, stmt.condition)
            case tirx.IfThenElse():
                holds = self._value(stmt.condition.astype("bool"), nest)
                for side, test in (stmt.then_case, holds), (stmt.else_case, tirx.Not(holds)):
                    self._visit(side, (*nest, Level("branch", None, test)))
                    self._forget(() if side is None else Effects.of(side).writes)
            case tirx.AttrStmt() if ir.is_launch(stmt):
                level = Level(_kind_of(stmt.node), stmt.node.var, self._value(stmt.value, nest))
                self._visit(stmt.body, (*nest, level))
            case tirx.AttrStmt():
                self._visit(stmt.body, nest)
            case tirx.Bind():
                self._bind(stmt, nest)
            case tirx.Evaluate() if ir.op_name(stmt).startswith("tl.tileop."):
                self._forget(_in_regions(stmt))
                self._operator(self._known(stmt.value), nest)
            case tirx.Stmt():
                self._add(nest, effects := Effects.of(stmt := self._known(stmt)))
                self._forget(effects.writes)
                if _sets_a_variable(stmt) and is_arithmetic(stmt.value):
                    self._counters[stmt.buffer.data] = stmt.value

    def _known(self, root: Any) -> Any:
        """Replaces each name and `T.alloc_var` with its value, where that is known."""
        if self._counters:
            self._forget(a.storage for a in Effects.of(root).accesses if a.indices is None)
            root = ir.rewrite(root, lambda load: self._counters.get(load.buffer.data), "BufferLoad")
        return ir.substitute(root, self._values)

    def _forget(self, storage: Iterable[tirx.Var]) -> None:
        for data in storage:
            self._counters.pop(data, None)

    def _loop_body(
        self, body: tirx.Stmt, nest: Levels, outer: Levels, condition: Any = None
    ) -> None:
        """Visits a loop's body, and tracks the induction variables that have a fixed step."""
        effects, before = Effects.of(body), dict(self._counters)
        self._forget(effects.writes)
        is_serial = len(nest) > len(outer) and nest[-1].kind == "serial"
        self._forget(unseen := _in_regions(body))
        followed = {}
        for store in filter(_sets_a_variable, ir.statements(body)):
            data, current = store.buffer.data, ir.load(store.buffer, store.indices)
            writes = sum(access.writes for access in effects.on(data))
            if is_serial and data in before.keys() - unseen and writes == 1:
                step = as_expr(ir.plain(self._known(store.value - current)))
                is_fixed = not ir.mentions(step, [nest[-1].variable, *ir.defined(body)])
                if is_fixed and is_arithmetic(step) and CONTINUE not in effects.calls:
                    total = before[data] + nest[-1].variable * step
                    followed[data] = total.astype(before[data].dtype)
        self._counters |= followed
        self._visit(body if condition is None else tirx.IfThenElse(condition, body, None), nest)
        self._forget(effects.writes)

    def _add(self, nest: Levels, effects: Effects, defines: tirx.Var | None = None) -> None:
        accesses = (
            replace(a, storage=self._pointers.get(a.storage, a.storage)) for a in effects.accesses
        )
        effects = replace(effects, accesses=tuple(accesses))
        self.all.append(Statement(len(self.all), nest, effects, defines))

    def _value(self, value: tirx.PrimExpr, nest: Levels) -> tirx.PrimExpr:
        """Resolves a value. One that touches memory becomes a statement, and gets a name."""
        if is_arithmetic(value := self._known(value)):
            return value
        self.loaded[name := tirx.Var("loaded", value.dtype)] = value
        self._add(nest, Effects.of(value), name)
        return name

    def _bind(self, stmt: tirx.Bind, nest: Levels) -> None:
        name, value = stmt.var, stmt.value
        if ir.op_name(value) == "tl.launch_thread_idx":
            self._threads[int(value.args[0])] = name
        elif str(name.dtype) == "handle" and isinstance(value, tirx.Var):
            self._pointers[name] = self._pointers.get(value, value)
        elif str(name.dtype) == "handle":
            self._value(value, nest)
        elif name in self._used or not Effects.of(value).is_pure:  # A named slice is never used.
            self._values[name] = self._value(value, nest)

    def _loop(self, loop: tirx.For, nest: Levels) -> Levels:
        start, count = self._value(loop.min, nest), self._value(loop.extent, nest)
        if loop.kind == tirx.ForKind.PARALLEL:
            nest, number = self._parallel(nest, count)
        else:
            kind = "serial" if loop.thread_binding is None else _kind_of(loop.thread_binding)
            nest = (*nest, Level(kind, number := loop.loop_var, count))
        step = 1 if loop.step is None else self._value(loop.step, nest)
        self._values[loop.loop_var] = start + number * step
        return nest

    def _parallel(self, nest: Levels, count: Index) -> tuple[Levels, Index]:
        """Adds a parallel axis to the nest, and gives the position along it."""
        if ir.same(count, 1):
            return nest, 0
        depth = sum(level.kind == "parallel" for level in nest)
        axis = self._axes.setdefault(depth, tirx.Var(f"axis{depth}", "int32"))
        return (*nest, Level("parallel", axis, as_expr(count))), axis

    def _operator(self, call: tirx.Call, nest: Levels) -> None:
        given = [argument for argument in call.args if ir.op_name(argument) == "tl.region"]
        regions = list(map(Region.of, given))
        others = [argument for argument in call.args if ir.op_name(argument) != "tl.region"]
        effects = Effects.of(*others, *(n for r in regions for n in (*r.origin, *r.extents)))
        shapes = [region.shape for region in regions]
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


def _in_regions(code: tirx.Stmt) -> set[tirx.Var]:
    """Finds the storage that tile operators are given, which `Effects` takes for mere loads."""
    return {Region.of(x).buffer.data for x in ir.nodes(code) if ir.op_name(x) == "tl.region"}


def _sets_a_variable(stmt: tirx.Stmt) -> bool:
    is_store = isinstance(stmt, tirx.BufferStore) and stmt.buffer.scope() == "local.var"
    return is_store and str(stmt.buffer.dtype) in ("int32", "int64")


def _kind_of(axis: tirx.IterVar) -> LevelKind:
    return "workgroup" if axis.thread_tag.startswith("blockIdx") else "thread"

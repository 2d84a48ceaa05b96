"""Finds what code touches and does. Storage is known by its variable, which views share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.device import helpers, ir

BREAKS = ("tirx.break_loop", "tl.loop_break")
CONTINUE = "tirx.continue_loop"
RETURN = "tirx.thread_return"
BARRIER = "tirx.tvm_storage_sync"
ATOMICS = {
    *(f"tl.atomic_{op}{ret}_elem_op" for op in ("add", "max", "min") for ret in ("", "_ret")),
    *(f"tl.atomic_{op}_elem_op" for op in ("load", "store", "or")),
}
"""The atomics that touch just the element that their first argument points to."""
POINTERS = ("tl.access_ptr", "tirx.address_of")
READ, WRITE = 1, 2
"""The bits of a pointer's or a region's mask."""


def pointer_to(element: tirx.BufferLoad) -> tirx.Call:
    """Makes a pointer for reading and writing one element."""
    return tirx.call_intrin("handle", Op.get(POINTERS[0]), element, 1, READ | WRITE)


def address_loads(root: Any) -> set[int]:
    """Finds, by `ir.id_of`, the loads that only name an address."""
    return {ir.id_of(c.args[0]) for c in ir.nodes(root, tirx.Call) if ir.op_name(c) in POINTERS}


@dataclass(frozen=True, eq=False)
class Access:
    storage: tirx.Var
    scope: str
    reads: bool
    writes: bool
    buffer: Any = None
    """None where only the storage's address is passed on."""
    indices: tuple[tirx.PrimExpr, ...] | None = None
    """None where it may reach any element."""
    atomic: str = ""
    """The operator, if it is one of `ATOMICS`."""

    @staticmethod
    def to(buffer: tirx.Buffer, reads: bool, writes: bool, *more: Any) -> Access:
        return Access(buffer.data, buffer.scope(), reads, writes, buffer, *more)

    @property
    def in_memory(self) -> bool:
        return not self.scope.startswith("local")

    @property
    def in_lds(self) -> bool:
        return self.scope.startswith("shared")

    @property
    def in_fragment(self) -> bool:
        return self.scope == "local.fragment"

    @property
    def is_private(self) -> bool:
        return not (self.in_memory or self.in_fragment)

    @property
    def is_scalar(self) -> bool:
        """Whether it is to one of a thread's own variables, or a fixed element of its arrays."""
        at = self.indices
        return self.is_private and at is not None and all(isinstance(i, tirx.IntImm) for i in at)


@dataclass(frozen=True)
class Effects:
    accesses: tuple[Access, ...] = ()
    calls: frozenset[str] = frozenset()
    """The operators that it calls which do more than compute a value."""
    variables: frozenset[tirx.Var] = frozenset()

    @staticmethod
    def of(*roots: Any) -> Effects:
        found = [node for root in roots for node in ir.nodes(root)]
        calls = [node for node in found if isinstance(node, tirx.Call)]
        return Effects(
            tuple(_accesses(found, calls)),
            frozenset(ir.op_name(call) for call in calls if not helpers.is_pure(call)),
            frozenset(node for node in found if isinstance(node, tirx.Var)),
        )

    def __or__(self, other: Effects) -> Effects:
        return Effects(
            self.accesses + other.accesses,
            self.calls | other.calls,
            self.variables | other.variables,
        )

    @cached_property
    def reads(self) -> frozenset[tirx.Var]:
        return frozenset(access.storage for access in self.accesses if access.reads)

    @cached_property
    def writes(self) -> frozenset[tirx.Var]:
        return frozenset(access.storage for access in self.accesses if access.writes)

    @cached_property
    def touches(self) -> frozenset[tirx.Var]:
        return self.reads | self.writes

    @cached_property
    def buffers(self) -> list[tirx.Buffer]:
        return list(dict.fromkeys(a.buffer for a in self.accesses if a.buffer is not None))

    @cached_property
    def fragments(self) -> list[tirx.Buffer]:
        return list(filter(ir.is_fragment, self.buffers))

    def on(self, storage: tirx.Var) -> list[Access]:
        """Lists the accesses to one storage."""
        return [access for access in self.accesses if access.storage.same_as(storage)]

    @property
    def is_pure(self) -> bool:
        """Whether it only reads."""
        return not self.calls and not self.writes

    @property
    def is_seen(self) -> bool:
        """Whether it has a side effect beyond registers, so that doing it twice could show."""
        return bool(self.calls - {*BREAKS}) or any(a.writes and a.in_memory for a in self.accesses)


def _accesses(found: list[Any], calls: list[tirx.Call]) -> Iterator[Access]:
    pointed: dict[int, tuple[int, str]] = {}
    """For loads that stand for an address: the mask, and any atomic that takes it."""
    passed: dict[tirx.Var, int] = {}
    for call in calls:
        name, arguments = ir.op_name(call), list(call.args)
        if name in POINTERS:
            mask = int(arguments[2]) if len(arguments) > 1 else READ | WRITE
            pointed[ir.id_of(arguments[0])] = mask, ""
        elif name in ATOMICS and ir.op_name(arguments[0]) in POINTERS:
            target = ir.id_of(arguments[0].args[0])
            pointed[target] = pointed[target][0], name
        elif helper := helpers.called(call):
            for position, handle in enumerate(arguments[1:]):
                if isinstance(handle, tirx.Var):
                    mask = READ * (position in helper.reads) | WRITE * (position in helper.writes)
                    passed[handle] = passed.get(handle, 0) | mask
    for node in found:
        if isinstance(node, tirx.BufferStore):
            yield Access.to(node.buffer, False, True, tuple(node.indices))
        elif isinstance(node, tirx.BufferLoad):
            mask, atomic = pointed.get(ir.id_of(node), (READ, None))
            indices = None if atomic == "" else tuple(node.indices)
            yield Access.to(node.buffer, True, bool(mask & WRITE), indices, atomic or "")
        elif isinstance(node, tirx.Var) and str(node.dtype) == "handle":
            mask = passed.get(node, READ | WRITE)
            scope = getattr(node.type_annotation, "storage_scope", "") or "global"
            yield Access(node, scope, bool(mask & READ), bool(mask & WRITE))


def gives_a_value(call: tirx.Call) -> bool:
    return str(call.dtype) not in ("handle", "void", "")


def is_arithmetic(value: Any) -> bool:
    """Whether the value follows from variables and constants alone."""
    effects = Effects.of(value)
    return not effects.accesses and not effects.calls


def may_divide_by_zero(root: Any) -> bool:
    """Whether it divides an integer by anything but a constant."""
    divisions = ir.nodes(root, tirx.Div | tirx.Mod | tirx.FloorDiv | tirx.FloorMod)
    return any("int" in str(d.dtype) and not isinstance(d.b, tirx.IntImm) for d in divisions)


def carried(body: tirx.Stmt) -> set[tirx.Var]:
    """Finds the private storage that is live into the body: read before it is surely written."""
    found: set[tirx.Var] = set()
    settled: set[tirx.Var] = set()
    for stmt in ir.statements(body):
        if isinstance(stmt, tirx.IfThenElse):
            sides = (side for side in (stmt.then_case, stmt.else_case) if side is not None)
            reads = carried(tirx.Evaluate(stmt.condition)).union(*map(carried, sides))
        else:
            reads = {a.storage for a in Effects.of(stmt).accesses if a.reads and a.is_private}
        found |= reads - settled
        if isinstance(stmt, tirx.BufferStore) and [*map(ir.plain, stmt.buffer.shape)] == [1]:
            settled.add(stmt.buffer.data)
    return found


def inline_bindings(body: tirx.Stmt, kinds: tuple[str, ...] = ("",)) -> tirx.Stmt:
    """Inlines each `name = value` whose value is pure, and which the body cannot change.

    `kinds` are the prefixes of the dtypes to do it for.
    """
    values: dict[tirx.Var, tirx.PrimExpr] = {}
    binds = [b for b in ir.nodes(body, tirx.Bind) if str(b.var.dtype).startswith(kinds)]
    written = Effects.of(body).writes if binds else frozenset()
    for bind in binds:
        effects = Effects.of(bind.value)
        if effects.is_pure and not effects.reads & written and str(bind.var.dtype) != "handle":
            values[bind.var] = ir.substitute(bind.value, values)

    def without(block: tirx.SeqStmt) -> tirx.Stmt:
        parts = ir.statements(block)
        return ir.sequence(s for s in parts if not (isinstance(s, tirx.Bind) and s.var in values))

    return ir.substitute(ir.rewrite(body, without, "SeqStmt"), values) if values else body

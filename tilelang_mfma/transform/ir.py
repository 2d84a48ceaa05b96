"""Looking into TIR statements, and rewriting their buffer accesses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import copysign, prod
from typing import Any

from tvm import tirx

from tilelang_mfma.intrinsics.device import sequence
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr

_POINTERS = ("tl.access_ptr", "tirx.address_of")
_EXTERNS = ("tirx.call_extern", "tirx.call_pure_extern")
_WRITE = 2


def nodes(root: Any, kind: Any = object) -> list[Any]:
    """Everything of this kind in a statement or an expression, innermost first."""
    found: list[Any] = []
    if not isinstance(root, int):
        tirx.stmt_functor.post_order_visit(root, found.append)
    return [node for node in found if isinstance(node, kind)]


def op_name(node: Any) -> str:
    """The operator of a call, or of a statement that is one."""
    call = node.value if isinstance(node, tirx.Evaluate) else node
    return str(getattr(call.op, "name", "")) if isinstance(call, tirx.Call) else ""


def extern_name(node: Any) -> str:
    call = node.value if isinstance(node, tirx.Evaluate) else node
    return str(call.args[0].value) if op_name(call) in _EXTERNS else ""


def is_zero(value: Index) -> bool:
    """Whether it is the constant 0, False, or a zero whose sign bit is clear."""
    if isinstance(value, tirx.Cast):
        return is_zero(value.value)
    number = value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value
    return isinstance(number, int | float) and number == 0 and copysign(1, number) > 0


def may_divide_by_zero(root: Any) -> bool:
    """Whether it divides an integer by anything but a constant."""
    divisions = nodes(root, tirx.Div | tirx.Mod | tirx.FloorDiv | tirx.FloorMod)
    return any("int" in str(d.dtype) and not isinstance(d.b, tirx.IntImm) for d in divisions)


def mentions(root: Any, variables: Iterable[tirx.Var]) -> bool:
    return not set(variables).isdisjoint(nodes(root, tirx.Var))


def substitute(root: Any, values: Mapping[tirx.Var, Index]) -> Any:
    if isinstance(root, int) or not values:
        return root
    typed = {v: as_expr(value).astype(v.dtype) for v, value in values.items()}
    return tirx.stmt_functor.substitute(root, typed)


def rewrite(root: Any, change: Callable[[Any], Any], *kinds: str) -> Any:
    """Replace nodes of these kinds, innermost first, wherever `change` does not return None."""
    if isinstance(root, tirx.PrimExpr):
        return rewrite(tirx.Evaluate(root), change, *kinds).value
    return tirx.stmt_functor.ir_transform(root, None, change, [f"tirx.{kind}" for kind in kinds])


def load(buffer: tirx.Buffer, indices: Sequence[Index]) -> tirx.BufferLoad:
    return tirx.BufferLoad(buffer, [as_expr(index) for index in indices])


def store(buffer: tirx.Buffer, indices: Sequence[Index], value: Index) -> tirx.BufferStore:
    return tirx.BufferStore(
        buffer, as_expr(value).astype(buffer.dtype), [as_expr(i) for i in indices]
    )


Redirect = Callable[[list[Index]], tuple[tirx.Buffer, Sequence[Index]]]


def redirect(root: Any, targets: Mapping[tirx.Buffer, Redirect]) -> Any:
    """Send accesses elsewhere. A region that gains leading axes has extent 1 on them."""

    def change(node: Any) -> Any:
        if isinstance(node, tirx.Call):
            if op_name(node) != "tl.region":
                return None
            start, mask, *extents = node.args
            ones = [as_expr(1)] * (len(start.indices) - len(extents))
            return tirx.Call(node.dtype, node.op, [start, mask, *ones, *extents]) if ones else None
        if node.buffer not in targets:
            return None
        place = targets[node.buffer](list(node.indices))
        return load(*place) if isinstance(node, tirx.BufferLoad) else store(*place, node.value)

    return rewrite(root, change, "BufferLoad", "BufferStore", "Call") if targets else root


def onto(buffer: tirx.Buffer, *leading: Index) -> Redirect:
    return lambda indices: (buffer, [*leading, *indices])


def statements(body: tirx.Stmt | None) -> list[tirx.Stmt]:
    if isinstance(body, tirx.SeqStmt):
        return [part for statement in body.seq for part in statements(statement)]
    return [] if body is None else [body]


def strides_of(buffer: tirx.Buffer) -> list[tirx.PrimExpr]:
    shape = list(buffer.shape)
    return list(buffer.strides) or [as_expr(prod(shape[dim + 1 :])) for dim in range(len(shape))]


def has_whole_bytes(buffer: tirx.Buffer) -> bool:
    """Whether each element is one number, with an address of its own."""
    return bool(buffer.dtype.lanes == 1 and buffer.dtype.bits % 8 == 0)


def static_shape(buffer: tirx.Buffer) -> tuple[int, ...] | None:
    constant = all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)
    return tuple(int(extent) for extent in buffer.shape) if constant else None


@dataclass(frozen=True, eq=False)
class Access:
    buffer: tirx.Buffer
    indices: tuple[tirx.PrimExpr, ...]
    writes: bool


@dataclass
class Effects:
    """What some code does to memory. Storage is named by its data variable, which views share."""

    accesses: list[Access] = field(default_factory=list)
    pointers: set[tirx.Var] = field(default_factory=set)
    """Storage whose address is taken, and which may be read or written through it."""
    calls: set[str] = field(default_factory=set)

    @staticmethod
    def of(*roots: Any) -> Effects:
        effects = Effects()
        found = [node for root in roots for node in nodes(root)]
        written, read = set(), set()
        for call in (node for node in found if isinstance(node, tirx.Call)):
            effects.calls.add(name := op_name(call))
            if name == "tl.region" and int(call.args[1]) & _WRITE:
                written.add(id_of(call.args[0]))
                if int(call.args[1]) != _WRITE:
                    read.add(id_of(call.args[0]))
            elif name in _POINTERS and isinstance(call.args[0], tirx.BufferLoad):
                effects.pointers.add(call.args[0].buffer.data)
        for node in found:
            if isinstance(node, tirx.BufferLoad | tirx.BufferStore):
                writes = isinstance(node, tirx.BufferStore) or id_of(node) in written
                effects.accesses.append(Access(node.buffer, tuple(node.indices), writes))
                if id_of(node) in read:
                    effects.accesses.append(Access(node.buffer, tuple(node.indices), False))
            elif isinstance(node, tirx.Var) and str(node.dtype) == "handle":
                effects.pointers.add(node)
        return effects

    @property
    def reads(self) -> set[tirx.Var]:
        return self.pointers | {a.buffer.data for a in self.accesses if not a.writes}

    @property
    def writes(self) -> set[tirx.Var]:
        return self.pointers | {a.buffer.data for a in self.accesses if a.writes}

    @property
    def buffers(self) -> list[tirx.Buffer]:
        return list(dict.fromkeys(access.buffer for access in self.accesses))


def id_of(node: Any) -> int:
    """The node's identity, which its Python wrappers do not share."""
    return int(node.__chandle__())


def inline_bindings(body: tirx.Stmt) -> tirx.Stmt:
    """Put each `name = value` into the statements that use it."""
    values: dict[tirx.Var, tirx.PrimExpr] = {}
    for bind in nodes(body, tirx.Bind):
        values[bind.var] = substitute(bind.value, values)
    if not values:
        return body

    def without(block: tirx.SeqStmt) -> tirx.Stmt:
        return sequence(s for s in statements(block) if not isinstance(s, tirx.Bind))

    return substitute(rewrite(body, without, "SeqStmt"), values)


def with_loop(loop: tirx.For, **changes: object) -> tirx.For:
    names = ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step")
    return tirx.For(**{name: getattr(loop, name) for name in names} | changes)


def renewed(stmt: tirx.Stmt) -> tirx.Stmt:
    """A copy that can stand beside the original, as it defines variables of its own."""
    defined = [
        s.loop_var if isinstance(s, tirx.For) else s.var for s in nodes(stmt, tirx.For | tirx.Bind)
    ]
    fresh = {variable: tirx.Var(variable.name, variable.dtype) for variable in defined}

    def redefine(s: tirx.Stmt) -> tirx.Stmt:
        if isinstance(s, tirx.For):
            return with_loop(s, loop_var=fresh[s.loop_var])
        return tirx.Bind(fresh[s.var], s.value)

    return substitute(rewrite(stmt, redefine, "For", "Bind"), fresh)

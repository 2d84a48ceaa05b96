"""Builds, inspects and rewrites TIR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import copysign, gcd, prod
from typing import Any

from tilelang.ir import get_stmt_span, make_span, stamp_stmt_spans
from tilelang.transform import get_pass_context
from tvm import arith, tirx

from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import as_expr

CHOICE = "tirx.if_then_else"
LOGICAL = "tirx.bitwise_and", "tirx.bitwise_or"
"""What `&` and `|` make of two conditions."""
LINE_DIRECTIVES = "tl.emit_line_directives"

Redirect = Callable[[list[Index]], tuple[tirx.Buffer, Sequence[Index]]]


def is_fragment(buffer: tirx.Buffer) -> bool:
    return bool(buffer.scope() == "local.fragment")


def is_shared(buffer: tirx.Buffer) -> bool:
    return buffer.scope() in ("shared", "shared.dyn")


def is_global(buffer: tirx.Buffer) -> bool:
    return bool(buffer.scope() == "global")


def is_private(buffer: tirx.Buffer) -> bool:
    """Tells whether each thread has a copy of its own."""
    return buffer.scope() in ("local", "local.var")


def in_memory(buffer: tirx.Buffer) -> bool:
    return not buffer.scope().startswith("local")


def element_size(buffer: tirx.Buffer) -> int:
    return int(buffer.dtype.bits * buffer.dtype.lanes + 7) // 8


def is_movable(buffer: tirx.Buffer) -> bool:
    """Tells whether one instruction moves an element, as our helpers and layouts need."""
    return buffer.dtype.bits * buffer.dtype.lanes in (8, 16, 32, 64, 128)


def is_static(buffer: tirx.Buffer) -> bool:
    return all(isinstance(n, tirx.IntImm) for n in buffer.shape)


def shape_of(buffer: tirx.Buffer) -> tuple[int, ...]:
    return tuple(map(int, buffer.shape))


def strides_of(buffer: tirx.Buffer) -> list[Index]:
    shape = list(buffer.shape)
    return list(map(plain, buffer.strides or (prod(shape[i + 1 :]) for i in range(len(shape)))))


def offset_of(buffer: tirx.Buffer, indices: Sequence[Index]) -> Index:
    """Gives an element's offset from the buffer's first, in elements."""
    return sum(index * step for index, step in zip(indices, strides_of(buffer), strict=True))


def ravel(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    return sum(index * prod(shape[dim + 1 :]) for dim, index in enumerate(indices))


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    above = [flat // prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return [index % shape[dim] if dim else index for dim, index in enumerate(above)]


def plain(index: Index) -> Index:
    """Simplifies an index, to a Python int if it is a constant."""
    if isinstance(index, tirx.PrimExpr) and not isinstance(index, tirx.IntImm | tirx.Var):
        index = arith.Analyzer().simplify(hidden_from_simplifier(index))
    return index.value if isinstance(index, tirx.IntImm) else index


def multiple_of(value: Index) -> int:
    """Finds a number that is known to divide the value; 0 if the value is 0."""
    known = arith.Analyzer().modular_set(as_expr(value))
    return gcd(int(known.coeff), int(known.base))


def summands(value: Index, scale: int = 1) -> Iterator[tuple[tirx.PrimExpr, int]]:
    """Splits an integer expression into the terms of a sum, each with a constant factor."""
    if isinstance(value, tirx.Add | tirx.Sub):
        yield from summands(value.a, scale)
        yield from summands(value.b, scale if isinstance(value, tirx.Add) else -scale)
    elif isinstance(value, tirx.Mul) and isinstance(value.b, tirx.IntImm):
        yield from summands(value.a, scale * value.b.value)
    elif isinstance(value, tirx.Mul) and isinstance(value.a, tirx.IntImm):
        yield from summands(value.b, scale * value.a.value)
    elif isinstance(value, tirx.Cast) and str(value.value.dtype) in ("int32", "int64"):
        yield from summands(value.value, scale)
    else:
        yield as_expr(value), scale


def conjuncts(condition: tirx.PrimExpr) -> list[tirx.PrimExpr]:
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]


def is_zero(value: Index) -> bool:
    """Tells whether it is the constant 0, False, or a zero whose sign bit is clear."""
    if isinstance(value, tirx.Cast):
        return is_zero(value.value)
    number = value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value
    return isinstance(number, int | float) and number == 0 and copysign(1, number) > 0


def is_one(value: tirx.PrimExpr) -> bool:
    return isinstance(value, tirx.IntImm) and value.value == 1


def zero(dtype: Any) -> tirx.PrimExpr:
    if str(dtype) == "handle":
        return tirx.reinterpret("handle", zero("uint64"))
    return as_expr(0).astype(dtype)


def same(first: Index, second: Index) -> bool:
    return bool(tirx.analysis.expr_deep_equal(as_expr(first), as_expr(second)))


def id_of(node: Any) -> int:
    """Identifies the C++ node, for which Python may have several wrappers."""
    return int(node.__chandle__())


def nodes(root: Any, kind: Any = object) -> list[Any]:
    """Lists the nodes of this kind in a statement or an expression, innermost first."""
    found: list[Any] = []
    if not isinstance(root, int):
        tirx.stmt_functor.post_order_visit(root, found.append)
    wanted = {each for each in set(map(type, found)) if issubclass(each, kind)}
    return [node for node in found if type(node) in wanted]


def op_name(node: Any) -> str:
    """Names the operator of a call, or of a statement that is one."""
    call = node.value if isinstance(node, tirx.Evaluate) else node
    return str(getattr(call.op, "name", "")) if isinstance(call, tirx.Call) else ""


def is_launch(stmt: Any) -> bool:
    return isinstance(stmt, tirx.AttrStmt) and stmt.attr_key == "thread_extent"


def mentions(root: Any, variables: Iterable[tirx.Var]) -> bool:
    return not set(variables).isdisjoint(nodes(root, tirx.Var))


def defined(root: Any) -> list[tirx.Var]:
    """Lists the variables that its loops and bindings define."""
    found = nodes(root, tirx.For | tirx.Bind | tirx.Let)
    return [s.loop_var if isinstance(s, tirx.For) else s.var for s in found]


def statements(body: tirx.Stmt | None) -> list[tirx.Stmt]:
    if isinstance(body, tirx.SeqStmt):
        return [part for statement in body.seq for part in statements(statement)]
    return [] if body is None else [body]


def substitute(root: Any, values: Mapping[tirx.Var, Index]) -> Any:
    if isinstance(root, int) or not values:
        return root
    typed = {v: as_expr(value).astype(v.dtype) for v, value in values.items()}
    return tirx.stmt_functor.substitute(root, typed)


def _prints_lines() -> bool:
    return bool(get_pass_context().config.get(LINE_DIRECTIVES))


def written_at(source: str, *code: tirx.Stmt) -> list[tirx.Stmt]:
    """Gives this `file:line` to the statements that have none, if `#line` is asked for."""
    file, _, line = source.rpartition(":")
    for stmt in code if source and _prints_lines() else ():
        stamp_stmt_spans(stmt, make_span(file, int(line)))
    return list(code)


def written_like(old: tirx.Stmt, new: tirx.Stmt) -> tirx.Stmt:
    """Gives the new statement the old one's place in the user's source."""
    stamp_stmt_spans(new, get_stmt_span(old))
    return new


def rewrite(root: Any, change: Callable[[Any], Any], *kinds: str, outermost: bool = False) -> Any:
    """Replaces nodes of these kinds, innermost first, wherever `change` does not return None.

    `root` is a function, a statement or an expression. With `outermost`, it goes the other way, and
    does not look into what `change` returns.
    """
    if isinstance(root, int):
        return root
    if isinstance(root, tirx.PrimExpr):
        return rewrite(tirx.Evaluate(root), change, *kinds, outermost=outermost).value
    if isinstance(root, tirx.PrimFunc):
        return root.with_body(rewrite(root.body, change, *kinds, outermost=outermost))

    def keeping_line(node: Any) -> Any:
        return written_like(node, new) if isinstance(new := change(node), tirx.Stmt) else new

    visit = keeping_line if _prints_lines() else change
    order = (visit, None) if outermost else (None, visit)
    keys = [f"ir.{kind}" if kind.endswith("Imm") else f"tirx.{kind}" for kind in kinds]
    return tirx.stmt_functor.ir_transform(root, *order, keys)


def moved(access: Any, buffer: tirx.Buffer, indices: Sequence[Index]) -> Any:
    """Repeats a load or a store with another buffer and indices."""
    if isinstance(access, tirx.BufferLoad):
        return load(buffer, indices)
    return tirx.BufferStore(buffer, access.value, [as_expr(index) for index in indices])


def redirect(root: Any, targets: Mapping[tirx.Buffer, Redirect]) -> Any:
    """Sends the loads and stores of these buffers to other buffers and indices."""

    def change(node: Any) -> Any:
        target = targets.get(node.buffer)
        return None if target is None else moved(node, *target(list(node.indices)))

    return rewrite(root, change, "BufferLoad", "BufferStore") if targets else root


def onto(buffer: tirx.Buffer, *leading: Index) -> Redirect:
    return lambda indices: (buffer, [*leading, *indices])


def with_loop(loop: tirx.For, **changes: object) -> tirx.For:
    names = ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step")
    fields = {name: getattr(loop, name) for name in names}
    return tirx.For(**fields | changes, span=get_stmt_span(loop))


def with_block(block: tirx.SBlock, **changes: Any) -> tirx.SBlock:
    names = ("iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers")
    fields = {name: getattr(block, name) for name in (*names, "match_buffers", "annotations")}
    return tirx.SBlock(**fields | changes)


def variables(count: int) -> list[tirx.Var]:
    return [tirx.Var(f"i{dim}", "int32") for dim in range(count)]


def array(name: str, count: int, dtype: Any) -> tirx.Buffer:
    """Declares an array in one thread's registers."""
    return tirx.decl_buffer((count,), dtype, name, scope="local")


def alias(buffer: tirx.Buffer, shape: Sequence[Index]) -> tirx.Buffer:
    """Views the same storage in another shape."""
    return tirx.decl_buffer(shape, buffer.dtype, buffer.name, buffer.data, scope=buffer.scope())


def lane_of(value: tirx.PrimExpr, lane: int) -> tirx.PrimExpr:
    """Extracts one lane of a vector. A scalar stands for itself in every lane."""
    return tirx.Shuffle([value], [lane]) if value.dtype.lanes > 1 else value


def load(buffer: tirx.Buffer, indices: Sequence[Index]) -> tirx.BufferLoad:
    return tirx.BufferLoad(buffer, [as_expr(index) for index in indices])


def store(buffer: tirx.Buffer, indices: Sequence[Index], value: Index) -> tirx.BufferStore:
    at = [as_expr(index) for index in indices]
    return tirx.BufferStore(buffer, as_expr(value).astype(buffer.dtype), at)


def sequence(parts: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = [statement for part in parts for statement in statements(part)]
    if len(flat) > 1:
        return tirx.SeqStmt(flat)
    return flat[0] if flat else tirx.Evaluate(0)


def when(conditions: Sequence[tirx.PrimExpr], body: tirx.Stmt) -> tirx.Stmt:
    return tirx.IfThenElse(tirx.all(*conditions), body, None) if conditions else body


def provided(conditions: Sequence[tirx.PrimExpr], value: Any, otherwise: Any = None) -> Any:
    """Evaluates `value` only where the conditions hold, and gives `otherwise` or zero elsewhere."""
    otherwise = zero(value.dtype) if otherwise is None else otherwise
    return tirx.if_then_else(tirx.all(*conditions), value, otherwise) if conditions else value


def loop(
    count: Index, body: Callable[[Any], tirx.Stmt], kind: tirx.ForKind = tirx.ForKind.UNROLLED
) -> tirx.Stmt:
    if isinstance(count, int) and count == 1:
        return body(0)
    count = as_expr(count)
    variable = tirx.Var("r", count.dtype)
    return tirx.For(variable, tirx.IntImm(count.dtype, 0), count, kind, body(variable))


def hidden_from_simplifier(root: Any) -> Any:
    """Wraps in `^ 0` each dividend whose sign could mislead TVM's simplifier.

    It takes `(16 - x // 16) % 4` for `-(x % -64 // 16)`, and `-(x // 4) // 2` for `x // -8`.
    """
    values: dict[tirx.Var, tirx.PrimExpr] = {}

    def terms(value: tirx.PrimExpr) -> dict[tirx.PrimExpr, int]:
        """Collects the varying terms and their factors, through bindings and exact quotients."""
        found: dict[tirx.PrimExpr, int] = {}
        for part, factor in summands(value):
            inner = terms(values[part]) if part in values else {part: 1}
            if isinstance(part, tirx.FloorDiv) and not rest(part):
                inner = {p: n // part.b.value for p, n in terms(part.a).items()}
            found |= {p: found.get(p, 0) + n * factor for p, n in inner.items()}
        return {p: n for p, n in found.items() if n and not isinstance(p, tirx.IntImm)}

    def rest(division: Any) -> dict[tirx.PrimExpr, int]:
        """Collects the terms that the simplifier cannot drop as multiples of the divisor."""
        if not isinstance(division.b, tirx.IntImm) or not division.b.value:
            return {division.b: 1}
        return {p: n for p, n in terms(division.a).items() if n % division.b.value}

    def negates(left: Mapping[tirx.PrimExpr, int]) -> bool:
        inner = (terms(part.a) for part in left if isinstance(part, tirx.FloorDiv))
        return any(n < 0 for n in left.values()) or any(map(negates, inner))

    def hide(node: Any) -> Any:
        if isinstance(node, tirx.Bind):
            values[node.var] = node.value
            return None
        left = rest(node)
        if isinstance(node, tirx.FloorMod | tirx.Mod):
            misleads = negates(left)
        else:  # Hiding costs a quotient its bounds, so it is done only where it has to be.
            misleads = bool(left) and all(
                n < 0 and nodes(p, tirx.FloorDiv) for p, n in left.items()
            )
        return type(node)(node.a ^ zero(node.dtype), node.b) if misleads else None

    return rewrite(root, hide, "Bind", "FloorMod", "Mod", "FloorDiv", "Div")

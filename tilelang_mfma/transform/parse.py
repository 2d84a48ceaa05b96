"""From TIR to the tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.layout.tir import NotConstant, as_expr, evaluate
from tilelang_mfma.plan.team import Team
from tilelang_mfma.tileop.call import GEMM, SCALED_GEMM, GemmCall, Region, is_fragment, plain
from tilelang_mfma.transform import ir
from tilelang_mfma.transform.kernel import Kernel, with_block
from tilelang_mfma.transform.tree import Elementwise, Gemm, Node, Place, Reduction, Scope

_COPY = "tl.tileop.copy"
_ATOMICS = {
    f"tl.tileop.atomic{kind}": f"tl.atomic_{kind}_elem_op" for kind in ("add", "max", "min")
}
_USERS_LOOP_LAYOUT = "parallel_loop_layout"
_LEVELS = {"local.fragment": 2, "local": 2, "shared": 1, "shared.dyn": 1}


def parse(kernel: Kernel, body: tirx.Stmt | None, place: Place) -> list[Node]:
    nodes: list[Node] = []
    for stmt in ir.statements(body):
        if ir.op_name(stmt) == "tl.tileop.async_copy":
            # TileLang's asynchronous copy ignores a tile's layout when it moves 4 bytes a thread.
            stmt = tirx.Evaluate(tirx.Call("handle", Op.get(_COPY), stmt.value.args))
        if isinstance(stmt, tirx.Bind) and ir.mentions(stmt.value, kernel.varying):
            kernel.varying.add(stmt.var)
        nodes.append(
            _scope(kernel, stmt, place) or _operation(kernel, stmt, place) or Node(stmt, place)
        )
    return nodes


def _scope(kernel: Kernel, s: tirx.Stmt, place: Place) -> Scope | None:
    def scope(
        rebuild: Callable[..., tirx.Stmt], header: Sequence[Index], *parts: tuple[tirx.Stmt, Place]
    ) -> Scope:
        bodies = [parse(kernel, *part) for part in parts]
        return Scope(s, place, bodies, lambda built: rebuild(*built), header)

    def repeated(*header: tirx.PrimExpr) -> Place:
        uneven = any(ir.mentions(expr, kernel.varying) for expr in header)
        return replace(
            place, team=place.team.keeping(None) if uneven else place.team, depth=place.depth + 1
        )

    if isinstance(s, tirx.For) and s.kind != tirx.ForKind.PARALLEL:
        return scope(
            lambda body: ir.with_loop(s, body=body),
            (s.min, s.extent),
            (s.body, repeated(s.min, s.extent)),
        )
    if isinstance(s, tirx.While):
        return scope(
            lambda body: tirx.While(s.condition, body),
            [s.condition],
            (s.body, repeated(s.condition)),
        )
    if isinstance(s, tirx.IfThenElse):
        yes, no = (
            replace(place, team=_where(kernel, place.team, s.condition, holds))
            for holds in (True, False)
        )
        if s.else_case is None:
            return scope(
                lambda a: tirx.IfThenElse(s.condition, a, None), [s.condition], (s.then_case, yes)
            )
        return scope(
            lambda a, b: tirx.IfThenElse(s.condition, a, b),
            [s.condition],
            (s.then_case, yes),
            (s.else_case, no),
        )
    if isinstance(s, tirx.AttrStmt):
        return scope(
            lambda body: tirx.AttrStmt(s.node, s.attr_key, s.value, body), (), (s.body, place)
        )
    if isinstance(s, tirx.SBlockRealize):
        return scope(
            lambda body: tirx.SBlockRealize(
                s.iter_values, s.predicate, with_block(s.block, body=body)
            ),
            (),
            (s.block.body, place),
        )
    return None


def _where(kernel: Kernel, team: Team, condition: tirx.PrimExpr, holds: bool) -> Team:
    """The members for whom the condition `holds`, or does not."""
    if not ir.mentions(condition, kernel.varying):
        return team
    if isinstance(condition, tirx.And if holds else tirx.Or):
        return _where(kernel, _where(kernel, team, condition.a, holds), condition.b, holds)
    try:
        truth = evaluate(condition, {kernel.thread: np.arange(team.block)})
    except NotConstant:
        return team.keeping(None)
    return team.keeping(np.flatnonzero((truth != 0) == holds).tolist())


def _operation(kernel: Kernel, stmt: tirx.Stmt, place: Place) -> Node | None:
    if isinstance(stmt, tirx.For):
        return _parallel(stmt, place)
    name = ir.op_name(stmt)
    if name in (GEMM, SCALED_GEMM):
        return Gemm(stmt, place, GemmCall.of(stmt.value))
    if not name.startswith("tl.tileop.") or _USERS_LOOP_LAYOUT in (stmt.value.annotations or {}):
        return None
    arguments = list(stmt.value.args)
    regions = [Region.of(a) for a in arguments if ir.op_name(a) == "tl.region"]
    if name == _COPY and len(regions) == 2:
        return copy(kernel, regions[0], regions[1], place, stmt)
    if name == "tl.tileop.fill" and regions:
        return fill(regions[0], arguments[1], place, stmt)
    if name in _ATOMICS and len(regions) == 2:
        order = [o for key, o in (stmt.value.annotations or {}).items() if key == "memory_order"]

        def atomic(target: tirx.BufferLoad, value: tirx.PrimExpr) -> tirx.Stmt:
            pointer = tirx.Call("handle", Op.get("tl.access_ptr"), [target, as_expr(1), as_expr(3)])
            return tirx.Evaluate(
                tirx.Call("handle", Op.get(_ATOMICS[name]), [pointer, value, *order])
            )

        return copy(kernel, regions[0], regions[1], place, stmt, atomic)
    if name == "tl.tileop.reduce" and all(r.in_registers for r in regions):
        return _reduction(stmt, place, regions[0], regions[1])
    return None


def _parallel(stmt: tirx.For, place: Place) -> Elementwise | None:
    variables, extents, values, body = [], [], {}, stmt
    while isinstance(body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
        if _USERS_LOOP_LAYOUT in body.annotations:
            return None
        variables.append(body.loop_var)
        extents.append(plain(body.extent))
        if not isinstance(start := plain(body.min), int) or start:
            values[body.loop_var] = body.loop_var + start
        body = body.body
    return elementwise(stmt, place, variables, extents, ir.substitute(body, values))


def elementwise(
    stmt: tirx.Stmt | None,
    place: Place,
    variables: Sequence[tirx.Var],
    extents: Sequence[Index],
    body: tirx.Stmt,
) -> Elementwise:
    """Loops of one trip go; then each axis of extent 1 in a fragment gets a variable.

    Such an axis may be padded across lanes, and a constant subscript could not say which holds it.
    """
    single = {
        v: 0 for v, n in zip(variables, extents, strict=True) if isinstance(n, int) and n == 1
    }
    loops = {v: n for v, n in zip(variables, extents, strict=True) if v not in single}
    body = ir.substitute(body, single)
    if stmt is None:
        stmt = body
        for variable, extent in reversed(loops.items()):
            stmt = tirx.For(variable, 0, extent, tirx.ForKind.PARALLEL, stmt)
    units: list[tirx.Var] = []

    def with_units(buffer: tirx.Buffer) -> ir.Redirect:
        dims = [dim for dim, extent in enumerate(ir.static_shape(buffer) or ()) if extent == 1]
        units.extend(tirx.Var("u", "int32") for _ in dims[len(units) :])
        named = dict(zip(dims, units, strict=False))
        return lambda indices: (buffer, [named.get(dim, i) for dim, i in enumerate(indices)])

    fragments = filter(is_fragment, ir.Effects.of(body).buffers)
    body = ir.redirect(
        body, {b: with_units(b) for b in fragments if 1 in (ir.static_shape(b) or ())}
    )
    return Elementwise(stmt, place, (*units, *loops), (*[1] * len(units), *loops.values()), body)


def _spanned(region: Region) -> list[int]:
    return [dim for dim, n in enumerate(region.extents) if not (isinstance(n, int) and n == 1)]


def _indices(region: Region, variables: Sequence[tirx.Var]) -> list[Index]:
    steps = dict(zip(_spanned(region), variables, strict=True))
    return [
        start + steps[dim] if dim in steps else start for dim, start in enumerate(region.origin)
    ]


def _variables(count: int) -> list[tirx.Var]:
    return [tirx.Var(f"i{dim}", "int32") for dim in range(count)]


def copy(
    kernel: Kernel,
    source: Region,
    target: Region,
    place: Place,
    stmt: tirx.Stmt | None = None,
    write: Callable[[tirx.BufferLoad, tirx.PrimExpr], tirx.Stmt] | None = None,
) -> Elementwise | None:
    """As in TileLang, the side nearer the registers sets the extents, and zeros pad the source."""
    if len(_spanned(source)) != len(_spanned(target)):
        return None
    lead = max(source, target, key=lambda region: _LEVELS.get(region.buffer.scope(), 0))
    extents = [lead.extents[dim] for dim in _spanned(lead)]
    variables = _variables(len(extents))
    for variable, extent in zip(variables, extents, strict=True):
        kernel.declare(variable, 0, extent)

    def inside(region: Region, indices: Sequence[Index]) -> list[tirx.PrimExpr]:
        if region.buffer.scope() == "global":  # A later pass of TileLang's guards these.
            return []
        limits = [(indices[dim], region.buffer.shape[dim]) for dim in _spanned(region)]
        return kernel.unproved(*(c for i, n in limits for c in (i >= 0, i < n)))

    read, written = _indices(source, variables), _indices(target, variables)
    value = ir.load(source.buffer, read).astype(target.buffer.dtype)
    if guards := inside(source, read):
        value = tirx.if_then_else(tirx.all(*guards), value, as_expr(0).astype(value.dtype))
    body = (
        write(ir.load(target.buffer, written), value)
        if write
        else ir.store(target.buffer, written, value)
    )
    if guards := inside(target, written):
        body = tirx.IfThenElse(tirx.all(*guards), body, None)
    return elementwise(stmt, place, variables, extents, body)


def fill(target: Region, value: Index, place: Place, stmt: tirx.Stmt | None = None) -> Elementwise:
    variables = _variables(len(_spanned(target)))
    body = ir.store(target.buffer, _indices(target, variables), value)
    return elementwise(stmt, place, variables, [target.extents[d] for d in _spanned(target)], body)


def _reduction(stmt: tirx.Stmt, place: Place, source: Region, target: Region) -> Reduction | None:
    call = stmt.value
    kind, dim, clear = str(call.args[2].value), int(call.args[3]), bool(call.args[4])
    variables = _variables(len(source.extents))
    kept: list[Index] = [0 if i == dim else v for i, v in enumerate(variables)]
    if len(target.extents) < len(variables):
        del kept[dim]
    if len(kept) != len(target.extents) or (call.annotations or {}).get("nan_propagate"):
        return None
    value = ir.load(source.buffer, [o + v for o, v in zip(source.origin, variables, strict=True)])
    body = ir.store(target.buffer, [o + v for o, v in zip(target.origin, kept, strict=True)], value)
    return Reduction(stmt, place, tuple(variables), source.extents, body, kind, dim, clear)

"""`T.reduce_*`: within a thread, then across lanes, then across waves."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from tvm import tirx

from tilelang_mfma.arch import WAVE
from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.arithmetic import cast_exactly
from tilelang_mfma.emit.broadcasts import register_without
from tilelang_mfma.emit.exchanges import emit_exchange
from tilelang_mfma.emit.items import Work
from tilelang_mfma.emit.maps import sweep
from tilelang_mfma.emit.storage import Storage
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.nodes import Map, Reduce
from tilelang_mfma.program.operators import combiner, identity


def emit_reduction(storage: Storage, node: Reduce) -> list[Work]:
    loop, dim, body, wide = node.layout, node.dim, node.body, node.dtype
    assert loop is not None
    kept, register = loop.without([dim]), tirx.Var("register", "int32")
    combine = combiner(node.kind, node.keeps_nan and "float" in wide)
    partial = ir.array("partial", kept.registers, wide)

    def every(update: Callable[[Index], tirx.PrimExpr]) -> tirx.Stmt:
        return ir.loop(kept.registers, lambda r: ir.store(partial, [r], update(r)))

    def across_lanes(mask: int) -> tirx.Stmt:
        pair = [helpers.OF_PAIR[mask, which] for which in (0, 1)]
        both = ir.array("both", 2 * kept.registers, wide)

        def fetched(r: Index) -> tirx.Stmt:
            values = (helper.value(wide, partial[r]) for helper in pair)
            return ir.sequence(ir.store(both, [2 * r + i], value) for i, value in enumerate(values))

        # Apart, so that a schedule can put other work between them.
        combined = every(lambda r: combine(both[2 * r], both[2 * r + 1]))
        return ir.sequence([tirx.AllocBuffer(both), ir.loop(kept.registers, fetched), combined])

    value = (body.value.value if isinstance(body.value, tirx.Cast) else body.value).astype(wide)
    value = tirx.abs(value) if node.kind.startswith("abs") else value
    # The chip adds float32 in pairs, so neighbouring registers go to a running sum each.
    in_pairs = node.kind.endswith("sum") and wide == "float32" and loop.strides[dim] == 1
    ways = 2 if in_pairs and loop.counts[dim] % 2 == 0 else 1
    running = ir.array("running", kept.registers * ways, wide)
    at = [register_without(loop, [dim], register) * ways + register % ways]
    step = ir.store(running, at, combine(ir.load(running, at), value))
    own = Map(node.place, node.variables, node.extents, step, layout=loop)
    code = [
        tirx.AllocBuffer(partial),
        tirx.AllocBuffer(running),
        ir.loop(kept.registers * ways, lambda r: ir.store(running, [r], identity(node.kind, wide))),
        sweep(storage, own, register),
        every(lambda r: reduce(combine, (running[r * ways + i] for i in range(ways)))),
    ]
    all_meet_in_lds = node.exchange and node.exchange.source.shape[0] == loop.axes[dim].width
    lanes = (digit for digit in loop.axes[dim].split(WAVE) if 0 < digit.stride < WAVE)
    for digit in () if all_meet_in_lds else lanes:
        code += [across_lanes(digit.stride << bit) for bit in range(digit.size.bit_length() - 1)]
    works = [Work(ir.sequence(code), own.effects.accesses)]

    if exchange := node.exchange:
        together = exchange.target
        board = ir.array("board", together.registers, wide)
        works.append(Work(tirx.AllocBuffer(board)))
        works += emit_exchange(
            exchange, partial, board, node.place.group.rank(storage.kernel.thread)
        )

        def total(r: Index) -> tirx.PrimExpr:
            place = [r // stride % n for stride, n in zip(kept.strides, kept.counts, strict=True)]
            return reduce(
                combine, (board[together.register([w, *place])] for w in range(together.shape[0]))
            )

        works.append(Work(every(total)))

    result = ir.load(partial, [register])
    if not node.clear:
        result = combine(ir.load(body.buffer, body.indices).astype(wide), result)
    if node.kind.endswith(("max", "min")) and not isinstance(body.value, tirx.Cast):
        result = cast_exactly(result, str(body.buffer.dtype))
    extents = tuple(1 if i == dim else extent for i, extent in enumerate(node.extents))
    finish = Map(
        node.place,
        node.variables,
        extents,
        ir.store(body.buffer, body.indices, result),
        layout=kept,
    )
    return [*works, Work(sweep(storage, finish, register), finish.effects.accesses)]

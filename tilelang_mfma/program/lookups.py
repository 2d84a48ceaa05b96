"""Keeps a thread's small array in registers, although the run picks the element that is read.

A register has no address, so LLVM would put the array in scratch memory:

    a[i, k]    ->    a[0, k] if i == 0 else a[1, k] if i == 1 else a[2, k]
"""

from __future__ import annotations

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.program.effects import Access, Effects, gives_a_value

_MOST_CHOICES = 8
"""Bounds the code's size."""


def with_lookups_as_selects(body: tirx.Stmt) -> tirx.Stmt:
    own = [a for a in Effects.of(body).accesses if a.is_private and not a.is_scalar]
    counted = (loop for loop in ir.nodes(body, tirx.For) if isinstance(loop.extent, tirx.IntImm))
    counters = {loop.loop_var for loop in counted} if own else set()

    def looked_up(access: Access | tirx.BufferLoad) -> list[int]:
        """Lists the axes whose index is no constant once loops are unrolled."""
        effects = map(Effects.of, access.indices or ())
        return [axis for axis, e in enumerate(effects) if e.accesses or e.variables - counters]

    def is_choice(access: Access) -> bool:
        if access.indices is None or access.writes or not ir.is_static(access.buffer):
            return False
        axis, *others = looked_up(access)
        is_few = ir.shape_of(access.buffer)[axis] <= _MOST_CHOICES
        is_pure = Effects.of(*access.indices).is_pure
        return is_few and is_pure and not others and access.indices[axis].dtype.lanes == 1

    def selected(load: tirx.BufferLoad) -> tirx.PrimExpr | None:
        if load.buffer.data not in arrays or not (axes := looked_up(load)):
            return None
        at, axis = list(load.indices), axes[0]
        *choices, value = (
            ir.load(load.buffer, [*at[:axis], number, *at[axis + 1 :]])
            for number in range(ir.shape_of(load.buffer)[axis])
        )
        for number, choice in enumerate(choices):
            value = tirx.Select(at[axis] == number, choice, value)
        return value

    lookups = [access for access in own if access.indices is None or looked_up(access)]
    arrays = {a.storage for a in lookups} - {a.storage for a in lookups if not is_choice(a)}
    for call in (c for c in ir.nodes(body, tirx.Call) if arrays and not gives_a_value(c)):
        # There a load may name a place, as it does for a tile operator.
        arrays -= {x.buffer.data for x in call.args if isinstance(x, tirx.BufferLoad)}
    return ir.rewrite(body, selected, "BufferLoad") if arrays else body

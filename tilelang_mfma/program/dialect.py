"""Translates the parts of TileLang's language that were made for NVIDIA's chips."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tvm import tirx
from tvm.ir import Op

from tilelang_mfma.device import ir
from tilelang_mfma.device.assertions import assertion
from tilelang_mfma.device.functions import IEEE, fast_reciprocal, ieee_operation
from tilelang_mfma.device.integers import element
from tilelang_mfma.program.effects import address_loads, is_arithmetic
from tilelang_mfma.program.launch import ROOT

_HINTS = (
    *("pdl_sync", "pdl_trigger", "set_max_nreg", "fence_proxy_async"),
    *("prefetch_l1", "prefetch_l2", "prefetchu_l1"),
)
"""Calls that can be dropped: here a kernel starts after the last has ended, and has no TMA."""
_MEANINGS: Mapping[str, Callable[..., Any]] = {
    **{f"tl.{hint}": lambda *_: ir.zero("int32") for hint in _HINTS},
    # TileLang's own C++ for these takes a pair of float16 for one of bfloat16.
    **{f"tl.{name}2": getattr(operator, name) for name in ("add", "sub", "mul")},
    **{f"tl.{name}2": getattr(tirx, name) for name in ("max", "min", "abs")},
    "tl.fma2": lambda *operands: tirx.call_intrin(operands[0].dtype, Op.get("tl.fma"), *operands),
    "tl.fast_rcp": fast_reciprocal,
    **{op: partial(ieee_operation, op) for op in IEEE},
}


def in_our_dialect(function: tirx.PrimFunc) -> tirx.PrimFunc:
    _check_distinct(function)
    values: dict[tirx.Var, tirx.PrimExpr] = {}

    def change(node: Any) -> Any:
        if isinstance(node, tirx.AssertStmt):
            return assertion(node.condition, "".join(part.value for part in node.message_parts))
        if isinstance(node, tirx.Bind):
            if isinstance(node.value, tirx.Select) and is_arithmetic(node.value):
                values[node.var] = node.value
            return None
        if isinstance(node, tirx.Cast):
            return _absolute_as_a_float(values.get(node.value, node.value), node)
        meaning = _MEANINGS.get(ir.op_name(node))
        return meaning(*node.args) if meaning else None

    def in_kernel(block: tirx.SBlock) -> tirx.SBlock | None:
        kinds = "Call", "AssertStmt", "Bind", "Cast"
        return ir.rewrite(block, change, *kinds) if block.name_hint == ROOT else None

    return ir.rewrite(function, in_kernel, "SBlock", outermost=True)


def _absolute_as_a_float(value: tirx.PrimExpr, cast: tirx.Cast) -> tirx.PrimExpr | None:
    """Casts an integer before taking its `T.abs`, which is free for a float and else a select."""
    if not isinstance(value, tirx.Select) or element(cast) != "float32":
        return None
    number = value.true_value
    is_absolute = element(number) in ("int32", "int64") and ir.same(value, tirx.abs(number))
    return tirx.abs(number.astype(cast.dtype)) if is_absolute else None


def _check_distinct(function: tirx.PrimFunc) -> None:
    """Refuses parameters that share one annotation object, as they become the same tensor."""
    buffers = list(function.buffer_map.values())
    if twins := [b.name for b in buffers if sum(b.same_as(other) for other in buffers) > 1]:
        raise ValueError(
            f"{twins[0]} shares its T.Tensor object with another parameter, so TileLang takes them "
            "for one tensor: call T.Tensor once for each"
        )


def check_packed_types(lowered: tirx.PrimFunc) -> None:
    """Refuses accesses to the remaining types of under a byte. TileLang would move a whole word."""
    addresses = address_loads(lowered.body)
    for access in ir.nodes(lowered.body, tirx.BufferLoad | tirx.BufferStore):
        buffer = access.buffer
        if buffer.dtype.bits * buffer.dtype.lanes % 8 and ir.id_of(access) not in addresses:
            raise ValueError(
                f"{buffer.name} is of {buffer.dtype}, whose elements TileLang cannot pick out in "
                "HIP: declare it as uint8, and shift and mask"
            )

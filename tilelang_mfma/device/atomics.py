"""Lowers atomics to our helpers, which compile for every type with either compiler's headers."""

from __future__ import annotations

from tvm import tirx

from tilelang_mfma.device import ir
from tilelang_mfma.device.helpers import define

_ADD_EACH = define("atomic::add_each", "atomics", reads=(0, 1), writes=(0,))
_HELPERS = {f"tl.atomic_addx{count}_elem_op": _ADD_EACH[count] for count in (2, 4)}
for _name in ("add", "max", "min", "or"):
    _fetch = define(f"atomic::fetch_{_name}", "atomics", reads=(0,), writes=(0,))
    _HELPERS[f"tl.atomic_{_name}_elem_op"] = _HELPERS[f"tl.atomic_{_name}_ret_elem_op"] = _fetch


def use_our_atomics(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def change(call: tirx.Call) -> tirx.Call | None:
        helper = _HELPERS.get(ir.op_name(call))
        return helper.value(call.dtype, *call.args) if helper else None

    return ir.rewrite(function, change, "Call")

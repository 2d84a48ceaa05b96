"""Rewrites of the host code, so that TileLang's launcher gives each kernel what it expects."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilelang import tvm

from tilelang_mfma.arch import ALIGNMENT, MAX_THREADS
from tilelang_mfma.device import ir

from .expressions import operation, tirx
from .grids import CHECK_GRID, grid_limits

ALIGNED_COPY, WORKSPACE = "tilelang_mfma.aligned_copy", "tilelang_mfma.workspace"
"""What host code calls for memory. Saved libraries hold these names."""

_ONLY_READ = "mfma.only_read"
_LAUNCH = "tirx.kernel_launch_params"
_PACKABLE = ("handle", "int32", "uint32", "int64", "float32", "float64")


def only_reading(tensors: Iterable[Any], launch: Any) -> Any:
    """Marks tensors that the launch only reads, so that it may be given aligned copies."""
    for data in tensors:
        launch = tirx.AttrStmt(data, _ONLY_READ, 0, launch)
    return launch


def name_tensors_apart(function: Any) -> None:
    """Gives each tensor parameter a distinct name.

    The launcher finds a tensor's sizes by its name, and `x = A` in a macro renames `A`.
    """
    uses = Counter(buffer.data.name for buffer in function.buffer_map.values())
    for handle, buffer in function.buffer_map.items():
        if uses[buffer.data.name] > 1:
            name = handle.name.removesuffix("_handle")
            while name in uses:
                name += "_"
            uses[name] = 1
            tvm.script.ir_builder.IRBuilder.name(name, buffer)


def with_wide_floats(function: Any) -> Any:
    """Takes each float of under 32 bits as a float32, since host code has no narrower type."""
    wide = {p: tirx.Var(p.name, "float32") for p in function.params if _is_narrow_float(p)}
    if not wide:
        return function
    parameters, body = [wide.get(p, p) for p in function.params], ir.substitute(function.body, wide)
    return tirx.PrimFunc(parameters, body, function.ret_type, function.buffer_map, function.attrs)


def fit_launcher(mod: Any) -> Any:
    """Widens narrow scalars, skips empty grids, checks large ones and realigns inputs.

    It takes a module whose host and device code have been split.
    """
    kernels = {var.name_hint: f for var, f in mod.functions.items() if _LAUNCH in f.attrs}

    def launch(statement: Any) -> Any:
        call = statement.value
        if not _is_packed(call) or (kernel := kernels.get(call.args[0].value)) is None:
            return None
        symbol, *values = call.args
        for index, parameter in enumerate(kernel.params):
            values[index] = values[index].astype(_packed_as(parameter))
        sizes = dict(zip(kernel.attrs[_LAUNCH], values[len(kernel.params) :], strict=False))
        # The launcher would make a grid of 0 one of 1.
        grid = [n for tag, n in sizes.items() if tag.startswith("blockIdx")]
        tests = [n > 0 for n in grid if not _is_positive(n)]
        started = tirx.Evaluate(tirx.Call(call.dtype, call.op, [symbol, *values]))
        return ir.when(tests, ir.sequence([*_grid_checks(symbol, sizes), started]))

    result = mod.clone()
    for var, function in mod.functions.items():
        if var.name_hint in kernels:
            result[var] = _with_packable_parameters(function)
        else:
            body = ir.rewrite(function.body, launch, "Evaluate")
            result[var] = function.with_body(_in_float32(ir.rewrite(body, _realigned, "AttrStmt")))
    return result


def with_torch_workspaces(host: Any) -> Any:
    """Allocates the host code's global buffers through torch.

    TVM's own pool calls `hipMalloc`, which graph capture forbids, and ignores streams.
    """

    def allocate(statement: Any) -> Any:
        buffer = statement.buffer
        if not ir.is_global(buffer):
            return None
        bits = math.prod(n.astype("int64") for n in buffer.shape) * buffer.dtype.bits
        return tirx.Bind(
            buffer.data, _pointer_from(WORKSPACE, (bits * buffer.dtype.lanes + 7) // 8)
        )

    return ir.rewrite(host, allocate, "AllocBuffer")


def _grid_checks(symbol: Any, sizes: Mapping[str, Any]) -> list[Any]:
    """Builds a check of the grid's size, as HIP's own error says only "invalid argument"."""
    one = tirx.const(1)
    grid = [sizes.get(f"blockIdx.{axis}", one).astype("int64") for axis in "xyz"]
    threads = sizes.get("threadIdx.x", one)
    limits = grid_limits(threads.value if _is_positive(threads) else MAX_THREADS)
    pairs = zip(grid, limits, strict=True)
    tests = [n > most for n, most in pairs if not isinstance(n, tirx.IntImm) or n.value > most]
    arguments = [tirx.StringImm(CHECK_GRID), symbol, threads, *grid]
    check = tirx.Evaluate(tirx.Call("int32", "tirx.tvm_call_packed", arguments))
    return [ir.when([tirx.any(*tests)], check)] if tests else []


def _is_packed(call: Any) -> bool:
    return isinstance(call, tirx.Call) and operation(call) == "tvm_call_packed"


def _is_positive(size: Any) -> bool:
    return isinstance(size, tirx.IntImm) and size.value > 0


def _is_narrow_float(value: Any) -> bool:
    return "float" in str(value.dtype) and value.dtype.bits < 32


def _packed_as(parameter: Any) -> str:
    if (dtype := str(parameter.dtype)) in _PACKABLE:
        return dtype
    return "float32" if "float" in dtype else "int64" if parameter.dtype.bits > 32 else "int32"


def _with_packable_parameters(kernel: Any) -> Any:
    wide = {p: tirx.Var(p.name, _packed_as(p)) for p in kernel.params if p.dtype not in _PACKABLE}
    if not wide:
        return kernel
    # The cython backend's cooperative launch sets only the first byte of a bool.
    binds = [
        tirx.Bind(p, (w & 1 if p.dtype == "bool" else w).astype(p.dtype)) for p, w in wide.items()
    ]
    parameters, body = [wide.get(p, p) for p in kernel.params], ir.sequence([*binds, kernel.body])
    return tirx.PrimFunc(parameters, body, kernel.ret_type, kernel.buffer_map, kernel.attrs)


def _pointer_from(function: str, argument: Any) -> Any:
    return tirx.Call("handle", "tirx.tvm_call_packed", [tirx.StringImm(function), argument])


def _realigned(note: Any) -> Any:
    if note.attr_key != _ONLY_READ:
        return None
    data, aligned = note.node, tirx.Var("aligned", "handle")
    is_aligned = tirx.reinterpret("uint64", data) & ALIGNMENT - 1 == 0
    choice = tirx.if_then_else(is_aligned, data, _pointer_from(ALIGNED_COPY, data))

    def passing(call: Any) -> Any:
        values = [aligned if value.same_as(data) else value for value in call.args]
        return tirx.Call(call.dtype, call.op, values) if _is_packed(call) else None

    return ir.sequence([tirx.Bind(aligned, choice), ir.rewrite(note.body, passing, "Call")])


def _in_float32(host: Any) -> Any:
    """Moves the host's narrow-float arithmetic to float32. Only a kernel's entry rounds it."""
    wide = {var: tirx.Var(var.name, "float32") for var in ir.defined(host) if _is_narrow_float(var)}
    changes: dict[type, Callable[[Any], Any]] = {
        tirx.Var: wide.get,
        tirx.FloatImm: lambda number: tirx.FloatImm("float32", number.value),
        tirx.Cast: lambda cast: cast.value.astype("float32"),
        tirx.Call: lambda call: tirx.Call("float32", call.op, call.args),
    }

    def widen(node: Any) -> Any:
        if isinstance(node, tirx.Bind):
            return tirx.Bind(wide[node.var], node.value) if node.var in wide else None
        return changes[type(node)](node) if _is_narrow_float(node) else None

    kinds = ["ir.FloatImm", "tirx.Var", "tirx.Cast", "tirx.Call", "tirx.Bind"]
    return tirx.stmt_functor.ir_transform(host, None, widen, kinds)

"""Tables of `data_ptr()`s, which `T.make_tensor` follows, translated for the simulator."""

from __future__ import annotations

import dataclasses
import gc
from typing import Any

import numpy as np
import torch

from tilelang_mfma import sim

from .expressions import operation, tirx
from .memories import Memory


def pointer_tables(kernel: Any) -> list[int]:
    """Finds the arguments whose elements a device function uses as addresses, by position."""
    tables = set()
    bound: dict[Any, Any] = {}

    def sources(node: Any) -> None:
        if isinstance(node, tirx.BufferLoad) and node.dtype.bits == 64:
            tables.add(node.buffer.data)
        elif isinstance(node, tirx.Var) and node in bound:
            tirx.stmt_functor.post_order_visit(bound[node], sources)

    def visit(node: Any) -> None:
        if isinstance(node, tirx.Bind):
            bound[node.var] = node.value
        elif (
            isinstance(node, tirx.Call)
            and operation(node) == "reinterpret"
            and str(node.dtype) == "handle"
        ):
            tirx.stmt_functor.post_order_visit(node.args[0], sources)

    tirx.stmt_functor.post_order_visit(kernel.body, visit)
    return [index for index, parameter in enumerate(kernel.params) if parameter in tables]


def with_pointees(table: sim.Tensor, memory: Memory) -> sim.Tensor:
    """Attaches to a table of pointers the memory that they point to.

    Only memory that a live tensor owns is attached, so a stale pointer is a reported fault.
    """
    addresses = table.contents().view(np.uint64)
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
    pointees = {}
    for storage in (t.untyped_storage() for t in tensors if _owns_memory(t)):
        start, size = storage.data_ptr(), storage.nbytes()
        entries = np.flatnonzero((addresses >= start) & (addresses < start + size))
        if entries.size:
            whole = memory.of(torch.empty(0, dtype=torch.uint8).set_(storage))
            pointees[start] = sim.Tensor(f"{table.name}[{entries[0]}]", whole)
    return dataclasses.replace(table, pointees=pointees)


def _owns_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    has_storage = is_plain and torch._C._has_storage(tensor)  # Not so under `torch.func`.
    return has_storage and tensor.is_cpu and not torch._is_functional_tensor(tensor)

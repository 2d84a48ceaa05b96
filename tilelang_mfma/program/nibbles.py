"""Turns TileLang's 4-bit types into bytes that the rest of the compiler can move.

A buffer keeps two numbers to a byte along its last axis, the first in the low bits, if every store
to it sets whole pairs, or if its bytes are exposed: it is a tensor, or has a view or a pointer. Any
other gets a byte for each number. Arithmetic is done in 32 bits, and narrowed at each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx
from tvm.ir import PointerType, PrimType

from tilelang_mfma.device import helpers, ir
from tilelang_mfma.device.formats import E2M1, FLOAT4
from tilelang_mfma.layout.distribution import Index
from tilelang_mfma.program.call import Region
from tilelang_mfma.program.effects import POINTERS, pointer_to
from tilelang_mfma.program.errors import blaming
from tilelang_mfma.program.gemms import staged
from tilelang_mfma.program.kernel import Kernel, source_of
from tilelang_mfma.program.nodes import (
    Gemm,
    Map,
    Node,
    Reduce,
    address_taken,
    effects_of,
    expand,
    redirected,
    walk,
)

_TYPES = (FLOAT4, "int4", "uint4")
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_SET_NIBBLE = helpers.define("num::set_nibble", "microscaling", reads=(0,), writes=(0,))


def as_bytes(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    """Replaces each 4-bit buffer with bytes, and each 4-bit value with its code."""
    every = dict.fromkeys([*kernel.root.alloc_buffers, *effects_of(nodes).buffers])
    narrow = list(filter(_is_nibble, every))
    if not narrow and not any(map(_is_nibble, ir.nodes(kernel.root, tirx.Cast))):
        return kernel, nodes
    packer, pointed = _Packer(kernel), address_taken(nodes)
    for buffer in narrow:
        has_views = sum(other.data.same_as(buffer.data) for other in every) > 1
        writers = [n for n in walk(nodes) if buffer.data in n.effects.writes]
        with blaming(source_of(kernel.launch), [buffer]):
            packer.allocate(buffer, writers, is_exposed=has_views or buffer.data in pointed)
    views = {  # Those of other types follow their storage.
        v: tirx.decl_buffer(v.shape, v.dtype, v.name, data, v.strides, scope=v.scope())
        for v in every
        if (data := packer.storage.get(v.data)) is not None and not _is_nibble(v)
    }
    nodes = redirected(expand(nodes, packer.node), {v: ir.onto(b) for v, b in views.items()})
    return packer.kernel.reallocating(packer.bytes | views), nodes


def with_byte_pointers(lowered: tirx.PrimFunc) -> tirx.PrimFunc:
    """Retypes a device function's 4-bit pointers as bytes, so that HIP needs no 4-bit type."""
    pointers = (p for p in lowered.params if isinstance(p.type_annotation, PointerType))
    narrow = [p for p in pointers if _is_nibble(p.type_annotation.element_type)]
    if not narrow or any(map(_is_nibble, ir.nodes(lowered.body, tirx.PrimExpr))):
        return lowered
    if any(_is_nibble(store.buffer) for store in ir.nodes(lowered.body, tirx.BufferStore)):
        return lowered
    new = {p: tirx.Var(p.name, PointerType(PrimType("uint8"), "global")) for p in narrow}
    parameters, body = [new.get(p, p) for p in lowered.params], ir.substitute(lowered.body, new)
    return tirx.PrimFunc(parameters, body, lowered.ret_type, lowered.buffer_map, lowered.attrs)


def _is_nibble(value: Any) -> bool:
    return str(value.dtype) in _TYPES


def _narrowed(wide: tirx.PrimExpr, dtype: Any) -> tirx.PrimExpr:
    """Narrows a number to four bits, in a byte."""
    if str(dtype) == FLOAT4:
        return helpers.TO_E2M1.value("uint8", wide.astype("float32"))
    return (wide.astype("int32") & 15).astype("uint8")


def _not_computable(value: tirx.PrimExpr) -> ValueError:
    return ValueError(
        f"{value} is of {value.dtype}, which has only casts, comparisons and plain arithmetic: "
        "cast its operands to a wider type first"
    )


def _is_even(value: Index) -> bool:
    return ir.multiple_of(value) % 2 == 0


def _walks_pairs(indices: Sequence[Index], variable: tirx.Var) -> bool:
    """Whether the variable only steps along the last axis, from the start of a byte."""
    start = ir.substitute(indices[-1], {variable: 0})
    steps = ir.is_zero(ir.plain(indices[-1] - start - variable))
    return steps and _is_even(start) and not any(ir.mentions(i, [variable]) for i in indices[:-1])


def _pairing(node: Node) -> int | None:
    """Finds the variable of a one-store loop that can be stepped two values at a time."""
    if type(node) is Map and not node.given and isinstance(node.body, tirx.BufferStore):
        for dim, (variable, extent) in enumerate(zip(node.variables, node.extents, strict=True)):
            if _is_even(extent) and _walks_pairs(list(node.body.indices), variable):
                return dim
    return None


@dataclass
class _Packer:
    kernel: Kernel
    bytes: dict[tirx.Buffer, tirx.Buffer] = field(default_factory=dict)
    packed: set[tirx.Buffer] = field(default_factory=set)
    names: dict[tirx.Var, tirx.Var] = field(default_factory=dict)
    storage: dict[tirx.Var, tirx.Var] = field(default_factory=dict)
    """The bytes that replace each allocation."""

    def allocate(self, buffer: tirx.Buffer, writers: Sequence[Node], is_exposed: bool) -> None:
        """Gives the buffer its bytes. `is_exposed` says that the kernel can see their packing."""
        if buffer.scope() == "local.reducer" or any(isinstance(n, Reduce) for n in writers):
            raise ValueError(
                f"a reduction goes into {buffer.name}, but {buffer.dtype} is too narrow to "
                "accumulate in: reduce into a wider type, and cast the result"
            )
        *outer, last = buffer.shape
        *pitches, step = ir.strides_of(buffer)
        # A tensor's sizes that only the run tells are even, as it is made of whole bytes.
        constants = [n for n in map(ir.plain, (last, *pitches)) if isinstance(n, int)]
        has_pairs = ir.same(step, 1) and all(n % 2 == 0 for n in constants)
        is_exposed |= ir.is_global(buffer)
        is_plain = has_pairs and ir.is_zero(buffer.elem_offset)
        if buffer.data in self.kernel.safe_values or (
            is_exposed and (buffer.data in self.kernel.layouts or not is_plain)
        ):
            raise ValueError(
                f"{buffer.name} is of {buffer.dtype}, and has rows of an odd length, a layout or a "
                "safe value: declare it as uint8, two elements to a byte"
            )
        if is_exposed or (has_pairs and all(_pairing(node) is not None for node in writers)):
            self.packed.add(buffer)
        shape = [*outer, last // 2 if buffer in self.packed else last]
        if ir.is_global(buffer):
            strides = [*(ir.plain(pitch // 2) for pitch in pitches), 1]
            self.bytes[buffer] = tirx.decl_buffer(shape, "uint8", buffer.name, buffer.data, strides)
        else:
            data, scope = self.storage.get(buffer.data), buffer.scope()
            self.bytes[buffer] = tirx.decl_buffer(shape, "uint8", buffer.name, data, scope=scope)
            self.storage[buffer.data] = self.bytes[buffer].data

    def node(self, node: Node) -> list[Node]:
        if isinstance(node, Gemm):
            return self._gemm(node)
        dim = _pairing(node)
        if dim is not None and isinstance(node, Map) and node.body.buffer in self.packed:
            node = self._in_pairs(node, dim)
        with blaming(node.place.source, node.effects.buffers):
            return [node.rewritten(self._converted)]

    def _in_pairs(self, node: Map, dim: int) -> Map:
        """Makes each iteration store a whole byte."""
        variable, store, value = node.variables[dim], node.body, node.body.value
        pair, count = tirx.Var(variable.name, "int32"), ir.plain(node.extents[dim] // 2)
        self.kernel = replace(self.kernel, facts=self.kernel.facts.with_loops([pair], [count]))
        first, second = (ir.substitute(store, {variable: 2 * pair + i}) for i in (0, 1))
        is_packed = isinstance(value, tirx.BufferLoad) and value.buffer in self.packed
        if is_packed and _walks_pairs(list(value.indices), variable):
            byte = ir.load(*self._byte_of(first.value))
        else:
            byte = self._code(first.value) | self._code(second.value) << 4
        variables, extents = list(node.variables), list(node.extents)
        variables[dim], extents[dim] = pair, count
        body = ir.store(*self._byte_of(first), byte)
        return Map(node.place, tuple(variables), tuple(extents), body)

    def _byte_of(self, access: Any) -> tuple[tirx.Buffer, list[Index]]:
        *outer, last = access.indices
        if access.buffer in self.packed:
            last = self.kernel.facts.simplify(last // 2)
        return self.bytes[access.buffer], [*outer, last]

    def _code(self, value: tirx.PrimExpr) -> tirx.PrimExpr:
        """Computes the number's four bits, in a byte."""
        if isinstance(value, tirx.BufferLoad):
            byte = ir.load(*self._byte_of(value))
            if value.buffer not in self.packed:
                return byte
            shift = self.kernel.facts.simplify(value.indices[-1] % 2 * 4)
            return (byte.astype("int32") >> shift & 15).astype("uint8")
        if isinstance(value, tirx.Cast):
            return _narrowed(value.value, value.dtype)
        if isinstance(value, tirx.FloatImm | tirx.IntImm):
            return _narrowed(tirx.const(value.value), value.dtype)
        if ir.op_name(value) == ir.CHOICE:
            return tirx.if_then_else(value.args[0], *map(self._code, value.args[1:]))
        if isinstance(value, tirx.Select):
            arms = value.true_value, value.false_value
            return tirx.Select(value.condition, *map(self._code, arms))
        if isinstance(value, _ARITHMETIC):
            return _narrowed(type(value)(self._wide(value.a), self._wide(value.b)), value.dtype)
        if value not in self.names:
            raise _not_computable(value)
        return self.names[value]

    def _wide(self, value: tirx.PrimExpr) -> tirx.PrimExpr:
        if str(value.dtype) == FLOAT4:
            return helpers.FROM_E2M1.value("float32", self._code(value))
        bits = self._code(value).astype("int32")
        return (bits ^ 8) - 8 if str(value.dtype) == "int4" else bits

    def _stored(self, store: tirx.BufferStore) -> tirx.Stmt:
        """Stores one number, atomically if another thread may set its neighbour in the byte."""
        byte, bits = self._byte_of(store), self._code(store.value)
        if store.buffer not in self.packed:
            return ir.store(*byte, bits)
        setter = _SET_NIBBLE[not ir.is_private(store.buffer)]
        return setter(pointer_to(ir.load(*byte)), (store.indices[-1] % 2 * 4).astype("int32"), bits)

    def _converted(self, code: Any) -> Any:
        def change(node: Any) -> Any:
            if isinstance(node, tirx.Call):
                if ir.op_name(node) not in POINTERS or not _is_nibble(node.args[0]):
                    return None
                target, *rest = node.args
                return tirx.Call(node.dtype, node.op, [ir.load(*self._byte_of(target)), *rest])
            if isinstance(node, _COMPARISONS):
                is_narrow = _is_nibble(node.a)
                return type(node)(self._wide(node.a), self._wide(node.b)) if is_narrow else None
            if not _is_nibble(node.value):
                return None
            if isinstance(node, tirx.BufferStore):
                return self._stored(node)
            if isinstance(node, tirx.Bind):
                bits = self._code(node.value)
                return tirx.Bind(self.names.setdefault(node.var, tirx.Var("code", "uint8")), bits)
            wide = self._wide(node.value)
            return tirx.Cast(node.dtype, wide) if _is_nibble(node) else wide.astype(node.dtype)

        kinds = ("Cast", "BufferStore", "Bind", "Call", *(kind.__name__ for kind in _COMPARISONS))
        result = ir.substitute(ir.rewrite(code, change, *kinds), self.storage)
        if left := list(filter(_is_nibble, ir.nodes(result, tirx.PrimExpr))):
            raise _not_computable(left[0])
        return result

    def _gemm(self, node: Gemm) -> list[Node]:
        call, before = node.call, list[Node]()
        operands, formats = list(call.operands), list(call.formats)
        transposed = list(call.transposed)
        for side, region in enumerate(call.operands[:2]):
            if str(region.buffer.dtype) != FLOAT4:
                continue
            shape = call.stored_shape(side)
            if shape[1] % 2 or call.preshuffled[side] or formats[side]:
                with blaming(node.place.source, [region.buffer]):
                    raise ValueError(
                        f"{region.buffer.name} is of {FLOAT4}, which needs an even K, and takes no "
                        "format or preshuffling: pad K, or declare it as uint8 with a format"
                    )
            k_last = call.k_last(side)
            if not (k_last and region.buffer in self.packed and _is_even(region.origin[-1])):
                copy = staged(region, shape, node.place, list if k_last else lambda at: at[::-1])
                self.allocate(copy.body.buffer, [copy], is_exposed=False)
                before, region = before + self.node(copy), Region.of(copy.body.buffer)
            buffer, origin = self._byte_of(ir.load(region.buffer, region.origin))
            extents = (*region.extents[:-1], shape[1] // 2)
            operands[side] = Region(buffer, tuple(map(ir.plain, origin)), extents)
            formats[side], transposed[side] = E2M1.name, bool(side)
        changes: dict[str, Any] = {"formats": tuple(formats), "transposed": tuple(transposed)}
        return [*before, replace(node, call=replace(call, operands=tuple(operands), **changes))]

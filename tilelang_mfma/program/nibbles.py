"""TileLang's 4-bit float, turned into bytes that the rest of the compiler can move.

A buffer keeps two numbers to a byte along its last axis, the first in the low bits, if every store
to it sets whole pairs. Any other on the chip gets a byte for each number.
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
from tilelang_mfma.program.errors import Foreign, blaming
from tilelang_mfma.program.gemms import temporary
from tilelang_mfma.program.kernel import Kernel
from tilelang_mfma.program.nodes import Gemm, Map, Node, effects_of, expand, walk


def as_bytes(kernel: Kernel, nodes: tuple[Node, ...]) -> tuple[Kernel, tuple[Node, ...]]:
    allocated = kernel.root.alloc_buffers
    every = dict.fromkeys([*allocated, *effects_of(nodes).buffers])
    narrow = list(filter(_is_float4, every))
    if not narrow and not any(map(_is_float4, ir.nodes(kernel.root, tirx.Cast))):
        return kernel, nodes
    packer = _Packer(kernel)
    for buffer in narrow:
        is_viewed = sum(other.data.same_as(buffer.data) for other in every) > 1
        if is_viewed or buffer.data in {*kernel.layouts, *kernel.safe_values}:
            raise Foreign(f"{buffer.name} is of {FLOAT4}, and has a view or an annotation")
        packer.adopt(buffer, [n for n in walk(nodes) if buffer.data in n.effects.writes])
    root = ir.with_block(kernel.root, alloc_buffers=[packer.bytes.get(b, b) for b in allocated])
    return replace(kernel, root=root), expand(nodes, packer.node)


def with_byte_pointers(lowered: tirx.PrimFunc) -> tirx.PrimFunc:
    """For a device function, whose arguments would otherwise need TileLang's type in HIP."""
    pointers = [p for p in lowered.params if FLOAT4 in str(p.type_annotation)]
    if not pointers or any(map(_is_float4, ir.nodes(lowered.body, tirx.PrimExpr))):
        return lowered
    if any(_is_float4(store.buffer) for store in ir.nodes(lowered.body, tirx.BufferStore)):
        return lowered
    new = {p: tirx.Var(p.name, PointerType(PrimType("uint8"), "global")) for p in pointers}
    parameters, body = [new.get(p, p) for p in lowered.params], ir.substitute(lowered.body, new)
    return tirx.PrimFunc(parameters, body, lowered.ret_type, lowered.buffer_map, lowered.attrs)


def _is_float4(value: Any) -> bool:
    return str(value.dtype) == FLOAT4


def _is_even(value: Index) -> bool:
    return ir.multiple_of(value) % 2 == 0


def _walks_pairs(indices: Sequence[Index], variable: tirx.Var) -> bool:
    """Whether the variable only steps along the last axis, from the start of a byte."""
    start = ir.substitute(indices[-1], {variable: 0})
    steps = ir.is_zero(ir.plain(indices[-1] - start - variable))
    return steps and _is_even(start) and not any(ir.mentions(i, [variable]) for i in indices[:-1])


def _pairing(node: Node) -> int | None:
    """Which variable of a loop of one store can be taken two values at a time."""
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

    def adopt(self, buffer: tirx.Buffer, writers: Sequence[Node]) -> None:
        *outer, last = buffer.shape
        *pitches, step = ir.strides_of(buffer)
        # A tensor's sizes that only the run tells are even, as it is made of whole bytes.
        constants = [n for n in map(ir.plain, (last, *pitches)) if isinstance(n, int)]
        has_pairs = ir.same(step, 1) and all(n % 2 == 0 for n in constants)
        if has_pairs and all(_pairing(node) is not None for node in writers):
            self.packed.add(buffer)
        if not ir.is_global(buffer):
            shape = [*outer, last // 2 if buffer in self.packed else last]
            self.bytes[buffer] = tirx.decl_buffer(shape, "uint8", buffer.name, scope=buffer.scope())
        elif buffer in self.packed and ir.is_zero(buffer.elem_offset):
            strides = [*(ir.plain(pitch // 2) for pitch in pitches), 1]
            self.bytes[buffer] = tirx.decl_buffer(
                [*outer, last // 2], "uint8", buffer.name, buffer.data, strides
            )
        else:
            raise Foreign(f"{buffer.name} is of {FLOAT4}, and is not stored in whole pairs")

    def node(self, node: Node) -> list[Node]:
        if isinstance(node, Gemm):
            return self._gemm(node)
        if isinstance(node, Map) and isinstance(node.body, tirx.BufferStore):
            node = self._in_pairs(node) if node.body.buffer in self.packed else node
        return [node.rewritten(self._converted)]

    def _in_pairs(self, node: Map) -> Map:
        dim, store = _pairing(node), node.body
        assert dim is not None
        variable, value = node.variables[dim], store.value
        pair, count = tirx.Var(variable.name, "int32"), ir.plain(node.extents[dim] // 2)
        self.kernel.facts.declare(pair, 0, count)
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
        """The number's four bits, in a byte."""
        if isinstance(value, tirx.BufferLoad):
            byte = ir.load(*self._byte_of(value))
            if value.buffer not in self.packed:
                return byte
            shift = self.kernel.facts.simplify(value.indices[-1] % 2 * 4)
            return (byte.astype("int32") >> shift & 15).astype("uint8")
        if isinstance(value, tirx.Cast):
            return helpers.TO_E2M1.value("uint8", value.value.astype("float32"))
        if isinstance(value, tirx.FloatImm):
            return helpers.TO_E2M1.value("uint8", tirx.const(value.value, "float32"))
        if ir.op_name(value) == ir.CHOICE:
            return tirx.if_then_else(value.args[0], *map(self._code, value.args[1:]))
        if value not in self.names:
            raise Foreign(f"it computes in {FLOAT4}")
        return self.names[value]

    def _converted(self, code: Any) -> Any:
        def change(node: Any) -> Any:
            if not _is_float4(node.value):
                return None
            bits = self._code(node.value)
            if isinstance(node, tirx.BufferStore):
                return ir.store(*self._byte_of(node), bits)
            if isinstance(node, tirx.Bind):
                return tirx.Bind(self.names.setdefault(node.var, tirx.Var("code", "uint8")), bits)
            return helpers.FROM_E2M1.value("float32", bits).astype(node.dtype)

        result = ir.rewrite(code, change, "Cast", "BufferStore", "Bind")
        if any(map(_is_float4, ir.nodes(result, tirx.PrimExpr))):
            raise Foreign(f"it computes in {FLOAT4}, or takes the address of one")
        return result

    def _gemm(self, node: Gemm) -> list[Node]:
        call, before = node.call, list[Node]()
        operands, formats = list(call.operands), list(call.formats)
        transposed = list(call.transposed)
        for side, region in enumerate(call.operands[:2]):
            if not _is_float4(region.buffer):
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
                at, tile = ir.variables(2), temporary(region.buffer, shape, FLOAT4)
                value = ir.load(region.buffer, region.offset(at if k_last else at[::-1]))
                copy = Map(node.place, tuple(at), shape, ir.store(tile.buffer, at, value))
                self.adopt(tile.buffer, [copy])
                before, region = before + self.node(copy), tile
            buffer, origin = self._byte_of(ir.load(region.buffer, region.origin))
            extents = (*region.extents[:-1], shape[1] // 2)
            operands[side] = Region(buffer, tuple(map(ir.plain, origin)), extents)
            formats[side], transposed[side] = E2M1.name, bool(side)
        changes: dict[str, Any] = {"formats": tuple(formats), "transposed": tuple(transposed)}
        return [*before, replace(node, call=replace(call, operands=tuple(operands), **changes))]

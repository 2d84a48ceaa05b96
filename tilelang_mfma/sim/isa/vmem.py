"""Loads, stores and atomics: global, flat, buffer, scratch and scalar."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tilelang_mfma.arch import CACHE_LINE_BYTES, WAVE
from tilelang_mfma.sim.counters import ALL, Rows
from tilelang_mfma.sim.errors import Fault, UnsupportedInstruction
from tilelang_mfma.sim.isa import atomics, ds
from tilelang_mfma.sim.isa.addressing import MODES, AddressSpace, Locate, Segment
from tilelang_mfma.sim.isa.alu import Table
from tilelang_mfma.sim.isa.operands import LANES, Decoder, Execute
from tilelang_mfma.sim.isa.transfer import LoadTarget, Shape, StoreData, Tainted, with_halves
from tilelang_mfma.sim.lds import LdsAccess
from tilelang_mfma.sim.machine import Cohort
from tilelang_mfma.sim.memory import first_lane
from tilelang_mfma.sim.registers import EXEC_BITS, FIRST_SCALAR, bit_set
from tilelang_mfma.sim.traffic import AccessKind

Array = np.ndarray


def _locator(d: Decoder, mode: str, operands: tuple[str, ...], width: int) -> Locate:
    d.moves_data = True
    d.counters = ("vmcnt", "lgkmcnt") if mode == "flat" else ("vmcnt",)
    d.locate = locate = MODES[mode](d, operands, width)

    def locate_and_trace(c: Cohort) -> list[Segment]:
        segments = locate(c)
        if c.machine.tracing:
            _trace(c, [segment for segment in segments if segment.space is not AddressSpace.LDS])
        return segments

    return locate_and_trace


def _trace(c: Cohort, segments: list[Segment]) -> None:
    for row, wave in enumerate(c.traced):
        lines: set[int] = set()
        for space, addresses, active, _, width in segments:
            starts = addresses[row]
            if space is AddressSpace.SCRATCH:  # Lanes are interleaved, a dword at a time.
                starts = starts // 4 * 4 * WAVE + LANES * width
            if active is not None:
                starts = starts[active[row]]
            c.machine.traffic[wave, 1] += starts.size * width
            lines.update(
                (starts // CACHE_LINE_BYTES).tolist(),
                ((starts + width - 1) // CACHE_LINE_BYTES).tolist(),
            )
        if lines:
            c.machine.lines[wave] = (*lines,), c.machine.memory.name(min(lines) * CACHE_LINE_BYTES)


def _scratch_offsets(c: Cohort, segment: Segment) -> tuple[Array, Array]:
    """The active lanes, and their places in the batch's scratch memory."""
    size, addresses = c.machine.scratch_bytes, segment.addresses
    active = c.active if segment.active is None else segment.active
    if (outside := ((addresses < 0) | (addresses + segment.width > size)) & active).any():
        row, lane = first_lane(outside)
        offset = addresses[row, lane]
        detail = f"lane {lane} accesses {segment.width} bytes at offset {offset} of its {size}"
        raise c.fault(Fault.SCRATCH_OUT_OF_BOUNDS, "scratch", row, detail)
    return active, ((c.waves[:, None] * WAVE + LANES) * size + addresses)[active]


def _read_scratch(c: Cohort, segment: Segment) -> tuple[Array, Tainted]:
    machine, (active, offsets) = c.machine, _scratch_offsets(c, segment)
    data = np.zeros((c.size, WAVE, segment.width), np.uint8)
    data[active] = machine.scratch.read(offsets, segment.width)
    if machine.taint.spilled is None:
        return data, None
    bits = np.zeros_like(data)
    bits[active] = machine.scratch_taint.read(offsets, segment.width)
    return data, (bits, machine.taint.spilled) if bits.any() else None


def _write_scratch(c: Cohort, segment: Segment, source: StoreData) -> None:
    machine, (active, offsets) = c.machine, _scratch_offsets(c, segment)
    machine.scratch.write(offsets, source.read(c)[active])
    if tainted := source.taint(c):
        machine.scratch_taint.write(offsets, tainted[0][active])
        machine.taint.spilled = tainted[1]
    elif machine.taint.spilled:
        machine.scratch_taint.write(offsets, np.zeros(segment.width, np.uint8))


def _read_global(c: Cohort, segments: list[Segment]) -> Array:
    parts = [
        c.machine.read_global(c, segment.addresses, segment.active, segment.width)
        for segment in segments
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _lds_access(c: Cohort, segment: Segment, kind: AccessKind) -> LdsAccess:
    pattern = c.machine.lds.patterns.get(c, segment.addresses, segment.active)
    return c.machine.begin_lds(c, pattern, 0, segment.width, kind)


def _load(mode: str, shape: Shape, d: Decoder) -> Execute:
    if "lds" in d.modifiers:
        return _load_to_lds(mode, shape, d)
    target = LoadTarget(d, d.operands[0], shape)
    locate = _locator(d, mode, d.operands[1:], shape.width)

    def run(c: Cohort) -> None:
        segments, vm = locate(c), c.machine.vm
        if mode != "flat" and segments[0].space is AddressSpace.GLOBAL:
            vm.issue(c, target.registers, target.delivery(c, _read_global(c, segments)))
            return
        for segment in segments:
            if segment.space is AddressSpace.LDS:
                accesses = [_lds_access(c, segment, AccessKind.READ)]
                ds.issue(
                    c, accesses, target, target.delivery(c, *ds.read(c, accesses), segment.active)
                )
            else:
                private = segment.space is AddressSpace.SCRATCH
                data, tainted = (
                    _read_scratch(c, segment) if private else (_read_global(c, [segment]), None)
                )
                vm.issue(c, target.registers, target.delivery(c, data, tainted, segment.active))
        if all(segment.space is AddressSpace.LDS for segment in segments):
            vm.issue(c)

    return run


def _load_to_lds(mode: str, shape: Shape, d: Decoder) -> Execute:
    """Lane i's data lands at M0 + offset + i × stride, when the load retires."""
    if mode not in ("global", "buffer"):
        raise d.unsupported("lds")
    locate, base = _locator(d, mode, d.operands, shape.width), d.bits("m0", steer=True)
    offset, width = d.modifiers.get("offset", 0), max(shape.width, 4)
    places = (LANES * (4 if width == 4 else 16)).astype(np.uint32)

    def run(c: Cohort) -> None:
        machine, segments = c.machine, locate(c)
        if machine.launch.sanitize and shape.width >= 4:
            _check_dword_aligned(c, segments[0])
        data = _read_global(c, segments)
        if shape.width < 4:
            data = data.view(f"{'ui'[shape.signed]}{shape.width}").astype(np.int32).view(np.uint8)
        pattern = machine.lds.patterns.get(c, base(c) + places, c.mask)
        access = machine.begin_lds(c, pattern, offset, width, AccessKind.DIRECT)
        access.values = data

        def retire(rows: Rows) -> None:
            machine.write_lds(access, rows=rows)
            access.retire(rows)

        machine.vm.issue(c, retire=retire)

    return run


def _check_dword_aligned(c: Cohort, segment: Segment) -> None:
    misaligned = (segment.addresses & 3 != 0) & (
        c.active if segment.active is None else segment.active
    )
    if misaligned.any():
        row, lane = first_lane(misaligned)
        detail = f"lane {lane} loads into LDS from within a dword, and chips may differ on that"
        raise c.fault(
            Fault.MISALIGNED_LDS,
            c.machine.memory.name(int(segment.addresses[row, lane])),
            row,
            detail,
        )


def _split_operands(mode: str, operands: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """A store's data operand, and its address operands."""
    at = 0 if mode == "buffer" else 1
    return operands[at], operands[:at] + operands[at + 1 :]


def _refuse_taint(c: Cohort, source: StoreData, segment: Segment) -> None:
    c.machine.taint.refuse(c, EXEC_BITS, "decides which lanes store")
    if tainted := source.taint(c):
        bad = tainted[0][..., segment.start : segment.start + segment.width].any(axis=-1)
        if segment.active is not None:
            bad &= segment.active
        if bad.any():
            name = c.machine.memory.name(int(segment.addresses[bad][0]))
            raise c.machine.taint.error(c, tainted[1], f"reaches {name}")


def _store(mode: str, shape: Shape, d: Decoder) -> Execute:
    data, address = _split_operands(mode, d.operands)
    source, locate = StoreData(d, data, shape), _locator(d, mode, address, shape.width)

    def run(c: Cohort) -> None:
        for segment in locate(c):
            if segment.space is AddressSpace.SCRATCH:
                _write_scratch(c, segment, source)
            elif segment.space is AddressSpace.LDS:
                access = _lds_access(c, segment, AccessKind.WRITE)
                ds.write(c, access, source)
                ds.issue(c, [access])
            else:
                _refuse_taint(c, source, segment)
                values = source.read(c)[..., segment.start : segment.start + segment.width]
                for span in c.machine.memory.writable_spans(
                    c, segment.addresses, segment.active, segment.width
                ):
                    c.machine.write_global(c, span, values)
        c.machine.vm.issue(c)

    return run


def _atomic(mode: str, name: str, kind: str, d: Decoder) -> Execute:
    width = max(4, atomics.TYPES[kind].itemsize)
    returns = "glc" in d.modifiers or "sc0" in d.modifiers
    data, address = _split_operands(mode, d.operands[returns and mode != "buffer" :])
    source, locate = StoreData(d, data), _locator(d, mode, address, width)
    target = LoadTarget(d, d.operands[0], Shape(width), width // 4) if returns else None

    def run(c: Cohort) -> None:
        values, vm = source.read(c), c.machine.vm
        operands = [values[..., at : at + width] for at in range(0, values.shape[-1], width)]
        segments = locate(c)
        for segment in segments:
            if segment.space is AddressSpace.SCRATCH or segment.width != width:
                raise UnsupportedInstruction(
                    c.instruction, "an atomic on scratch or partly in range"
                )
            _refuse_taint(c, source, segment)
            lanes = segment.active if mode == "flat" else None
            if segment.space is AddressSpace.LDS:
                access = _lds_access(c, segment, ds.atomic_kind(name))
                old = ds.update(c, access, name, kind, operands)
                ds.issue(
                    c, [access], target, target.delivery(c, old, None, lanes) if target else None
                )
                continue
            spans = list(
                c.machine.memory.writable_spans(
                    c, segment.addresses, segment.active, width, AccessKind.ATOMIC
                )
            )
            for span in spans:
                c.machine.global_races.record(c, span, width, ds.atomic_kind(name))
            old = atomics.update(spans, name, kind, operands)
            if target:
                vm.issue(c, target.registers, target.delivery(c, old, None, lanes))
        if not target or all(segment.space is AddressSpace.LDS for segment in segments):
            vm.issue(c)

    return run


def _scalar_locator(d: Decoder) -> Callable[[Cohort], Array]:
    """Returns what gives each wave's address, as a column."""
    d.moves_data, d.counters = True, ("lgkmcnt(0)",)
    base, index = d.bits(d.operands[1], "u64", steer=True), d.bits(d.operands[2], steer=True)
    index_type = np.uint32 if d.operands[2][0].isalpha() else np.int32
    offset = d.modifiers.get("offset", 0)
    return lambda c: base(c).view(np.int64) + index(c).view(index_type) + offset & ~3


def _scalar_store(d: Decoder) -> Execute:
    """Writes to memory at once, whatever EXEC is. The chip's cache waits for `s_dcache_wb`."""
    source, locate = d.use(d.operands[0]), _scalar_locator(d)
    width, registers = 4 * source.size, bit_set(source)

    def run(c: Cohort) -> None:
        machine = c.machine
        machine.taint.refuse(c, registers, "reaches global memory")
        words = c.s[c.sel, source.first : source.first + source.size]
        values = np.ascontiguousarray(words).view(np.uint8)[:, None]
        for span in machine.memory.writable_spans(c, locate(c), None, width):
            machine.write_global(c, span, values)
        machine.smem.issue(c)

    return run


def _scalar_load(d: Decoder) -> Execute:
    target, locate = d.use(d.operands[0], write=True), _scalar_locator(d)
    width, registers = 4 * target.size, bit_set(target)

    def run(c: Cohort) -> None:
        machine, addresses = c.machine, locate(c)
        if 0 < machine.memory.bytes_left(addresses) < width:
            # The compiler widens scalar loads, which is safe within an aligned block.
            octets = addresses + np.arange(width)
            spare = [[machine.memory.bytes_left(address)] for address in addresses]
            inside = np.arange(width) < np.maximum(spare, width * (addresses % min(width, 16) != 0))
            words = machine.read_global(c, octets, inside, 1)[..., 0].view(np.uint32)
        else:
            words = machine.read_global(c, addresses, None, width)[:, 0].view(np.uint32)

        def deliver(rows: Rows) -> None:
            waves = c.sel if rows is ALL else c.waves[rows]
            c.s[waves, target.first : target.first + target.size] = words[rows]
            if machine.taint.registers & registers:
                for n in range(target.size):
                    machine.taint.set(
                        FIRST_SCALAR + target.first + n, waves, np.zeros(1, np.uint32), None
                    )

        machine.smem.issue(c, registers, deliver)

    return run


_DWORDS = {"dword": Shape(4), **{f"dwordx{n}": Shape(4 * n) for n in (2, 3, 4)}}
_STORES = with_halves(_DWORDS | {"byte": Shape(1), "short": Shape(2)})
_LOADS = _STORES | with_halves(
    {"ubyte": Shape(1), "sbyte": Shape(1, True), "ushort": Shape(2), "sshort": Shape(2, True)}
)
_INTEGER_ATOMICS = {
    **{name: (name, "u") for name in "add sub and or xor inc dec swap cmpswap".split()},  # noqa: SIM905
    **{f"{sign}{name}": (name, kind) for sign, kind in ("si", "uu") for name in ("min", "max")},
}
_ATOMICS = {
    **{verb: (name, f"{sign}32") for verb, (name, sign) in _INTEGER_ATOMICS.items()},
    **{f"{verb}_x2": (name, f"{sign}64") for verb, (name, sign) in _INTEGER_ATOMICS.items()},
    **{f"{name}_f64": (name, "f64") for name in ("add", "min", "max")},
    "add_f32": ("add", "f32"),
    "pk_add_f16": ("add", "f16"),
    "pk_add_bf16": ("add", "bf16"),
}

TABLE: Table = {f"s_load_dword{n}": _scalar_load for n in ("", "x2", "x4", "x8", "x16")}
TABLE |= {f"s_store_dword{n}": _scalar_store for n in ("", "x2", "x4")}
TABLE |= {f"global_load_lds_{n}": partial(_load_to_lds, "global", s) for n, s in _LOADS.items()}
for _mode in MODES:
    TABLE |= {f"{_mode}_load_{n}": partial(_load, _mode, s) for n, s in _LOADS.items()}
    TABLE |= {f"{_mode}_store_{n}": partial(_store, _mode, s) for n, s in _STORES.items()}
    TABLE |= {f"{_mode}_atomic_{n}": partial(_atomic, _mode, *how) for n, how in _ATOMICS.items()}

"""Finds a compiled kernel's buffers, from its plan or else from TileLang's inference."""

from __future__ import annotations

import json
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import prod
from typing import Any

import numpy as np
import tilelang
from tilelang.layout import Layout
from tilelang.transform.pass_config import normalize_pass_configs
from tvm import IRModule, tirx
from tvm.ir.instrument import pass_instrument

from tilelang_mfma import sim
from tilelang_mfma.arch import BANK_BYTES, Arch, get_arch, modelled_units
from tilelang_mfma.device import ir
from tilelang_mfma.device.ir import is_fragment, is_shared
from tilelang_mfma.layout.distribution import Axis, Digit, Distribution
from tilelang_mfma.layout.moves import Pattern
from tilelang_mfma.layout.swizzle import TileLayout
from tilelang_mfma.layout.tiles import TileUse
from tilelang_mfma.plan.fills import FillPattern
from tilelang_mfma.program.kernel import LAYOUTS
from tilelang_mfma.program.launch import ROOT
from tilelang_mfma.runtime import Executable, executable_of
from tilelang_mfma.runtime.adapter import compiled_like, settings_of
from tilelang_mfma.runtime.executable import dynamic_lds_base
from tilelang_mfma.seams.backend import enabled_chip
from tilelang_mfma.sim.banks import serve
from tilelang_mfma.tools.layouts import layout_view
from tilelang_mfma.tools.outline import Outline, outlines
from tilelang_mfma.tools.samples import first_workgroups
from tilelang_mfma.tools.views import AXES, Holders, LdsMap, Service, View, default_axes, times

Record = Mapping[str, Any]

_NO_PLAN: Record = {"gemms": [], "loops": [], "conversions": [], "fragments": [], "tiles": []}
_APPLIES_LAYOUTS = "tl.LowerTileOp"
_log = logging.getLogger("tilelang_mfma")


class Compiled:
    """What `tilelang.compile` returns, as one `CompiledKernel` for each `T.Kernel` in it."""

    def __init__(
        self, kernel: Any, compute_units: int | None = None, is_users: bool = True
    ) -> None:
        """An operator's kernel is not the user's to change."""
        if not isinstance(kernel, tilelang.JITKernel):
            raise TypeError(
                f"a {type(kernel).__name__} is not a compiled kernel: pass what tilelang.compile "
                "returns, or what the .compile(...) of a @tilelang.jit function does"
            )
        self._kernel, self.function, self.is_users = kernel, kernel.prim_func, is_users
        executable = executable_of(kernel)
        count = modelled_units(kernel.target.attrs) if compute_units is None else compute_units
        self.arch: Arch = get_arch(executable.build.arch).with_compute_units(count)
        self.executable = executable.with_compute_units(count)
        host = self.executable.lowered.host.script()
        symbols = sorted(self.executable.lowered.kernels, key=lambda s: host.find(f'"{s}"'))
        self.kernels = [CompiledKernel(self, index, symbol) for index, symbol in enumerate(symbols)]
        self.outlines = outlines(kernel.prim_func, len(symbols))

    @cached_property
    def runs(self) -> Mapping[str, sim.Run]:
        """A traced workgroup of each kernel that has one, by symbol. A report sets its own."""
        return first_workgroups(self.executable)

    @property
    def settings(self) -> Mapping[str, Any]:
        return settings_of(self._kernel)

    def changed(self, function: tirx.PrimFunc, **pass_configs: Any) -> Executable | None:
        """Compiles a variant of the function. Gives None if that fails, or we are disabled."""
        if enabled_chip() is None:
            return None
        try:
            return compiled_like(self._kernel, function, pass_configs, self.arch.compute_units)
        except Exception as error:  # The user's own kernel compiled, and is still worth a report.
            _log.debug("tilelang-mfma: a variant does not compile: %s", error, exc_info=True)
            return None

    def buffer(self, name: str) -> View:
        """Finds a buffer by name: in the plans first, as asking TileLang means lowering again."""
        if name not in (views := _by_name(v for k in self.kernels for v in k.planned)):
            views = self.buffers()
        if name not in views:
            raise ValueError(
                f"{self.executable.signature.name} has no fragment or shared buffer named "
                f"{name!r}: " + (f"use one of {', '.join(views)}" if views else "it has none")
            )
        return views[name]

    def buffers(self) -> dict[str, View]:
        planned = [view for kernel in self.kernels for view in kernel.planned]
        return _by_name([*planned, *(view for kernel in self.kernels for view in kernel.inferred)])

    @cached_property
    def roots(self) -> list[tirx.SBlock]:
        """Finds each kernel's outermost block, once TileLang has inferred its layouts."""
        if enabled_chip() is None:
            raise ValueError(
                "the layouts that TileLang chose are found by lowering the kernel again: call "
                "tilelang_mfma.enable() first"
            )
        kernel = self._kernel
        seen: list[tirx.Stmt] = []

        @pass_instrument
        class Watcher:
            def run_before_pass(self, mod: IRModule, info: Any) -> None:
                if info.name == _APPLIES_LAYOUTS:
                    seen.extend(function.body for function in mod.functions.values())

        config = normalize_pass_configs(kernel.pass_configs)
        context = tilelang.transform.PassContext(
            opt_level=3, config=config, instruments=[Watcher()]
        )
        with warnings.catch_warnings(), context, kernel.backend_context.target:
            warnings.simplefilter("ignore")
            kernel.backend_context.lower(IRModule({"main": kernel.prim_func}))
        return [b for body in seen for b in ir.nodes(body, tirx.SBlock) if b.name_hint == ROOT]


def _by_name(views: Iterable[View]) -> dict[str, View]:
    """Indexes the views by name. The second of one name becomes `name#2`."""
    named, bearers = {}, Counter[str]()
    for view in views:
        bearers[view.name] += 1
        name = view.name + f"#{bearers[view.name]}" * (bearers[view.name] > 1)
        named[name] = replace(view, name=name)
    return named


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    """One `T.Kernel` of a compiled function."""

    whole: Compiled
    index: int
    symbol: str

    @cached_property
    def plan(self) -> Record:
        text = self.whole.executable.lowered.kernels[self.symbol].plan
        return json.loads(text) if text else _NO_PLAN

    @property
    def outline(self) -> Outline:
        return self.whole.outlines[self.index]

    @property
    def planned(self) -> list[View]:
        return [*self._tiles, *self._fragments]

    @cached_property
    def inferred(self) -> list[View]:
        """Lists the buffers of a kernel that TileLang lowered."""
        if self.plan is not _NO_PLAN:
            return []
        root = self.whole.roots[self.index]
        blocks = ir.nodes(root, tirx.SBlock)
        layouts = {
            getattr(key, "data", key): layout
            for block in blocks
            for key, layout in block.annotations.get(LAYOUTS, {}).items()
        }
        views = []
        for buffer in (buffer for block in blocks for buffer in block.alloc_buffers):
            layout, shape = layouts.get(buffer.data), list(buffer.shape)
            if (
                layout is None
                and is_shared(buffer)
                and all(isinstance(n, tirx.IntImm) for n in shape)
            ):
                layout = Layout(list(shape), lambda *at: list(at))
            if layout is not None and (is_shared(buffer) or is_fragment(buffer)):
                name, dtype = buffer.name, str(buffer.dtype)
                view = layout_view(name, layout, dtype, self.whole.arch, self._base(name))
                views.append(self._watched(view, view.memory) if view.memory else view)
        return views

    def operands(self, gemm: Record) -> list[View]:
        """Shows which lanes take each element of a GEMM's operands, from which bank; then C."""
        views = []
        for operand in gemm["operands"]:
            segments = [Holders.of(_distribution(s), gemm["team"]) for s in operand["segments"]]
            before = np.cumsum([0, *(each.register.max() + 1 for each in segments)])
            along = 1 + operand["k_dim"]
            holders = Holders(
                np.concatenate([each.thread for each in segments], along),
                np.concatenate(
                    [s.register + n for s, n in zip(segments, before, strict=False)], along
                ),
            )
            shape, memory = holders.thread.shape[1:], None
            if operand["tile"] is not None and (tile := self._tiles[operand["tile"]].memory):
                starts = operand["corner"]
                at = np.ix_(*(start + np.arange(n) for start, n in zip(starts, shape, strict=True)))
                memory = replace(tile, offsets=tile.offsets[at], whole=tile)
            name = f"{operand['role']} ({operand['name']})"
            views.append(View(name, shape, None, _axes(operand), holders, memory))
        c = Holders.of(_distribution(gemm["c"]), gemm["team"])
        return [*views, View(f"C ({gemm['c']['name']})", c.thread.shape[1:], None, AXES["C"], c)]

    @cached_property
    def _fragments(self) -> list[View]:
        return [
            View(
                record["name"],
                tuple(record["shape"]),
                record["dtype"],
                self._axes_of("fragment", index, len(record["shape"])),
                Holders.of(_distribution(record), record["team"]),
            )
            for index, record in enumerate(self.plan["fragments"])
        ]

    @cached_property
    def _tiles(self) -> list[View]:
        views = []
        for index, record in enumerate(self.plan["tiles"]):
            *stack, rows, columns = record["shape"]
            if "offsets" in record:
                offsets = np.reshape(record["offsets"], (rows, columns))
            else:
                layout = TileLayout((rows, columns), record["size"], **record.get("layout", {}))
                offsets = layout.offset(*np.indices((rows, columns)))
            name, uses = record["name"], tuple(map(_use, record["uses"]))
            memory = LdsMap(offsets, 8 * record["size"], self.whole.arch, self._base(name), uses)
            view = View(name, (rows, columns), record["dtype"], self._axes_of("tile", index, 2))
            if prod(stack) > 1:
                view = view.noting(f"This is the first of {times(stack)} such tiles.")
            views.append(self._watched(view, memory, prod(stack)))
        return views

    def _watched(self, view: View, memory: LdsMap, count: int = 1) -> View:
        seen = partial(self._served, view.name, memory, count)
        return replace(view, memory=replace(memory, simulated=seen))

    def _served(self, name: str, memory: LdsMap, count: int) -> list[Service]:
        """Lists the traced workgroup's accesses to a stack of `count` tiles, as if to the first.

        Other data may use the same bytes at other times, so a statement must also name the tile.
        """
        if (run := self.whole.runs.get(self.symbol)) is None:
            return []
        sources, found = self.whole.executable.source_lines(), []
        size = int(memory.dwords.max()) + 1
        start = (dynamic_lds_base(run.kernel.resources.lds_bytes) + memory.base) // BANK_BYTES

        @cache
        def may_touch(source: str) -> bool:
            buffers = self.outline.buffers_at(source)
            return not buffers or any(name in (each.name, each.data.name) for each in buffers)

        for index, addresses, active, width, write in run.lds_accesses:
            if may_touch(sources.get(run.kernel.instructions[index].line, "")):
                phases, dwords, ways = serve(self.whole.arch, addresses, active, width, write)
                inside = (dwords >= start) & (dwords < start + size * count)
                dwords = np.where(inside, (dwords.astype(int) - start) % size, -1)
                if inside.any():
                    found.append(Service(phases.groups, width, write, dwords, ways * inside))
        return found

    def _base(self, name: str) -> int:
        return self.whole.executable.lowered.kernels[self.symbol].lds_offsets.get(name, 0)

    def _axes_of(self, kind: str, index: int, rank: int) -> tuple[str, str]:
        """Names a buffer's axes after the first GEMM that uses it."""
        for gemm in self.plan["gemms"] if rank == 2 else ():
            for operand in (*gemm["operands"], gemm["c"]):
                if operand.get(kind) == index:
                    return _axes(operand)
        return default_axes(rank)


def _axes(operand: Record) -> tuple[str, str]:
    if "role" not in operand:
        return AXES["C"]
    role = operand["role"]
    outer, k = "MN"[role.upper().endswith("B")], "K" if role in AXES else "K / 32"
    return (outer, k) if operand["k_dim"] else (k, outer)


def _distribution(record: Record) -> Distribution:
    axes = tuple(Axis(tuple(Digit(*digit) for digit in axis)) for axis in record["axes"])
    return Distribution(tuple(record["shape"]), axes, record["threads"])


def _use(record: Record) -> TileUse:
    found, fill = _distribution(record), record.get("fill")
    pattern = FillPattern(found, tuple(fill["tile"]), fill["across"]) if fill else Pattern(found)
    return TileUse(pattern, tuple(record["origin"]), record["write"])

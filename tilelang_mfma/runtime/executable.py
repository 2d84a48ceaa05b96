"""A compiled function that runs on the simulator."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tilelang_mfma import sim, toolchain
from tilelang_mfma.arch import ARCHS, Arch, find_arch
from tilelang_mfma.device.assertions import message_on

from . import printing
from .devices import staged
from .grids import check_grid
from .host import KernelCall, run_host
from .lowered import Lowered
from .memories import SANDBOX_DEVICES, InPlace, Memory, Sandbox
from .pointers import with_pointees
from .signature import Signature

_DYNAMIC_LDS = "tirx.use_dyn_shared_memory"
_DYNAMIC_LDS_ALIGNMENT = 1024
_log = logging.getLogger("tilelang_mfma")


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch, with its arguments in place."""

    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_lds: int
    kernel: sim.Kernel = field(repr=False)
    assembly: str = field(repr=False)
    """The whole file, which holds every kernel of the function."""
    plan: str | None = field(repr=False)
    """JSON, or None for a kernel with none of our GEMMs."""
    lds_names: Mapping[str, tuple[int, int]] = field(repr=False)
    """Each buffer's offset and size in bytes."""
    args: tuple[Any, ...] = field(repr=False)
    source_lines: Callable[[], Mapping[int, str]] = field(repr=False, default=dict)
    """`Executable.source_lines`."""

    def run(self, *, show_prints: bool = True, **options: Any) -> sim.Run:
        """Runs the launch on the simulator. It takes the keywords of `sim.launch`."""
        lds: dict[str, Any] = {"dynamic_lds": self.dynamic_lds, "lds_names": self.lds_names}
        kernel, logs = printing.with_log(self.kernel)
        try:
            return sim.launch(kernel, self.grid, self.block, self.args + logs, **lds, **options)
        except sim.SimulationError as error:
            error.locate(self._origin)
            raise
        finally:  # What a kernel printed before a fault is wanted most of all.
            for log in logs if show_prints else ():
                printing.show(log)

    def _origin(self, line: int) -> str:
        message = message_on(self.assembly.split("\n")[line - 1])
        return f"{self.source_lines().get(line, '')} {f'({message})' * bool(message)}".strip()

    def sample(
        self, workgroups: Iterable[int | Sequence[int]] | None = (0,), **options: Any
    ) -> sim.Run:
        """Runs only these workgroups, and traces the first."""
        options = {"trace": True, "progress": False, "show_prints": False, **options}
        return self.run(workgroups=workgroups, **options)


class Executable:
    def __init__(
        self,
        lowered: Lowered,
        signature: Signature,
        build: toolchain.Listing,
        find_lines: Callable[[], Mapping[int, str]] = dict,
        compute_units: int | None = None,
    ) -> None:
        self.lowered = lowered
        self.signature = signature
        self.build = build
        self.last_runs: tuple[sim.Run, ...] = ()
        """One for each launch of the latest call."""
        self._find_lines = functools.cache(find_lines)
        self._compute_units = compute_units

    def with_compute_units(self, count: int | None) -> Executable:
        """Returns the same code, on the product with this many. None keeps this one."""
        if self.arch.with_compute_units(count) is self.arch:
            return self
        return Executable(self.lowered, self.signature, self.build, self._find_lines, count)

    def source_lines(self) -> Mapping[int, str]:
        """Returns the user's `file:line` for each `sim.Instruction.line` that has one.

        The first call compiles the function again. The mapping is empty if that fails.
        """
        return self._find_lines()

    @functools.cached_property
    def arch(self) -> Arch:
        """The chip, in the product for which launches are estimated."""
        if (arch := find_arch(self.build.arch)) is None:
            raise RuntimeError(
                f"{self.signature.name} is compiled for {self.build.arch}, and no such GPU is here:"
                f" the simulator runs only {', '.join(ARCHS)}"
            )
        return arch.with_compute_units(self._compute_units)

    @functools.cached_property
    def program(self) -> sim.Program:
        arch, parsed = self.arch, sim.parse(self.build.assembly).kernels
        return sim.Program(arch, {name: replace(each, arch=arch) for name, each in parsed.items()})

    def launches(self, inputs: Sequence[Any] | None = None, /, **sizes: float) -> list[Launch]:
        """Lists what a call would launch, without running anything.

        With no inputs the tensors hold zeros, and `sizes` names the dynamic sizes and scalars.
        """
        values = self.signature.made_up_inputs(sizes) if inputs is None else inputs
        scope = self.signature.check(values, ("cpu",))
        values = self.signature.overlaps.resolved(values)
        return self._launches(self.signature.with_outputs(values, scope), InPlace())

    def sandboxed_launches(self, inputs: Sequence[Any], noise: bool = False) -> list[Launch]:
        """Lists launches as `launches` does, in a `Sandbox` of their own: they change no tensor."""
        scope, sandbox = self.signature.check(inputs, SANDBOX_DEVICES), Sandbox(noise)
        values = self.signature.overlaps.resolved(inputs, sandbox.snapshot)
        return self._launches(self.signature.with_outputs(values, scope, "meta"), sandbox)

    def __call__(self, *inputs: Any) -> Any:
        scope = self.signature.check(inputs, ("cpu", "cuda"))
        with staged(self.signature.overlaps.resolved(inputs), "cpu") as local:
            values = self.signature.with_outputs(local, scope)
            self.signature.poison_outputs(values)
            launches = self._launches(values, InPlace())
            for launch in launches:
                check_grid(launch.symbol, launch.grid, launch.block[0])
            announce_simulator(self.build.arch)
            self.last_runs = tuple(launch.run() for launch in launches)
        device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), "cpu")
        for index in self.signature.outputs:
            values[index] = values[index].to(device)
        return self.signature.returned(values)

    def _launches(self, values: Sequence[Any], memory: Memory) -> list[Launch]:
        lowered = self.lowered
        calls = run_host(lowered.host, self.signature.parameters, values, lowered.kernels, memory)
        return [launch for call in calls if min((launch := self._launch(call, memory)).grid) > 0]

    def _launch(self, call: KernelCall, memory: Memory) -> Launch:
        function = self.lowered.kernels[call.symbol]
        count = len(function.dtypes)
        sizes = dict(zip(function.launch_tags, call.values[count:], strict=True))
        dynamic_lds = sizes.get(_DYNAMIC_LDS, 0)
        base = dynamic_lds_base(self.build.resources[call.symbol].group_segment_fixed_size)
        ends = [*function.lds_offsets.values(), dynamic_lds]
        args = map(_argument, function.dtypes, call.values)
        return Launch(
            symbol=call.symbol,
            grid=tuple(sizes.get(f"blockIdx.{axis}", 1) for axis in "xyz"),
            block=tuple(sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"),
            dynamic_lds=dynamic_lds,
            kernel=self.program.kernels[call.symbol],
            assembly=self.build.assembly,
            plan=function.plan,
            lds_names={
                name: (
                    base + start,
                    min((end for end in ends if end > start), default=start) - start,
                )
                for name, start in function.lds_offsets.items()
            },
            args=tuple(
                with_pointees(arg, memory) if index in function.pointer_tables else arg
                for index, arg in enumerate(args)
            ),
            source_lines=self._find_lines,
        )


def dynamic_lds_base(static_bytes: int) -> int:
    return -(-static_bytes // _DYNAMIC_LDS_ALIGNMENT) * _DYNAMIC_LDS_ALIGNMENT


def _argument(dtype: str, value: Any) -> Any:
    if dtype == "handle":
        return np.uint64(0) if value is None else value
    return np.dtype(getattr(ml_dtypes, dtype, dtype)).type(value)


_announced = False


def announce_simulator(chip: str) -> None:
    """Says, once in a process, that kernels are not running on a GPU."""
    global _announced
    if not _announced:
        _announced = True
        _log.warning("tilelang-mfma: no %s GPU is in use, so kernels run on the simulator", chip)

"""Checks one kernel at a small size, and estimates its time at a real one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tilelang_mfma
from benchmarks.call_times import call_time
from benchmarks.corpus.calls import Call
from benchmarks.corpus.case import Case
from benchmarks.corpus.results import Figures, Result
from benchmarks.corpus.tensors import PERIOD
from benchmarks.replay.machine_code import MachineCode
from benchmarks.simulations import ALWAYS_SIMULATE, Simulations
from compatibility.isolation import isolated, summary
from tilelang_mfma.arch import get_arch
from tilelang_mfma.runtime import executable_of

_METHOD = 1
"""Raise it when the figures or the check change, so that no remembered one is used."""
_FP8_TOLERANCE = 0.04
"""Rounding to three bits of mantissa costs up to 6% of one value, and about 3% of a norm."""


@dataclass(frozen=True)
class Method:
    check: bool = True
    simulations: Simulations = ALWAYS_SIMULATE
    dump: Path | None = None
    timeout: int = 600


def measure(case: Case, chip: str, compiler: str, method: Method) -> tuple[Result, float]:
    """Gives a kernel's result, and the CPU seconds that it cost.

    The work has a process of its own, so that a crash or a hang is a result too.
    """
    done = isolated(partial(_measure, case, chip, compiler, method), method.timeout)
    return Result(refusal=_brief(done.error)) if done.error else done.value, done.seconds


def _measure(case: Case, chip: str, compiler: str, method: Method) -> Result:
    torch.set_num_threads(1)  # A forked process lacks its parent's threads.
    call = case.call(chip, small=False)
    kernel = _fitting(call, compiler)
    try:
        figures = method.simulations.result(
            lambda: asdict(_figures(kernel, call.arguments)), lambda: _identity(call, kernel)
        )
        result = Result(Figures(**figures))
    except Exception as error:
        result = Result(correct=False, problem=f"at the real size, {_brief(summary(error))}")
    if method.dump:
        _dump(kernel, call, method.dump / chip / case.name / compiler, bool(result.figures))
    if method.check and result.figures:
        problem = _check(case, chip, compiler, method.simulations)
        result = replace(result, correct=not problem, problem=problem)
    return result


def _fitting(call: Call, compiler: str) -> Any:
    """Compiles a call. Stock does not itself refuse a kernel that no compute unit can hold."""
    kernel = call.compile(compiler)
    for launch in executable_of(kernel).sandboxed_launches(call.arguments):
        needed = launch.kernel.resources.lds_bytes + launch.dynamic_lds
        if needed > get_arch(call.chip).lds_bytes:
            raise ValueError(f"it needs {needed} bytes of LDS")
    return kernel


def _figures(kernel: Any, arguments: Sequence[Any]) -> Figures:
    estimate = call_time(kernel, arguments)
    longest = max(estimate.timed, key=lambda each: each.launches * each.time.microseconds)
    time, resources = longest.time, longest.launch.kernel.resources
    return Figures(
        microseconds=round(estimate.microseconds, 3),
        matrix_busy=round(time.work.matrix_cycles / time.work.cycles, 3),
        bound=time.bound,
        registers=resources.vgprs + resources.agprs,
        lds_bytes=resources.lds_bytes + longest.launch.dynamic_lds,
        scratch_bytes=resources.scratch_bytes,
        workgroups_per_cu=time.estimate.workgroups_per_cu,
    )


def _identity(call: Call, kernel: Any) -> Iterator[object]:
    """Yields what decides a simulation. Large tensors of floats repeat, so one period counts."""
    yield _METHOD, call.chip, MachineCode.of(executable_of(kernel)).fingerprint()
    for value in call.arguments:
        if isinstance(value, torch.Tensor):
            yield value.shape, value.stride()
            value = value.detach().flatten()[: PERIOD if value.is_floating_point() else None]
        yield value


def _check(case: Case, chip: str, compiler: str, simulations: Simulations) -> str:
    """Says what is wrong at the small size, if anything. Every launch runs under the sanitizer."""

    def simulate() -> str:
        found, reference = case.run(
            chip, True, lambda call: call.compile(compiler)(*call.arguments)
        )
        return difference(found, reference(), case.tolerance)

    def depends_on() -> Iterator[object]:
        calls, (_, reference) = case.calls(chip, small=True)
        yield from (case.tolerance, *_tensors(reference()))
        for call in calls:
            yield from _identity(call, call.compile(compiler))

    try:
        return simulations.result(simulate, depends_on, passed=lambda problem: not problem)
    except Exception as error:
        return _brief(summary(error))


def _brief(message: str) -> str:
    """Drops the source that TileLang quotes, and the folders of this machine's paths."""
    return re.sub(r"(?<!\S)/\S*/", "", message.partition(" -->")[0])


def _tensors(value: Any) -> Sequence[torch.Tensor]:
    return [each.detach() for each in ([value] if isinstance(value, torch.Tensor) else value)]


def difference(found: Any, expected: Any, tolerance: float) -> str:
    """Says how results differ from the reference's, or nothing if they agree.

    Integers must be equal. The error of floats must be within `tolerance` of the reference's norm,
    and in each element within twice that of its largest.
    """
    for index, (ours, right) in enumerate(zip(_tensors(found), _tensors(expected), strict=True)):
        if ours.shape != right.shape:
            return f"result {index} has the shape {tuple(ours.shape)}, not {tuple(right.shape)}"
        allowed = tolerance if ours.dtype.itemsize > 1 else max(tolerance, _FP8_TOLERANCE)
        allowed *= right.is_floating_point()
        ours, right = ours.double(), right.double()
        error = torch.where(ours == right, 0, (ours - right).abs())
        size = right.nan_to_num(0, 0, 0).abs()
        if wrong := int((~(error <= 2 * allowed * size.max())).sum()):
            return f"{wrong} of {ours.numel()} elements of result {index} differ from torch's"
        if error.norm() > allowed * size.norm():
            return f"result {index} differs from torch's by {error.norm() / size.norm():.1%}"
    return ""


def _dump(kernel: Any, call: Call, stem: Path, runs: bool) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_name("kernel.py").write_text(call.function.script())
    stem.with_suffix(".hip").write_text(kernel.get_kernel_source())
    stem.with_suffix(".s").write_text(executable_of(kernel).build.assembly)
    if runs and stem.name == "ours":
        tilelang_mfma.report(kernel, inputs=call.arguments).save(stem.with_suffix(".txt"))

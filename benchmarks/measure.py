"""Compiles one row with one compiler, judges the code, and checks it at a small size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from triton.testing import do_bench

from benchmarks.aiter import DisassemblyError
from benchmarks.aiter_launch import aiter_launch
from benchmarks.call_times import call_time, operators_for
from benchmarks.launches import Launch, on_gpu
from benchmarks.results import Result, judge
from benchmarks.rows import Row
from benchmarks.search import best_knobs
from benchmarks.simulations import ALWAYS_SIMULATE, Simulations
from benchmarks.tilelang_compiler import compile_tilelang
from compatibility.download import DownloadError
from tilelang_mfma.arch import find_arch, get_arch
from tilelang_mfma.ops.launching import call_of

_JUDGES = [Path(__file__).with_name(f"{name}.py") for name in ("measure", "results", "launches")]


def has_gpu(arch: str) -> bool:
    if not (torch.version.hip and torch.cuda.is_available()):
        return False
    return find_arch(torch.cuda.get_device_properties(0).gcnArchName) == get_arch(arch)


def measure(
    row: Row,
    compiler: str,
    *,
    check: bool = True,
    exhaustive: bool = False,
    simulations: Simulations = ALWAYS_SIMULATE,
) -> Result:
    """Returns the row's figures. `python -m benchmarks.aiter` checks AITER's kernels, not this."""
    if compiler == "aiter":
        return _aiter(row)
    if compiler == "ops":
        return _operator(row)
    attempt = partial(_attempt, row, compiler, simulations=simulations)
    if compiler == "triton":
        best = best_knobs(
            row.triton_knobs(), lambda knobs: _cost(attempt(knobs, with_loop=False)), exhaustive
        )
        result = attempt(best)
    elif compiler == "triton-plain":
        static = True in row.triton_knobs().get("static", ())
        result = attempt({"matrix_instr_nonkdim": 16, "num_stages": 2, "static": static})
    else:
        result = attempt({})
        if compiler == "stock" and "LDS" in result.problem:
            result = attempt({"num_stages": 1})
    if check and result.counted:
        problem = _check(row, compiler, result.config, simulations)
        result = replace(result, correct=not problem, problem=problem)
    return result


def judge_again(row: Row, chosen: Result) -> Result:
    """New figures for a configuration that has been chosen and checked."""
    result = _attempt(row, chosen.compiler, chosen.config)
    return replace(result, correct=chosen.correct, problem=result.problem or chosen.problem)


def _cost(result: Result) -> float:
    """Gives the measured time, or else the estimate."""
    return result.microseconds or result.estimated_microseconds or math.inf


@lru_cache(maxsize=2)
def _arguments(row: Row, small: bool) -> Sequence[Any]:
    torch.manual_seed(0)
    return row.arguments(small)


def _compile(
    row: Row, compiler: str, config: dict[str, Any], small: bool, arguments: Sequence[Any]
) -> Launch:
    if compiler.startswith("triton"):
        launch = row.triton_call(*arguments).compile(row.arch, **config)
    else:
        function = row.prim_func(small, config.get("num_stages", row.num_stages))
        launch = compile_tilelang(function, row.arch, arguments, ours=compiler == "ours")
    if launch.lds_bytes > get_arch(row.arch).lds_bytes:
        raise ValueError(f"it needs {launch.lds_bytes} bytes of LDS")
    return launch


def _attempt(
    row: Row,
    compiler: str,
    config: dict[str, Any],
    with_loop: bool = True,
    simulations: Simulations = ALWAYS_SIMULATE,
) -> Result:
    def simulate() -> dict[str, Any]:
        counted = estimated = None
        if with_loop:
            run = max(map(launch.trace, row.judged_workgroups), key=lambda run: run.instructions)
            counted, estimated = judge(run, row.workgroup_macs, row.whole)
        return asdict(Result(row.name, compiler, config, counted, estimated, (launch.work(),)))

    def depends_on() -> list[object]:
        *inputs, output = arguments
        method = row.judged_workgroups, row.workgroup_macs, row.whole, with_loop
        # The figures cite lines of the assembly, so the lines without code count too.
        blank = [not line.partition(";")[0].strip() for line in launch.assembly.splitlines()]
        code = launch.fingerprint(), blank
        return [row.name, compiler, config, *code, *inputs, output.shape, method, *_JUDGES]

    result = Result(row.name, compiler, config)
    try:
        arguments = _arguments(row, small=False)
        launch = _compile(row, compiler, config, False, arguments)
        result = replace(result, source=launch.source, assembly=launch.assembly)
        figures = Result.from_json(simulations.result(simulate, depends_on))
        result = replace(figures, source=launch.source, assembly=launch.assembly)
        if has_gpu(row.arch):
            result = replace(result, microseconds=_time(launch.on_gpu()))
            if matmul := row.torch_call(*on_gpu(arguments)):
                result = replace(result, torch_microseconds=_time(matmul))
    except Exception as error:  # A compiler's refusal is a result, and the other rows go on.
        return replace(result, problem=_summary(error))
    return result


def _aiter(row: Row) -> Result:
    try:
        call = row.aiter.call()
        launch = aiter_launch(call)
    except (DownloadError, DisassemblyError) as error:  # The other compilers need neither.
        return Result(row.name, "aiter", problem=_summary(error))
    counted, estimated = judge(launch.trace(), call.macs / math.prod(call.grid), row.whole)
    work = (launch.work(),)
    config = {"kernel": Path(call.code_object).stem}
    return Result(row.name, "aiter", config, counted, estimated, work, assembly=launch.assembly)


def _operator(row: Row) -> Result:
    with operators_for(row.arch):
        return Result(row.name, "ops", work=call_time(*call_of(*row.operator())).work)


def _time(call: Callable[[], object]) -> float:
    return 1000 * do_bench(call, return_mode="median")


def _check(
    row: Row, compiler: str, config: dict[str, Any], simulations: Simulations = ALWAYS_SIMULATE
) -> str:
    """Says what is wrong at the small size, if anything. Only the simulator can see a race."""
    *inputs, output = _arguments(row, small=True)
    output = torch.full_like(output, 77)
    expected = row.reference(*inputs).to(output.dtype).double()

    def simulate() -> str:
        launch.simulate(progress=False)
        allowed = row.tolerance * expected.abs().max()
        wrong = int((~((output.double() - expected).abs() <= allowed)).sum())
        return f"{wrong} of {output.numel()} results differ from torch's" if wrong else ""

    def depends_on() -> list[object]:
        return [launch.fingerprint(), *inputs, output, expected, row.tolerance, *_JUDGES]

    try:
        launch = _compile(row, compiler, config, True, [*inputs, output])
        return simulations.result(simulate, depends_on, passed=lambda problem: not problem)
    except Exception as error:
        return _summary(error)


def _summary(error: Exception) -> str:
    message = str(error).partition("-->")[0]  # TileLang goes on to quote the source.
    return f"{type(error).__name__}: {' '.join(message.split())}"[:400]

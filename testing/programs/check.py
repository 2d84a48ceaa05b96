"""Compiles a program, runs it, and says how it went."""

import json
import os
import re
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import tilelang
import torch

from benchmarks.replay.machine_code import MachineCode
from benchmarks.simulations import ALWAYS_SIMULATE
from tilelang_mfma.runtime import executable_of
from tilelang_mfma.sim import SanitizerError
from tilelang_mfma.toolchain import CompileError

from .generator import draw
from .knobs import CannotBeHad, asking
from .program import Program

RIGHT, WRONG, SANITIZER, CRASHED, REFUSED = "right", "wrong", "sanitizer", "crashed", "refused"
DECLINED = "declined"
"""A refusal that the program allows."""
UNSUITED = "unsuited"
"""The schedule or the occupancy that was asked for is refused, with a reason."""
INVALID = "invalid"
"""The program's own fault: TileLang cannot read it, or it has no one result."""


@dataclass
class Outcome:
    verdict: str = RIGHT
    detail: str = ""
    reached: set = field(default_factory=set)
    """Schedules and prefetch routes."""
    seconds: dict = field(default_factory=dict)
    simulated: bool = False

    def __str__(self):
        return f"{self.verdict}: {self.detail}" if self.detail else self.verdict

    @property
    def passed(self):
        return self.verdict in (RIGHT, DECLINED, UNSUITED)

    @property
    def symptom(self):
        """What stays the same while a failing program is shrunk."""
        words = re.findall(r"\b[A-Za-z-]{3,}\b", self.detail)
        return self.verdict, *words[: {WRONG: 0, SANITIZER: 1}.get(self.verdict, 5)]


def check(case, simulations=ALWAYS_SIMULATE, **knobs):
    """Takes a seed, or the source of a program, and any schedule or occupancy to ask it for."""
    outcome, program = Outcome(), None

    def simulate():
        outcome.simulated, arguments = True, program.arguments()
        kernel(*map(_for_torch, arguments.values()))
        return program.difference(arguments)

    def depends_on():
        return [MachineCode.of(executable_of(kernel)).fingerprint(), *program.contents()]

    @contextmanager
    def timed(phase):
        start = _processor_time()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            outcome.seconds[phase] = _processor_time() - start

    try:
        with timed("draw"):
            program = draw(case) if isinstance(case, int) else Program(case)
        with timed("compile"):
            kernel = tilelang.compile(
                asking(program, **knobs), target=program.target, pass_configs=program.pass_configs
            )
        with timed("run"):
            outcome.reached = set(_reached(kernel))
            if program.overlap:  # The call consults the compiler's alias analysis.
                simulations = ALWAYS_SIMULATE
            if difference := simulations.result(simulate, depends_on, lambda wrong: not wrong):
                outcome.verdict, outcome.detail = WRONG, difference
    except CannotBeHad as error:
        outcome.verdict, outcome.detail = UNSUITED, str(error)
    except Exception as error:
        outcome.verdict, outcome.detail = _blame(error, program, phase=list(outcome.seconds)[-1])
    return outcome


def _processor_time():
    """Ours and the C++ compiler's, which a busy machine does not stretch."""
    return sum(os.times()[:4])


def _blame(error, program, phase):
    if isinstance(error, SanitizerError):
        return SANITIZER, str(error.findings[0])
    message = " ".join(str(error).split())[:300]
    refuses = isinstance(error, ValueError) and not isinstance(error, CompileError)
    if phase == "compile" and refuses:
        is_clear = "Check failed" not in str(error)
        return DECLINED if is_clear and "kernel" in program.may_refuse else REFUSED, message
    if phase == "run" and refuses and program.overlap:
        names_both = set(program.overlap[:2]) <= set(re.findall(r"\w+", str(error)))
        return DECLINED if names_both and "call" in program.may_refuse else REFUSED, message
    return INVALID if phase == "draw" else CRASHED, f"{type(error).__name__}: {message}"


def _for_torch(argument):
    """A tensor on the same memory."""
    if not isinstance(argument, np.ndarray):
        return argument
    return torch.from_numpy(argument.view(np.uint8)).view(getattr(torch, argument.dtype.name))


def _reached(kernel):
    for lowered in executable_of(kernel).lowered.kernels.values():
        plan = json.loads(lowered.plan or "{}")
        yield "a GEMM" if plan.get("gemms") else "no GEMM"
        if any(gemm["waves_along_k"] > 1 for gemm in plan.get("gemms", ())):
            yield "waves along K"
        yield from plan.get("concessions", ())
        if plan.get("added_threads"):
            yield "more threads than it asks for"
        for number, loop in enumerate(plan.get("loops", ())):
            if loop.get("schedule"):
                yield f"schedule {loop['schedule']}"
                if sum(gemm["loop"] == number for gemm in plan["gemms"]) > 1:
                    yield f"schedule {loop['schedule']}, for several GEMMs"
            for fill in loop.get("fills", ()):
                if fill.get("route"):
                    depth = re.search(r"\b(one|\d+) (?!registers)[a-z]+", fill.get("reason", ""))
                    yield f"prefetch {fill['route']}" + (f", {depth[0]}" if depth else "")

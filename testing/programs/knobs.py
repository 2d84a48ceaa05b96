"""Asks a drawn program for a schedule or an occupancy, which must not change its result."""

import re

from tilelang.transform import PassContext
from tvm import tirx
from tvm.target import Target

from tilelang_mfma.device import ir
from tilelang_mfma.program.kernel import OCCUPANCY
from tilelang_mfma.program.launch import ROOT
from tilelang_mfma.program.parse import SCHEDULE
from tilelang_mfma.seams.passes import plans_of

_REFUSAL = re.compile(r"cannot have the \S+ schedule|an occupancy of \d+ workgroups")


class CannotBeHad(Exception):
    """The compiler refuses what is asked, for every loop that it is asked of."""


def asking(program, schedule=None, occupancy=None):
    """Gives the program's function, with the schedule on each pipelined loop that can have it."""
    function = program.function
    if occupancy:
        function = ir.rewrite(function, lambda block: _occupying(block, occupancy), "SBlock")
        _plan(function, program)
    if not schedule:
        return function
    loops = [n.loop_var for n in ir.nodes(function.body, tirx.For) if "num_stages" in n.annotations]
    asked, refusal = function, CannotBeHad("no loop is pipelined")
    for variable in loops:
        trial = ir.rewrite(asked, lambda loop, v=variable: _scheduled(loop, v, schedule), "For")
        try:
            _plan(trial, program)
            asked = trial
        except CannotBeHad as error:
            refusal = error
    if asked is function:
        raise refusal
    return asked


def _occupying(block, occupancy):
    notes = {**block.annotations, OCCUPANCY: occupancy}
    return ir.with_block(block, annotations=notes) if block.name_hint == ROOT else None


def _scheduled(loop, variable, schedule):
    notes = {**loop.annotations, SCHEDULE: schedule}
    return ir.with_loop(loop, annotations=notes) if loop.loop_var.same_as(variable) else None


def _plan(function, program):
    target = Target(program.target)
    try:
        with PassContext(opt_level=3, config=program.pass_configs or {}), target:
            plans_of(function, target)
    except ValueError as error:
        if _REFUSAL.search(str(error)):
            raise CannotBeHad(str(error).partition("\n")[0]) from error
        raise

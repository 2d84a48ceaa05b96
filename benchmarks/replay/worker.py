"""Compiles kernels with the tree in the current folder, as requests arrive on a connection.

This script runs against other commits' code, so it may use only names that they have too:
`tilelang_mfma.enable`, `runtime.executable_of`, `benchmarks.hazards.kernels`, and the drawn
programs' `draw` and `Program`. For the same reason it imports its neighbour by a bare name.
"""

# ruff: noqa: E402
from __future__ import annotations

import dataclasses
import gc
import sys
import traceback
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# If an installed copy supplied the code, both sides would always agree.
for package in ("tilelang_mfma", "benchmarks", "examples", "testing.programs"):
    folders = getattr(find_spec(package), "submodule_search_locations", None) or [None]
    if (folder := folders[0]) != str(Path.cwd().joinpath(*package.split("."))):
        sys.exit(f"{package} would be imported from {folder}, which is outside the tree")

import tilelang
from machine_code import MachineCode
from tilelang.engine.callback import register_hip_postproc

import tilelang_mfma
from benchmarks.hazards import kernels
from testing.programs.generator import draw
from testing.programs.program import Program
from tilelang_mfma.runtime import executable_of


def names() -> list[str]:
    return [name for name, _ in kernels()]


def drawn(seed: int) -> tuple[str, str]:
    """Returns the program's chip and source."""
    program = draw(seed)
    return program.chip, program.source


def compiled(name: str, source: str | None) -> dict[str, Any]:
    """Compiles a drawn program's source, or else the tree's own kernel of that name."""
    tilelang_mfma.enable()
    if source is None:
        kernel = dict(kernels())[name]()
    else:
        program = Program(source)
        target = {"kind": "hip", "mcpu": program.chip}
        kernel = tilelang.compile(
            program.function, target=target, pass_configs=program.pass_configs
        )
    return dataclasses.asdict(MachineCode.of(executable_of(kernel)))


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    # A post-processor turns off the cache of lowered kernels, whose key is part of what is under
    # test. The toolchain's cache stays on: it is keyed on the HIP source and the headers.
    register_hip_postproc(lambda code, _: code)
    tilelang_mfma.enable()
    gc.freeze()  # Else each full collection walks all of torch.
    requests = {function.__name__: function for function in (names, drawn, compiled)}
    connection.send("ready")
    while True:
        request, arguments = connection.recv()
        try:
            connection.send((requests[request](*arguments), None))
        except Exception as error:
            kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
            connection.send((None, (kind.__name__, str(error), traceback.format_exc())))


if __name__ == "__main__":
    main()

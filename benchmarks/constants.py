"""Shows what a change to one of the compiler's constants does to the kernels' estimated times.

    python -m benchmarks.constants schedule.orders._MOST_VECTOR_WORK=2 -k attention-8-waves-usual

It compiles each benchmark row, example and operator with and without the change, and simulates
those whose machine code differs. It edits no file and checks no kernel's results. Examples and
operators get zeros for inputs, so a loop whose trip count comes from a tensor does not run.
"""

from __future__ import annotations

import argparse
import ast
import logging
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from inspect import getsource
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import tvm_ffi
from tilelang.engine.callback import register_hip_postproc

import tilelang_mfma
from benchmarks.call_times import call_time
from benchmarks.kernels import Compiled, kernels
from benchmarks.replay.machine_code import MachineCode
from tilelang_mfma.runtime import executable_of

_PACKAGES = ("plan", "schedule", "emit", "tileop")
_ROOT = "tilelang_mfma."


class Change(NamedTuple):
    bindings: Sequence[tuple[ModuleType, str]]
    """The constant's own module, and each that imports it, with its name there."""
    value: Any


def parse_change(text: str) -> Change:
    """Reads `MODULE.NAME=VALUE`, and refuses a change that would not take full effect."""
    if not (match := re.fullmatch(rf"(?:{_ROOT})?((\w+)\.\w+)\.(\w+)=(.+)", text)):
        raise ValueError(f"{text!r} is not MODULE.NAME=VALUE, such as schedule.overlap._CUTS=8")
    path, package, name, literal = match.groups()
    if package not in _PACKAGES:
        raise ValueError(f"{path} is not in {', '.join(_PACKAGES)}: edit its source instead")
    trees = _syntax_trees()
    if _ROOT + path not in trees:
        raise ValueError(f"there is no module {path}: see the files of tilelang_mfma/{package}")
    if name not in (names := _constants(_ROOT + path, trees[_ROOT + path])):
        raise ValueError(f"{path} defines no constant {name}: it has {', '.join(names) or 'none'}")
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        value = None
    if _shape(value) != _shape(old := getattr(sys.modules[_ROOT + path], name)):
        raise ValueError(f"{literal!r} cannot replace {name}: give a value like its own, {old!r}")

    bindings = [(_ROOT + path, name)]
    for source, known_as in bindings:  # It grows, as an importer may be imported from in turn.
        if known_as in _read_on_import(trees[source]):
            raise ValueError(f"{source} reads {name} as it is imported: edit its source instead")
        bindings += [
            (importer, alias.asname or alias.name)
            for importer, tree in trees.items()
            for node in tree.body
            if isinstance(node, ast.ImportFrom) and node.module == source
            for alias in node.names
            if alias.name == known_as
        ]
    return Change([(sys.modules[module], known_as) for module, known_as in bindings], value)


@cache
def _syntax_trees() -> dict[str, ast.Module]:
    """Imports the modules that load on first use too, so that none keeps a changed value."""
    found = pkgutil.walk_packages(tilelang_mfma.__path__, _ROOT)
    names = (each.name for each in found if not each.name.endswith(".__main__"))
    return {name: ast.parse(getsource(import_module(name))) for name in names}


def _constants(module: str, tree: ast.Module) -> list[str]:
    assignments = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    names = (node for each in assignments for node in ast.walk(each) if isinstance(node, ast.Name))
    stored = (node.id for node in names if isinstance(node.ctx, ast.Store))
    return [name for name in stored if _shape(getattr(sys.modules[module], name, None))]


def _shape(value: object) -> str | None:
    """Describes a number or a tuple of them. Anything else gives None."""
    if isinstance(value, tuple):
        shapes = set(map(_shape, value))
        return f"tuple of {min(shapes)}" if len(shapes) == 1 and all(shapes) else None
    return "number" if isinstance(value, int | float) else None


def _read_on_import(node: ast.AST) -> set[str]:
    """Finds the names that are read outside functions' bodies: in defaults or other constants."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.FunctionDef):
        children = [node.args, *node.decorator_list]
    return set().union(*map(_read_on_import, children))


def _clear_caches() -> None:
    """Forgets tilings, layouts, the operators' tiles and their compiled kernels."""
    parts = (*_PACKAGES, "ops", "runtime.tuning")
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"{_ROOT}{part}." for part in parts)):
            for value in list(vars(module).values()):
                if callable(getattr(value, "cache_clear", None)):
                    value.cache_clear()


@contextmanager
def applied(change: Change) -> Iterator[None]:
    """Compiles with the change meanwhile. No cache brings a result in, or takes one out."""
    with ExitStack() as stack:
        # A post-processor turns off the cache of lowered kernels, which is keyed on our files.
        register_hip_postproc(lambda code, _: code)
        stack.callback(tvm_ffi.remove_global_func, "tilelang_callback_hip_postproc")
        for module, name in change.bindings:
            stack.enter_context(patch.object(module, name, change.value))
        _clear_caches()
        stack.callback(_clear_caches)
        yield


def microseconds(compiled: Compiled) -> float:
    """Estimates the time of all of a call's launches."""
    kernel, arguments = compiled
    inputs = arguments() or executable_of(kernel).signature.made_up_inputs({}, "meta")
    return call_time(kernel, inputs).microseconds


def effect(change: Change, make: Callable[[], Compiled]) -> str | None:
    """Says what the change does to one kernel. None means that its machine code is the same."""
    before = make()
    try:
        with applied(change):
            after = make()
            code = MachineCode.of(executable_of(after[0]))
    except Exception as error:  # Any value can be given, and the other kernels go on.
        return f"fails with the change: {_summary(error)}"
    if code.fingerprint() == MachineCode.of(executable_of(before[0])).fingerprint():
        return None
    try:
        old, new = microseconds(before), microseconds(after)
    except Exception as error:  # An example with dynamic sizes has no inputs to run on.
        return f"differs, but has no estimate: {_summary(error)}"
    return f"estimated {old:.2f} -> {new:.2f} µs ({new / old - 1:+.1%})"


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.constants",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("change", metavar="MODULE.NAME=VALUE", help=f"a constant in {', '.join(_PACKAGES)}")
    add("-k", "--match", default="", metavar="REGEX", help="only the kernels whose names match")
    options = parser.parse_args(argv)
    try:
        pattern, change = re.compile(options.match), parse_change(options.change)
    except re.error as error:
        parser.error(f"{options.match!r} is not a regular expression: {error}")
    except ValueError as error:
        parser.error(str(error))
    if not (chosen := {name: make for name, make in kernels().items() if pattern.search(name)}):
        parser.error(f"no kernel matches {options.match!r}: see benchmarks.hazards --list")

    tilelang_mfma.enable()
    logging.getLogger("tilelang").setLevel(logging.ERROR)
    different = 0
    for name, make in chosen.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A spill shows in the estimate.
            found = effect(change, make)
        print(f"{name}: {found or 'same machine code'}", flush=True)
        different += found is not None
    print(f"{different} of {len(chosen)} kernels differ")
    return 0


if __name__ == "__main__":
    sys.exit(main())

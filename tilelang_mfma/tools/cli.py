"""The `tilelang-mfma` command. Each subcommand imports what it needs, so that help is instant."""

from __future__ import annotations

import argparse
import ast
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tilelang_mfma
from tilelang_mfma.arch import ARCHS

_FAILED, _INTERRUPTED = 1, 130
_LISTING_VERSION = 1
_STAGES = "tir", "program", "plan", "schedule", "thread", "hip", "assembly"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    os.environ.setdefault("TILELANG_PRINT_ON_COMPILATION", "0")
    try:
        status = options.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except (ValueError, TypeError, OSError, ImportError, RuntimeError) as error:
        print(f"tilelang-mfma: {error}", file=sys.stderr)
        return _FAILED


def _instructions(options: argparse.Namespace) -> int:
    from tilelang_mfma.tools.instructions import Filter

    chosen = Filter([ARCHS[name] for name in options.arch or ARCHS], options.dtype, options.words)
    if not list(chosen):
        raise ValueError("no instruction matches: drop a filter")
    if options.json:
        print(json.dumps({"version": _LISTING_VERSION, "instructions": chosen.records()}, indent=1))
        return 0
    rows = chosen.table()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("\nUnder each chip: cycles on a matrix core. A second figure is with no 8-bit operand.")
    return 0


def _plot(options: argparse.Namespace) -> int:
    from tilelang_mfma.tools.plot import plot_layout

    def subject(text: str) -> Any:
        if ":" not in text and not text.endswith(".py"):
            return text
        return _load(text, options)[0]

    what, against = subject(options.what), None
    match options.against:
        case [name] if options.part:
            against = name
        case [other]:
            against = subject(other)
        case [other, name]:
            against = (subject(other), name)
        case [*several]:
            raise ValueError(f"--against takes one or two words, not {len(several)}")
    stem = "_".join(filter(None, (options.what.rpartition(":")[2], options.part)))
    path = options.output or re.sub(r"[^\w-]", "_", stem) + ".png"
    part = {"operand" if isinstance(what, str) else "buffer": options.part}
    shared = ("window", "axes", "title", "dtype", "arch")
    plot_layout(what, path, against=against, **part, **{key: vars(options)[key] for key in shared})
    print(path)
    return 0


def _report(options: argparse.Namespace) -> int:
    kernel, inputs = _load(options.kernel, options, options.inputs)
    found = tilelang_mfma.report(
        kernel,
        inputs,
        sizes=dict(options.size),
        workgroup=options.workgroup,
        compute_units=options.compute_units,
    )
    for path in options.output:
        found.save(path)
    if options.format or not options.output:
        print(getattr(found, options.format or "text")())
    kernels = json.loads(found.json())["kernels"]
    return _FAILED if any(k["sample"] and k["sample"]["faults"] for k in kernels) else 0


def _stages(options: argparse.Namespace) -> int:
    _enable(options)
    from tilelang_mfma.tools.stages.command import print_stages

    print_stages(lambda: _load(options.kernel, options)[0], options.stages or _STAGES[1:4])
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from tilelang_mfma.tools.doctor import bench, examine

    logging.getLogger("tilelang_mfma").setLevel(logging.ERROR)  # It says itself what runs where.
    if options.bench:
        if options.arch or options.words:
            raise ValueError("--bench times the operators on the current GPU: drop the filters")
        return 0 if bench(options.size, options.json) else _FAILED
    if options.json:
        raise ValueError("--json is for --bench: give both")
    return 0 if examine([ARCHS[name] for name in options.arch or ()], options.words) else _FAILED


def _enable(options: argparse.Namespace) -> None:
    """Runs before any import of TileLang, as it says so if that is missing."""
    tilelang_mfma.enable(options.arch, compute_units=options.compute_units)


def _load(spec: str, options: argparse.Namespace, inputs: str | None = None) -> tuple[Any, Any]:
    _enable(options)
    from tilelang_mfma.tools.loading import load

    asked = {"mcpu": options.arch, "compute_units": options.compute_units}
    target = {field: value for field, value in asked.items() if value is not None}
    return load(spec, dict(options.arg), target, inputs)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _size(text: str) -> tuple[str, float]:
    name, value = _assignment(text)
    if not isinstance(value, int | float):
        raise argparse.ArgumentTypeError(f"{text!r} does not give a number")
    return name, value


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _stage(text: str) -> str:
    if text not in _STAGES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_STAGES)}")
    return text


def _window(text: str) -> tuple[slice, slice]:
    if (match := re.fullmatch(r"(\d*):(\d*),(\d*):(\d*)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not ROW:ROW,COLUMN:COLUMN, as 0:16,32:64 is")
    ends = [int(end) if end else None for end in match.groups()]
    return slice(*ends[:2]), slice(*ends[2:])


def _workgroup(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(,\d+){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not X, X,Y or X,Y,Z")
    return tuple(map(int, text.split(",")))


def _ending_in(*endings: str) -> Callable[[str], str]:
    """Checks an output's name before anything is compiled."""

    def check(text: str) -> str:
        if Path(text).suffix.lower() not in endings:
            raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(endings)}")
        if not Path(text).parent.is_dir():
            raise argparse.ArgumentTypeError(f"there is no folder {str(Path(text).parent)!r}")
        return text

    return check


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("tilelang-mfma"))
        parser.exit()


class _Command(argparse.ArgumentParser):
    """Takes positional arguments after options too, which argparse does only on request."""

    _is_parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._is_parsing:
            return super().parse_known_args(args, namespace)
        self._is_parsing = True
        return self.parse_known_intermixed_args(args, namespace)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilelang-mfma",
        description="Look at AMD's MFMA instructions, and at TileLang kernels that use them.",
        epilog="Exit status: 0 for success, 1 for an error or a fault found, 2 for wrong usage.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        title="commands", required=True, metavar="COMMAND", parser_class=_Command
    )

    def command(run: Callable[[Any], int], summary: str, example: str) -> Callable[..., Any]:
        name = run.__name__.strip("_")
        sentence = f"{summary[0].upper()}{summary[1:]}."
        epilog = f"example: tilelang-mfma {name} {example}"
        added = commands.add_parser(name, help=summary, description=sentence, epilog=epilog)
        added.set_defaults(run=run)
        return added.add_argument

    def add_filters(add: Callable[..., Any], default: str) -> None:
        add("words", nargs="*", metavar="WORD", help="only instructions with this in their name")
        add("--arch", action="append", choices=ARCHS, help=f"may be repeated (default: {default})")

    def add_loading(add: Callable[..., Any]) -> None:
        add("--arch", choices=ARCHS, help="the chip (default: the local GPU's, or gfx942)")
        add(
            "--compute-units",
            type=_count,
            metavar="N",
            help="how many the chip has (default: the local GPU's, or its usual product's)",
        )
        add("--arg", type=_assignment, help="an argument, where NAME is a function", **assignments)

    assignments = {"action": "append", "default": [], "metavar": "KEY=VALUE"}
    kernel = {
        "metavar": "FILE.py:NAME",
        "help": "a T.prim_func, a kernel, or a function that gives one",
    }

    add = command(_instructions, "list the MFMA instructions", "16x16 --arch gfx942 --dtype fp8")
    add_filters(add, "all")
    add("--dtype", help="only those that multiply this type, such as f16, fp8 or float8_e5m2")
    add("--json", action="store_true", help="print JSON")

    add = command(_plot, "draw a layout", "f32_16x16x16_f16 A -o a.svg")
    add("what", metavar="WHAT", help="an instruction, or FILE.py:NAME of a kernel or a layout")
    add(
        "part",
        metavar="PART",
        nargs="?",
        help="the instruction's A, B or C, or the kernel's buffer",
    )
    add(
        "-o",
        "--output",
        type=_ending_in(".png", ".svg", ".pdf"),
        metavar="PATH",
        help="a .png, .svg or .pdf file (default: NAME_PART.png)",
    )
    add(
        "--against",
        nargs="+",
        metavar="OTHER",
        help="compare with another PART, WHAT, or WHAT PART",
    )
    add("--window", type=_window, metavar="ROWS,COLUMNS", help="the cells to label, as 0:16,32:64")
    add("--axes", help="two letters that name the rows and the columns, as MK")
    add("--title")
    add("--dtype", help="the elements of a Layout, or of an f8f6f4 operand")
    add_loading(add)

    add = command(
        _report,
        "estimate a kernel's time, and say what to change next",
        "gemm.py:matmul --arg M=4096 -o gemm.html",
    )
    add("kernel", **kernel)
    add(
        "-o",
        "--output",
        action="append",
        default=[],
        type=_ending_in(".txt", ".json", ".html", ".s"),
        metavar="PATH",
        help="a .txt, .json, .html or .s file; may be repeated",
    )
    add(
        "--format",
        choices=("text", "json", "html", "assembly"),
        help="what to print (default: text, unless -o is given)",
    )
    add("--size", type=_size, help="a dynamic size or a scalar", **assignments)
    add(
        "--inputs",
        metavar="NAME",
        help="the file's list of arguments to run on, or a function that returns it",
    )
    add(
        "--workgroup",
        type=_workgroup,
        metavar="X,Y,Z",
        help="the one to count (default: a typical one)",
    )
    add_loading(add)

    add = command(_stages, "print what the compiler makes of a kernel", "gemm.py:matmul plan")
    add("kernel", **kernel)
    listed = f"{', '.join(_STAGES)} (default: {', '.join(_STAGES[1:4])})"
    add("stages", nargs="*", type=_stage, metavar="STAGE", help=listed)
    add_loading(add)

    add = command(
        _doctor, "check the installation, with a GEMM on each instruction", "f16 --arch gfx950"
    )
    add_filters(add, "the local GPUs', or gfx942")
    add("--bench", action="store_true", help="instead, check and time two operators on the GPU")
    add("--size", type=int, default=4096, help="of the problems that --bench times (default: 4096)")
    add("--json", action="store_true", help="print the results of --bench as JSON")
    return parser

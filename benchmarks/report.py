"""Writes results as Markdown and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from benchmarks.results import FORMAT_VERSION, Result
from benchmarks.targets import Table, misses, speedup, verdicts

_NONE = "–"


def as_json(table: Table) -> str:
    results = [
        {key: value for key, value in asdict(result).items() if key not in ("source", "assembly")}
        for by_compiler in table.values()
        for result in by_compiler.values()
    ]
    judged = [asdict(verdict) for verdict in verdicts(table)]
    document = {"version": FORMAT_VERSION, "results": results, "verdicts": judged}
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def as_markdown(table: Table) -> str:
    compilers = list(next(iter(table.values())))
    order = f"Each cell gives {' / '.join(compilers)}."
    sections = [
        ("Targets", "", _targets(table)),
        (
            "Counted from the machine code",
            "For one wave and 2¹⁸ multiply-adds of the main loop. In flight is the fewest MFMA "
            f"cycles between a global load and its wait. {order}",
            _counted(table),
        ),
        (
            "Estimated by the cycle model",
            f"Not measured. Loop cycles are a SIMD's, for 2¹⁸ multiply-adds. {order}",
            _estimated(table),
        ),
        ("Measured on this GPU", order, _measured(table)),
        ("Refused or wrong", "", _problems(table)),
    ]
    return "\n".join(
        "\n\n".join(filter(None, (f"## {title}", text, "\n".join(lines)))) + "\n"
        for title, text, lines in sections
        if lines
    )


def _grid(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    body = [line(row) for row in rows]
    return [line(header), "|---" * len(header) + "|", *body] if body else []


def _cell(results: Mapping[str, Result], path: str, form: str = "") -> str:
    """One figure of every compiler, such as `counted.valu`."""

    def figure(value: object) -> str:
        for name in path.split("."):
            value = getattr(value, name, None)
        if value is None:
            return _NONE
        return format(value, form) if form else f"{round(value, 1):g}"

    return " / ".join(map(figure, results.values()))


def _targets(table: Table) -> list[str]:
    rows = ((v.target, v.basis, "met" if v.met else "MISSED", v.detail) for v in verdicts(table))
    return _grid(("Target", "Basis", "Verdict", "Result"), rows)


def _counted(table: Table) -> list[str]:
    columns = {
        "MFMA cycles": "mfma_cycles",
        "LDS": "lds",
        "VALU": "valu",
        "In flight": "least_in_flight",
        "Conflict cycles": "conflict_cycles",
        "Scratch bytes": "scratch_bytes",
    }
    rows = (
        (
            row.name,
            *(_cell(results, f"counted.{name}") for name in columns.values()),
            ", ".join(misses("counted", row, results) + misses("simulated", row, results)),
        )
        for row, results in table.items()
    )
    return _grid(("Row", *columns, "We miss"), rows)


def _estimated(table: Table) -> list[str]:
    def gains(results: Mapping[str, Result]) -> Iterator[str]:
        for rival in ("triton", "stock"):
            yield f"{ratio:.2f}×" if (ratio := speedup(results, rival)) else _NONE

    rows = (
        (
            row.name,
            _cell(results, "estimated.loop_cycles", ".0f"),
            _cell(results, "estimated.mfma_busy", ".1%"),
            *gains(results),
            "; ".join(f"{name}: {describe(r.config)}" for name, r in results.items() if r.config),
            ", ".join(misses("estimated", row, results)),
        )
        for row, results in table.items()
    )
    header = ("Row", "Loop cycles", "Busy", "Over Triton", "Over stock", "Chosen", "We miss")
    return _grid(header, rows)


def _measured(table: Table) -> list[str]:
    def matmul(results: Mapping[str, Result]) -> str:
        times = [r.torch_microseconds for r in results.values() if r.torch_microseconds]
        return f"{min(times):.1f}" if times else _NONE

    rows = (
        (row.name, _cell(results, "microseconds", ".1f"), matmul(results))
        for row, results in table.items()
        if any(result.microseconds for result in results.values())
    )
    return _grid(("Row", "Microseconds", "torch.matmul"), rows)


def _problems(table: Table) -> list[str]:
    results = (result for by_compiler in table.values() for result in by_compiler.values())
    rows = ((r.row, r.compiler, r.problem) for r in results if r.problem)
    return _grid(("Row", "Compiler", "Problem"), rows)


def describe(config: Mapping[str, object]) -> str:
    short = {"matrix_instr_nonkdim": "mfma", "num_stages": "stages"}
    return " ".join(f"{short.get(key, key.lower())}={value}" for key, value in config.items())

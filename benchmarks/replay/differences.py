"""Says how one kernel differs between the two sides."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.replay.machine_code import MachineCode
from benchmarks.replay.sides import Failure
from benchmarks.replay.trees import ReplayError

Outcome = MachineCode | Failure | None
"""None means that the side has no kernel of that name."""


@dataclass(frozen=True)
class Difference:
    summary: str
    diff: str = ""


def compare(before: Outcome, after: Outcome, stem: Path) -> Difference | None:
    """Writes both sides and their diff beside `stem`, if they differ.

    Two failures are the same if their types are: a message is not machine code.
    """
    if before is None or after is None:
        return Difference(f"exists only {'after' if before is None else 'before'}")
    if before == after:
        return None
    if isinstance(before, Failure) and isinstance(after, Failure) and before.kind == after.kind:
        return None
    old, new = _lines(before), _lines(after)
    if old == new:
        return None
    diff = _write_diff(old, new, stem)
    sides = {"before": before, "after": after}
    failures = [f"fails {side}: {it}" for side, it in sides.items() if isinstance(it, Failure)]
    return Difference("; ".join(failures)) if failures else Difference(_changes(old, new), diff)


def _lines(outcome: MachineCode | Failure) -> list[str]:
    if isinstance(outcome, Failure):
        return [str(outcome), *outcome.details.splitlines()]
    return outcome.canonical()


def _write_diff(old: list[str], new: list[str], stem: Path) -> str:
    """Uses git, as `difflib` takes minutes on long, repetitive code."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    files = {f"{stem.name}.before": old, f"{stem.name}.after": new}
    for name, lines in files.items():
        stem.with_name(name).write_text("\n".join(lines) + "\n")
    command = ["git", "diff", "--no-index", "--no-color", "--no-ext-diff", "--", *files]
    done = subprocess.run(command, cwd=stem.parent, capture_output=True, text=True)
    if not done.stdout:
        raise ReplayError(f"git diff failed: {done.stderr.strip()}")
    stem.with_name(f"{stem.name}.diff").write_text(done.stdout)
    return done.stdout[done.stdout.index("\n@@") + 1 :]


def _changes(old: list[str], new: list[str]) -> str:
    before, after = _resources(old), _resources(new)
    return ", ".join(
        f"{name} {before[name]}" + (f" → {after[name]}" if after[name] != before[name] else "")
        for name in before
        if set(before[name] + after[name]) - {"0", "/"}
    )


def _resources(lines: list[str]) -> dict[str, str]:
    """Gives each figure for every kernel of the function, with slashes between."""
    text = "\n".join(lines)

    def metadata(key: str) -> str:
        return "/".join(re.findall(rf"\.{key}: (\d+)", text))

    dynamic = set(re.findall(r"^(\w+) takes .*use_dyn_shared_memory$", text, re.MULTILINE))
    launches = re.findall(r"call_packed\('(symbol\d+)', .*, (.*)\)$", text, re.MULTILINE)
    code = lines[: lines.index(".amdgpu_metadata")]
    return {
        "instructions": str(sum(line[0] != "." and line[-1] != ":" for line in code)),
        "registers": metadata("vgpr_count"),
        "AGPRs": metadata("agpr_count"),
        "SGPRs": metadata("sgpr_count"),
        "scratch": metadata("private_segment_fixed_size"),
        "static LDS": metadata("group_segment_fixed_size"),
        "LDS": "/".join(
            (last if last.isdigit() else "dynamic") if symbol in dynamic else "0"
            for symbol, last in launches
        ),
    }

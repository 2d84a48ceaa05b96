"""Sets the estimated time of attention's backward pass against AMD's measurements of AITER.

python -m benchmarks.attention_backward FILE [--deterministic]

The measured kernels are those that sum dQ in float32, as ours do.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

from benchmarks.call_times import call_time, operators_for
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.ops.launching import call_of
from tilelang_mfma.ops.variants import FAR
from tilelang_mfma.sim.timing import price

_SHAPE = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "causal")


class Row(NamedTuple):
    arch: str
    problem: tuple[int, int, int, int, int, int, int]
    measured_us: float


def backward_inputs(
    batch: int,
    heads: int,
    kv_heads: int,
    queries: int,
    keys: int,
    size: int,
    causal: int,
    deterministic: bool = True,
) -> tuple[Any, ...]:
    """Makes the arguments of `torch.ops.tilelang_mfma.attention_backward`, without their values."""
    q, k = (
        torch.empty(batch, *shape, size, dtype=torch.bfloat16).transpose(1, 2)
        for shape in [(queries, heads), (keys, kv_heads)]
    )
    lse, reach = torch.empty(batch, heads, queries), (FAR, 0 if causal else FAR, False)
    return q, k, k, *[None] * 4, q, lse, q, lse, None, size, *reach, None, deterministic, False


def _rows(table: Path) -> Iterator[Row]:
    with table.open(encoding="utf-8-sig", newline="") as file:
        for cells in csv.DictReader(file):
            batch, heads, kv_heads, queries, keys, size, causal = (int(cells[c]) for c in _SHAPE)
            problem = batch, heads, kv_heads, queries, keys, size, causal
            flops = 10 * batch * heads * queries * keys * size / (1 + causal)
            for name, arch in ARCHS.items():
                if tflops := cells.get(f"backward_a32_{arch.product.lower()}"):
                    yield Row(name, problem, flops / float(tflops) / 1e6)


def _estimate(row: Row, deterministic: bool) -> dict[str, Any]:
    inputs = backward_inputs(*row.problem, deterministic=deterministic)
    with operators_for(row.arch):
        estimate = call_time(*call_of(torch.ops.tilelang_mfma.attention_backward, inputs))
    return {
        **row._asdict(),
        "estimated_us": estimate.microseconds,
        "launches_us": [round(price(work)) for work in estimate.work],
        "has_atomics": any(work.atomic_bytes for work in estimate.work),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=12, help="the size of the sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest", type=float, default=float("inf"), help="in measured µs")
    parser.add_argument("--deterministic", action="store_true")
    options = parser.parse_args()
    rows = [row for row in _rows(options.table) if row.measured_us <= options.longest]

    ratios = defaultdict[str, list[float]](list)
    for row in random.Random(options.seed).sample(rows, min(options.rows, len(rows))):
        print(json.dumps(result := _estimate(row, options.deterministic)), flush=True)
        for group in ("all", row.arch, "causal" if row.problem[-1] else "unmasked"):
            ratios[group].append(result["estimated_us"] / row.measured_us)
    print("Our estimate over AITER's measurement, as a geometric mean:")
    for group, found in sorted(ratios.items()):
        print(f"  {group:16} {geometric_mean(found):.3f}  ({len(found)} rows)")


if __name__ == "__main__":
    main()

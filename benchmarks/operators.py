"""Sets the estimated times of `tilelang_mfma.ops` against the times that AMD measured of AITER.

python -m benchmarks.operators bf16 FILE        M, N, K and us, on gfx950
python -m benchmarks.operators fp4              The tables in AITER's wheel
python -m benchmarks.operators fp8
python -m benchmarks.operators backward FILE    Attention's TFLOPS
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from benchmarks.aiter import wheel
from benchmarks.call_times import call_time, operators_for
from tilelang_mfma import ops
from tilelang_mfma.arch import ARCHS
from tilelang_mfma.layout.distribution import ceil_div
from tilelang_mfma.ops.launching import Call, call_of
from tilelang_mfma.ops.weights import VERSION

Cells = Mapping[str, str]

_IN_THE_WHEEL = {"fp4": "a4w4_blockscale_tuned_gemm.csv", "fp8": "a8w8_blockscale_tuned_gemm.csv"}
_BY_UNITS = {str(arch.compute_units): name for name, arch in ARCHS.items()}
_M_LIMITS = (16, 256, 2048)
_M_RANGES = ("M to 16", "M to 256", "M to 2048", "M above")
_SHAPE = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "causal")


@dataclass(frozen=True)
class Row:
    arch: str
    problem: tuple[int, ...]
    group: str
    measured_us: float
    call: Callable[[], Call]


def _untouched(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """No kernel here takes a time that depends on its numbers."""
    return torch.empty(shape, dtype=dtype)


def _weight(kind: str, n: int, k: int) -> Any:
    """As a loader would leave it, without gigabytes to repack."""
    if kind == "bf16":
        return _untouched(n, k)
    small = ops.load_fp8(torch.zeros(1, 1, dtype=torch.float8_e4m3fn), torch.ones(1, 1))

    def blocks(across: int, width: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return _untouched(1, ceil_div(n, 16), ceil_div(k, across), 16, width, dtype=dtype)

    if kind == "fp4":
        return ops.QuantizedWeight(
            (n, k), 32, (blocks(32, 16), blocks(256, 8), None, None), VERSION
        )
    scales = _untouched(1, ceil_div(k, 128), n, dtype=torch.float32)
    parts = blocks(16, 16, small._parts[0].dtype), scales, None, None
    return ops.QuantizedWeight((n, k), 128, parts, VERSION)


def _linear(kind: str, m: int, n: int, k: int) -> Call:
    return call_of(ops.linear, [_untouched(m, k), _weight(kind, n, k)])


def _gemm_rows(kind: str, cells: Cells) -> Iterator[Row]:
    m, n, k = (int(cells[name]) for name in "MNK")
    if (arch := _BY_UNITS.get(cells.get("cu_num", "256"))) and float(cells["us"]) > 0:
        group = _M_RANGES[bisect_left(_M_LIMITS, m)]
        yield Row(arch, (m, n, k), group, float(cells["us"]), partial(_linear, kind, m, n, k))


def backward_inputs(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, size: int, causal: int
) -> tuple[Any, ...]:
    q, k = (
        _untouched(batch, *s, size).transpose(1, 2) for s in [(queries, heads), (keys, kv_heads)]
    )
    lse, far = _untouched(batch, heads, queries, dtype=torch.float32), queries + keys
    return q, k, k, None, None, q, lse, q, lse, None, size, far, far * (not causal), False


def _backward(*problem: int) -> Call:
    return call_of(torch.ops.tilelang_mfma.attention_backward, backward_inputs(*problem))


def _backward_rows(_: str, cells: Cells) -> Iterator[Row]:
    """Against AITER's kernels that sum dQ in float32, as ours does."""
    problem = batch, heads, _, queries, keys, size, causal = tuple(int(cells[c]) for c in _SHAPE)
    flops = 10 * batch * heads * queries * keys * size / (1 + causal)
    for name, arch in ARCHS.items():
        if tflops := cells.get(f"backward_a32_{arch.product.lower()}"):
            group = f"{name}{' causal' * causal}"
            yield Row(
                name, problem, group, flops / float(tflops) / 1e6, partial(_backward, *problem)
            )


def _estimate(row: Row) -> dict[str, Any]:
    with operators_for(row.arch):
        start = time.perf_counter()
        kernel, arguments = row.call()
        seconds = time.perf_counter() - start
    estimate = call_time(kernel, arguments)
    return {
        "arch": row.arch,
        "problem": row.problem,
        "kernel": estimate.timed[0].launch.symbol,
        "launches": estimate.launches,
        "measured_us": row.measured_us,
        "estimated_us": estimate.microseconds,
        "compile_s": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["bf16", *_IN_THE_WHEEL, "backward"])
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--rows", type=int, default=100, help="the size of the sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest", type=float, default=float("inf"), help="in measured µs")
    options = parser.parse_args()
    if options.table is None and options.kind not in _IN_THE_WHEEL:
        parser.error(f"{options.kind} needs a table")
    path = options.table or wheel.measured_times(_IN_THE_WHEEL[options.kind])
    read = _backward_rows if options.kind == "backward" else _gemm_rows
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for cells in csv.DictReader(file) for row in read(options.kind, cells)]
    rows = [row for row in rows if row.measured_us <= options.longest]

    ratios = defaultdict[str, list[float]](list)
    for row in random.Random(options.seed).sample(rows, min(options.rows, len(rows))):
        print(json.dumps(result := _estimate(row)), flush=True)
        for group in ("all", row.group):
            ratios[group].append(result["estimated_us"] / row.measured_us)
    print("Our estimate over AITER's measurement, as a geometric mean:")
    for group, found in sorted(ratios.items()):
        print(f"  {group:16} {geometric_mean(found):.3f}  ({len(found)} rows)")


if __name__ == "__main__":
    main()

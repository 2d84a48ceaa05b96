"""Sets the estimated times of `linear` and `moe` against the times that AMD measured of AITER.

python -m benchmarks.operators FILE [--format fp8]

FILE has gfx950's times, in `us`. Its other columns are M, N and K for `linear`, or tokens,
features, intermediate, experts and top_k for `moe`, and a `format` unless that is bf16. Quantising
the activations is in neither time.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.call_times import call_time, operators_for
from tilelang_mfma import ops
from tilelang_mfma.ops.launching import Call, call_of

_M_LIMITS = (16, 256, 2048)
_BANDS = ("to 16", "to 256", "to 2048", "above")
_EXPERTS = ("tokens", "features", "intermediate", "experts", "top_k")


def _untouched(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """No kernel here takes a time that depends on its numbers."""
    return torch.empty(shape, dtype=dtype)


def weight(format: str, *shape: int) -> Any:
    """Makes a weight as a loader would leave it, without gigabytes to repack."""
    if format == "bf16":
        return _untouched(*shape)
    *rows, k = shape
    with torch.device("meta"):
        if format == "mxfp4":
            loaded = ops.load_mxfp4(
                *(_untouched(*rows, k // n, dtype=torch.uint8) for n in (2, 32))
            )
        else:
            blocks = (*rows[:-1], -(-rows[-1] // 128), -(-k // 128))
            scales = _untouched(*((*rows, 1) if format == "fp8" else blocks))
            loaded = ops.load_fp8(_untouched(*shape, dtype=torch.float8_e4m3fn), scales)
    return loaded.to_empty(device="cpu")


def activations(format: str, rows: int, k: int) -> Any:
    """Makes activations as `quantize` would, with no launch."""
    if format == "bf16":
        return _untouched(rows, k)
    with FakeTensorMode():
        fake = ops.quantize(_untouched(rows, k), format)
    numbers, scales = (_untouched(*x.shape, dtype=x.dtype) for x in (fake._numbers, fake._scales))
    return replace(fake, _numbers=numbers, _scales=scales)


def linear_call(format: str, m: int, n: int, k: int) -> Call:
    return call_of(ops.linear, [activations(format, m, k), weight(format, n, k)])


def moe_call(format: str, tokens: int, features: int, inner: int, experts: int, top_k: int) -> Call:
    """Routes each token to experts that are drawn evenly, as AITER's tuner does."""
    gate, down = (weight(format, experts, *s) for s in [(inner, features), (features, inner)])
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
    shares, ids = scores.topk(top_k)
    up = weight(format, experts, inner, features)
    return call_of(ops.moe, [activations(format, tokens, features), gate, up, down, ids, shares])


@dataclass(frozen=True)
class Row:
    format: str
    problem: tuple[int, ...]
    measured_us: float

    @staticmethod
    def of(cells: Mapping[str, str]) -> Row:
        problem = tuple(int(cells[name]) for name in ("MNK" if "M" in cells else _EXPERTS))
        return Row(cells.get("format", "bf16"), problem, float(cells["us"]))

    @property
    def band(self) -> str:
        return _BANDS[bisect_left(_M_LIMITS, self.problem[0])]

    @property
    def is_tuned(self) -> bool:
        """Whether AITER has a kernel of its own for it, and no slow fallback."""
        return self.measured_us > 0 and all(size % 64 == 0 for size in self.problem[1:3])

    def estimate(self) -> dict[str, Any]:
        with operators_for("gfx950"):
            start = time.process_time()
            call = linear_call if len(self.problem) == 3 else moe_call
            kernel, arguments = call(self.format, *self.problem)
            seconds = time.process_time() - start
        timed = call_time(kernel, arguments)
        return {
            "problem": self.problem,
            "launches": [(t.launch.symbol, round(t.time.microseconds, 1)) for t in timed.timed],
            "measured_us": self.measured_us,
            "estimated_us": timed.microseconds,
            "lowering_s": seconds,
        }


def sample(table: Path, format: str, each: int, seed: int) -> list[Row]:
    """Draws so many rows from each band of M."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in map(Row.of, csv.DictReader(file)) if row.format == format]
    bands = ([row for row in rows if row.band == band and row.is_tuned] for band in _BANDS)
    return [row for band in bands for row in random.Random(seed).sample(band, min(each, len(band)))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", type=Path)
    parser.add_argument("--format", choices=["bf16", "fp8", "fp8_block", "mxfp4"], default="bf16")
    parser.add_argument("--rows", type=int, default=10, help="from each band of M")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    ratios = defaultdict[str, list[float]](list)
    for row in sample(options.table, options.format, options.rows, options.seed):
        print(json.dumps(result := row.estimate()), flush=True)
        for band in ("all", row.band):
            ratios[band].append(result["estimated_us"] / row.measured_us)
    print("Our estimate over AITER's measurement, as a geometric mean:")
    for band, found in ratios.items():
        print(f"  {band:8} {geometric_mean(found):.3f}  ({len(found)} rows)")


if __name__ == "__main__":
    main()

"""Seeded random chains of GEMMs, each compared exactly with float64.

`TILELANG_MFMA_DRAWS=0:1000 pytest testing/test_random_kernels.py` runs the long version.
"""

import os
import random
from dataclasses import dataclass

import pytest
import tilelang.language as T
import torch
from gemm_kit import CHIPS, accumulator_of, assert_exact, compiled, integers

from tilelang_mfma.arch import get_arch

pytestmark = [
    pytest.mark.filterwarnings("ignore::tilelang_mfma.toolchain.SpillWarning"),
    pytest.mark.filterwarnings("ignore::tilelang_mfma.tileop.gemm_mfma.WideningWarning"),
]

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
TYPES = ("float16", "float16", "bfloat16", "float32", "float64", "int8", "fp8")
SEEDS = range(*map(int, os.environ.get("TILELANG_MFMA_DRAWS", "0:40").split(":")))


@dataclass(frozen=True)
class Operand:
    rows: int
    columns: int
    dtype: str
    transposed: bool
    shared: bool

    @property
    def shape(self):
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def lds_bytes(self):
        size = self.rows * self.columns * getattr(torch, self.dtype).itemsize
        return -(-size // 16) * 16 * self.shared


@dataclass(frozen=True)
class Link:
    a: Operand
    b: Operand
    policy: int
    k_pack: int
    fed: int | None
    """The side that is the previous result."""
    centred: bool
    """Whether each row's largest element is taken from the previous result first."""


@dataclass(frozen=True)
class Draw:
    chip: str
    threads: int
    stages: int
    iterations: int
    missing: int
    """What the first GEMM's last iteration lacks of a whole tile of K."""
    links: tuple[Link, ...]


def extent(rng):
    kind = rng.random()
    if kind < 0.4:
        return rng.choice((16, 16, 32, 32, 48, 64, 64, 80, 96, 128, 192, 256))
    return rng.randint(1, 256) if kind < 0.55 else round(2 ** rng.uniform(0, 7))


def link(rng, previous):
    kind = rng.choice(TYPES)
    types = [rng.choice(FP8) if kind == "fp8" else kind for _ in "ab"]
    m, n, k = extent(rng), extent(rng), extent(rng)
    transposed = [rng.random() < 0.5 for _ in "ab"]
    shared = [rng.random() < 0.65 for _ in "ab"]
    fed = None
    if previous:
        fed, shape = rng.randrange(2), (previous.a.rows, previous.b.columns)
        shape = shape[::-1] if transposed[fed] else shape
        m, k, n = (m, *shape) if fed else (*shape, n)
        shared[fed] = rng.random() < 0.15
    a = Operand(m, k, types[0], transposed[0], shared[0])
    b = Operand(k, n, types[1], transposed[1], shared[1])
    return Link(a, b, rng.randrange(3), rng.choice((1, 2)), fed, rng.random() < 0.3)


def draw(seed):
    """Draws again until the kernel's own tiles fit the chip's LDS."""
    rng = random.Random(seed)
    while True:
        links = []
        for _ in range(rng.choice((1, 1, 2, 2, 3))):
            links.append(link(rng, links[-1] if links else None))
        chip = rng.choice(CHIPS)
        if sum(one.a.lds_bytes + one.b.lds_bytes for one in links) <= get_arch(chip).lds_bytes:
            threads = rng.choice((64, 96, 128, 192, 256, 256, 256, 320, 384, 512, 512, 1024))
            missing = rng.randrange(links[0].a.columns) * (rng.random() < 0.3)
            return Draw(chip, threads, rng.randint(0, 4), rng.randint(1, 4), missing, tuple(links))


def inputs(case):
    """The first GEMM's operands with all of their K, then one more for each later GEMM."""
    first, *later = case.links
    k = first.a.columns * case.iterations - case.missing
    a = Operand(first.a.rows, k, first.a.dtype, first.a.transposed, False)
    b = Operand(k, first.b.columns, first.b.dtype, first.b.transposed, False)
    unused = Operand(1, 1, "float32", False, False)
    return [a, b, *((one.b, one.a)[one.fed] for one in later), unused, unused][:4]


def allocate(operand):
    return (T.alloc_shared if operand.shared else T.alloc_fragment)(operand.shape, operand.dtype)


def accumulator(one):
    return T.alloc_fragment((one.a.rows, one.b.columns), accumulator_of(one.a.dtype))


def multiply(one, a, b, c, **options):
    policy = T.GemmWarpPolicy(one.policy)
    return T.gemm_v2(
        a, b, c, one.a.transposed, one.b.transposed, policy, k_pack=one.k_pack, **options
    )


@T.macro
def follow(one, previous, tensor, c):
    a, b = allocate(one.a), allocate(one.b)
    fed, other = (b, a) if one.fed else (a, b)
    if one.centred:
        largest = T.alloc_fragment(previous.shape[0], previous.dtype)
        T.reduce_max(previous, largest, dim=1)
        for i, j in T.Parallel(*previous.shape):
            previous[i, j] -= largest[i]
    for i, j in T.Parallel(*previous.shape):
        fed[i, j] = T.cast(T.cast(T.cast(previous[i, j], "int32") % 5 - 2, "float32"), fed.dtype)
    T.copy(tensor, other)
    multiply(one, a, b, c, clear_accum=True)


def chain(case):
    first, last = case.links[0], case.links[-1]
    x0, x1, x2, x3 = inputs(case)
    depth, count = first.a.columns, len(case.links)

    @T.prim_func
    def main(
        X0: T.Tensor(x0.shape, x0.dtype),
        X1: T.Tensor(x1.shape, x1.dtype),
        X2: T.Tensor(x2.shape, x2.dtype),
        X3: T.Tensor(x3.shape, x3.dtype),
        Out: T.Tensor((last.a.rows, last.b.columns), accumulator_of(last.a.dtype)),
    ):
        with T.Kernel(1, threads=case.threads):
            a, b, c0 = allocate(first.a), allocate(first.b), accumulator(first)
            T.clear(c0)
            for k in T.Pipelined(case.iterations, num_stages=case.stages):
                T.copy(X0[k * depth, 0] if first.a.transposed else X0[0, k * depth], a)
                T.copy(X1[0, k * depth] if first.b.transposed else X1[k * depth, 0], b)
                multiply(first, a, b, c0)
            if count == 1:
                T.copy(c0, Out)
            else:
                c1 = accumulator(case.links[1])
                follow(case.links[1], c0, X2, c1)
                if count == 2:
                    T.copy(c1, Out)
                else:
                    c2 = accumulator(last)
                    follow(last, c1, X3, c2)
                    T.copy(c2, Out)

    return main


def reference(case, tensors):
    def matrix(operand, values):
        return values.double().T if operand.transposed else values.double()

    first = case.links[0]
    result = matrix(first.a, tensors[0]) @ matrix(first.b, tensors[1])
    for one, tensor in zip(case.links[1:], tensors[2:], strict=False):
        if one.centred:
            result = result - result.amax(dim=1, keepdim=True)
        a, b = (tensor, result % 5 - 2) if one.fed else (result % 5 - 2, tensor)
        result = matrix(one.a, a) @ matrix(one.b, b)
    return result


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_is_exact(seed):
    case = draw(seed)
    print(case)
    tensors = [integers(x.shape, x.dtype, seed=seed + i) for i, x in enumerate(inputs(case))]
    assert_exact(compiled(chain(case), case.chip)(*tensors), reference(case, tensors))

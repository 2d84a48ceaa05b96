"""Conversions and narrow arithmetic give torch's bits, in few instructions."""

import collections
import re

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import assembly_of, compiled
from tvm import tirx

from tilelang_mfma import toolchain
from tilelang_mfma.arch import ARCHS

THREADS, RUN = 256, 8
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FORMS = ("scalar", "unrolled", "vector")


def elementwise(functions, source, result, count, forms=FORMS, width=4):
    """Y[function, form, t, j] = function(x, j), where x holds the `RUN` values X[t]."""
    runs = count // RUN

    @T.macro
    def compute(function, form, x, Y, row, t):
        y = T.alloc_local((RUN,), result)
        if form == "scalar":
            for j in T.serial(RUN):
                y[j] = function(x, j)
        elif form == "unrolled":
            for j in T.unroll(RUN):
                y[j] = function(x, j)
        else:
            for i in T.unroll(RUN // width):
                for j in T.vectorized(width):
                    y[i * width + j] = function(x, i * width + j)
        for j in T.vectorized(RUN):
            Y[row, t, j] = y[j]

    def compute_all(x, Y, t):
        for row, (function, form) in enumerate((f, form) for f in functions for form in forms):
            compute(function, form, x, Y, row, t)

    @T.prim_func
    def main(
        X: T.Tensor((runs, RUN), source),
        Y: T.Tensor((len(functions) * len(forms), runs, RUN), result),
    ):
        with T.Kernel(runs // THREADS, threads=THREADS) as block:
            t = block * THREADS + T.get_thread_binding()
            x = T.alloc_local((RUN,), source)
            for j in T.vectorized(RUN):
                x[j] = X[t, j]
            compute_all(x, Y, t)

    return main


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def check(chip, x, cases, **options):
    """Each case is a function for the kernel, and the tensor that it must give, bit for bit."""
    x = x.reshape(-1, RUN)
    functions, expected = zip(*cases, strict=True)
    func = elementwise(functions, dtype_name(x), dtype_name(expected[0]), x.numel(), **options)
    kernel = tilelang.compile(func, out_idx=[1], target={"kind": "hip", "mcpu": chip})
    results = kernel(x).reshape(len(cases), -1, x.numel())
    for case, (forms, wanted) in enumerate(zip(results, expected, strict=True)):
        wanted = wanted.flatten()
        for form, got in zip(FORMS, forms, strict=True):
            a, b = got.double(), wanted.double()
            same = (a == b) & (a.signbit() == b.signbit()) | a.isnan() & b.isnan()
            wrong = (~same).nonzero().flatten()[:4]
            assert same.all(), f"case {case}, {form}: at {wrong}, {a[wrong]} for {b[wrong]}"


def cast_to(dtype):
    return lambda x, j: T.cast(x[j], dtype)


def repeated(x):
    """Enough copies of x to fill whole workgroups."""
    step = THREADS * RUN
    return x[torch.arange(-(-len(x) // step) * step) % len(x)]


def hard_floats(kept_bits):
    """Every sign, exponent and leading mantissa bits, with tails on and beside the tie."""
    dropped = 23 - kept_bits
    tie = 1 << (dropped - 1)
    heads = torch.arange(1 << (9 + kept_bits), dtype=torch.int64) << dropped
    tails = torch.tensor([0, 1, tie - 1, tie, tie + 1, 2 * tie - 1])
    return repeated((heads[:, None] | tails).flatten().to(torch.int32).view(torch.float32))


def random_bits(dtype, count=THREADS * RUN):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("chip", ARCHS)
def test_float32_to_bfloat16(chip):
    x = hard_floats(7).reshape(-1, 6)
    x = repeated(x[(torch.arange(len(x)) + 2) % 128 < 4].flatten())  # The ends of each binade.
    check(chip, x, [(cast_to("bfloat16"), x.bfloat16())])


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_bfloat16_rounds_after_each_operation(chip):
    x = torch.cat([random_bits(torch.bfloat16), torch.randn(THREADS * RUN).bfloat16()])
    x = torch.where(x.isnan(), torch.nan, x).reshape(-1, RUN)
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, 0])
    a, b = x[:, :1], x[:, 1:2]
    tenth = torch.tensor(0.1).bfloat16()
    cases = [
        (lambda x, j: (x[j] - x[0]) * x[1] + x[j], (x - a) * b + x),
        (lambda x, j: x[j] / x[0] * T.cast(0.1, "bfloat16"), x / a * tenth),
        (lambda x, j: T.if_then_else(x[j] < x[0], -x[j], x[1]), torch.where(x < a, -x, b)),
        (lambda x, j: T.max(T.abs(x[j]), T.abs(x[0])), torch.fmax(x.abs(), a.abs())),
    ]
    check(chip, x, cases, width=8)


def exact_operations(dtype):
    def wide(x):
        return T.cast(x, "float32")

    return [
        lambda x, j: T.min(T.max(x[j], x[0]), x[1]),
        lambda x, j: T.cast(T.max(T.abs(wide(x[j])), 0), dtype),
        lambda x, j: T.cast(T.if_then_else(x[j] < x[0], wide(x[j]), wide(x[1])), dtype),
        lambda x, j: T.cast(wide(x[j]), dtype),
    ]


@pytest.mark.parametrize(
    ("chip", "name"),
    [("gfx942", "bfloat16"), ("gfx942", FLOAT8[1]), ("gfx950", FLOAT8[2]), ("gfx90a", "float16")],
)
def test_exact_operations_keep_their_values(chip, name):
    dtype = getattr(torch, name)
    x = random_bits(dtype).float().reshape(-1, RUN)
    x = torch.where(x.isnan(), torch.nan, x + 0.0)
    a, b = x[:, :1], x[:, 1:2]
    expected = [x.fmax(a).fmin(b), x.abs().fmax(torch.tensor(0)), torch.where(x < a, x, b), x]
    cases = zip(exact_operations(name), (values.to(dtype) for values in expected), strict=True)
    check(chip, x.to(dtype), list(cases))


def test_a_bfloat16_is_rounded_only_where_it_has_to_be():
    x = torch.randn(THREADS, RUN).bfloat16() * 100
    a, three = x[:, :1], torch.tensor(3).bfloat16()
    exact = [
        (lambda x, j: T.max(-x[j], T.abs(x[0])), torch.maximum(-x, a.abs())),
        (lambda x, j: T.copysign(T.floor(x[j]), x[0]), x.floor().copysign(a)),
        (lambda x, j: T.min(x[j], T.cast(0.1, "bfloat16")), x.minimum(three / 30)),
    ]
    inexact = [
        (lambda x, j: T.cast(T.max(T.cast(x[j], "float32"), 0.1), "bfloat16"), x.clamp(min=0.1)),
        (lambda x, j: T.max(x[j] * T.cast(-3, "bfloat16"), x[0]), torch.maximum(x * -three, a)),
    ]
    check("gfx942", x, exact + inexact)
    for function, _ in exact:
        assert not instructions("gfx942", function, "bfloat16", "bfloat16", "unrolled")[
            "v_add3_u32"
        ]


def test_a_running_bfloat16_maximum_is_never_rounded():
    @T.prim_func
    def main(X: T.Tensor((8, 16, 256), "bfloat16"), Y: T.Tensor((16,), "bfloat16")):
        with T.Kernel(1, threads=64):
            top = T.alloc_fragment((16, 256), "bfloat16")
            of_row = T.alloc_fragment((16,), "bfloat16")
            T.clear(top)
            for r in T.serial(8):
                for i, j in T.Parallel(16, 256):
                    top[i, j] = T.max(top[i, j], T.abs(X[r, i, j]))
            T.reduce_absmax(top, of_row, dim=1)
            T.copy(of_row, Y)

    x, kernel = torch.randn(8, 16, 256).bfloat16(), compiled(main)
    assert torch.equal(kernel(x), x.abs().amax((0, 2)))
    assert "0x7fff\n" not in assembly_of(kernel)


@pytest.mark.parametrize("chip", ARCHS)
@pytest.mark.parametrize("name", FLOAT8)
def test_float8(chip, name):
    dtype = getattr(torch, name)
    codes = repeated(torch.arange(256, dtype=torch.uint8)).view(dtype)
    three = torch.tensor(3.0)
    widened = [
        (cast_to("float16"), codes.half()),
        (
            lambda x, j: T.cast(T.cast(x[j], "float32") * 3, "float16"),
            (codes.float() * three).half(),
        ),
    ]
    check(chip, codes, widened)

    x = hard_floats(3 if "e4m3" in name else 2)
    largest = torch.finfo(dtype).max
    expected = torch.where(x.isinf(), torch.nan, x.clamp(-largest, largest))
    if name == "float8_e5m2":
        expected = torch.where(x.isinf(), x, expected)
    constant = (lambda x, j: T.cast(1.5, name), torch.full_like(x, 1.5).to(dtype))
    check(chip, x, [(cast_to(name), expected.to(dtype)), constant])


def test_float8_to_float8_keeps_the_value():
    x = repeated(torch.arange(256, dtype=torch.uint8)).view(torch.float8_e4m3fnuz)
    cases = [
        (cast_to("float8_e4m3fn"), x.float().to(torch.float8_e4m3fn)),
        (
            lambda x, j: T.cast(x[j] * T.cast(0.5, "float8_e4m3fnuz"), "float8_e4m3fn"),
            (x.float() / 2).to(x.dtype).float().to(torch.float8_e4m3fn),
        ),
    ]
    check("gfx942", x, cases, width=2)


def nibble(x, j):
    return (x[0] >> (4 * j)) & 15


def dequantisers(dtype):
    def scale(x):
        return T.cast(T.cast(x[1] & 1023, "float32") * 0.015625, dtype)

    def cast(value):
        return T.cast(value, dtype)

    return [
        lambda x, j: (cast(nibble(x, j)) - cast(x[2] & 15)) * scale(x),
        lambda x, j: (cast(nibble(x, j)) - scale(x)) * scale(x),
        lambda x, j: cast(nibble(x, j) - (x[2] & 255)) * scale(x),
        lambda x, j: cast((x[0] >> (2 * j + 15)) & 3) - 2,
        lambda x, j: cast((x[0] >> (3 * j + (x[2] & 7))) & 7),
        lambda x, j: cast((x[j] >> 30) & 15),
        lambda x, j: cast(T.cast(x[j], "int8")) - cast(T.cast(x[0], "uint8")),
        lambda x, j: cast(T.cast(nibble(x, j), "uint32") - T.cast(x[2] & 15, "uint32")),
        lambda x, j: cast(x[j] >> 17),
    ]


@pytest.mark.parametrize(
    ("chip", "name"), [("gfx90a", "float16"), ("gfx942", "bfloat16"), ("gfx950", "bfloat16")]
)
def test_dequantisation(chip, name):
    dtype = getattr(torch, name)
    x = random_bits(torch.int32).reshape(-1, RUN)
    word, zero, j = x[:, :1], x[:, 2:3], torch.arange(RUN)
    q, scale = word >> 4 * j & 15, ((x[:, 1:2] & 1023) / 64).to(dtype)
    expected = [
        (q.to(dtype) - (zero & 15).to(dtype)) * scale,
        (q.to(dtype) - scale) * scale,
        (q - (zero & 255)).to(dtype) * scale,
        (word >> 2 * j + 15 & 3).to(dtype) - 2,
        (word >> 3 * j + (zero & 7) & 7).to(dtype),
        (x >> 30 & 15).to(dtype),
        x.to(torch.int8).to(dtype) - word.to(torch.uint8).to(dtype),
        ((q - (zero & 15)) % 2**32).to(dtype),
        (x >> 17).to(dtype),
    ]
    check(chip, x, list(zip(dequantisers(name), expected, strict=True)))


def test_each_packed_element_has_its_own_let():
    def square(x, j):
        name = tirx.Var("name", "float32")
        return T.cast(tirx.Let(name, x[j] + 1, name * name), "bfloat16")

    x = torch.randn(THREADS * RUN)
    check("gfx942", x, [(square, ((x + 1) * (x + 1)).bfloat16())])


def test_iterations_that_depend_on_each_other_stay_in_order():
    @T.prim_func
    def main(X: T.Tensor((64, RUN), "float16"), Y: T.Tensor((64, RUN), "float16")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            x = T.alloc_local((RUN,), "float16")
            y = T.alloc_local((RUN,), "float16")
            for j in T.unroll(RUN):
                x[j] = X[t, j]
            for j in T.unroll(RUN - 2):
                x[j + 1] = x[j + 1] + x[j]
            for j in T.unroll(RUN):
                before = x[j]
                x[j] = before + before
                y[j] = x[j] + before
            for j in T.unroll(RUN):
                x[RUN - 1 - j] = y[j] + y[j]
            for j in T.unroll(RUN):
                Y[t, j] = x[j]

    x = torch.randint(8, (64, RUN)).half()
    sums = torch.cat([x[:, :-1].cumsum(1), x[:, -1:]], 1)
    kernel = tilelang.compile(main, out_idx=[1], target={"kind": "hip", "mcpu": "gfx942"})
    assert torch.equal(kernel(x), 6 * sums.flip(1))


def test_fast_exponentials_flush_denormals_and_no_more():
    x = torch.linspace(-80, 80, THREADS * RUN).reshape(-1, RUN)
    x[0, :4] = torch.tensor([-torch.inf, torch.inf, torch.nan, -130])
    functions = [lambda x, j: T.exp2(x[j]), lambda x, j: T.exp(x[j]), lambda x, j: T.log2(x[j])]
    func = elementwise(functions, "float32", "float32", x.numel(), ["vector"])
    target, fast = {"kind": "hip", "mcpu": "gfx942"}, {"tl.enable_fast_math": True}
    kernel = tilelang.compile(func, out_idx=[1], target=target, pass_configs=fast)
    expected = torch.stack([x.exp2(), x.exp(), x.log2()])
    expected[0, 0, 3] = 0
    torch.testing.assert_close(kernel(x), expected, rtol=1e-5, atol=0, equal_nan=True)


def instructions(chip, function, source, result, form):
    func = elementwise([function], source, result, THREADS * RUN, [form])
    code = tilelang.lower(func, target={"kind": "hip", "mcpu": chip}).kernel_source
    assembly = toolchain.build(code, chip).assembly
    return collections.Counter(re.findall(r"^\t([sv]_\w+)", assembly, re.MULTILINE))


ADDRESSING = 3


@pytest.mark.parametrize(
    ("chip", "function", "source", "result", "form", "budget"),
    [
        ("gfx942", cast_to("bfloat16"), "float32", "bfloat16", "unrolled", 4.5 * RUN + 1),
        ("gfx950", cast_to("bfloat16"), "float32", "bfloat16", "unrolled", 0.5 * RUN),
        ("gfx942", cast_to(FLOAT8[1]), "float32", FLOAT8[1], "unrolled", 2.5 * RUN + 1),
        ("gfx950", cast_to("float16"), FLOAT8[0], "float16", "vector", RUN),
        ("gfx942", lambda x, j: T.__exp(x[j]), "float32", "float32", "vector", 2 * RUN),
        ("gfx942", dequantisers("float16")[0], "int32", "float16", "unrolled", 2 * RUN + 10),
    ],
)
def test_instruction_count(chip, function, source, result, form, budget):
    counts = instructions(chip, function, source, result, form)
    assert not [name for name in counts if "branch" in name or "saveexec" in name]
    assert sum(n for name, n in counts.items() if name[0] == "v") <= budget + ADDRESSING, counts

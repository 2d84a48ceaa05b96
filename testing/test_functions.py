"""float32 functions: their error against float64, their special values, and their cost."""

import math
import re

import pytest
import tilelang
import tilelang.language as T
import torch
from gemm_kit import CHIPS, assembly_of, target

from tilelang_mfma import toolchain

THREADS, EACH = 256, 8
FAST = {"pass_configs": {"tl.enable_fast_math": True}}
SPECIAL = [0, 1e-45, 1e-40, 2**-126, 1e-30, 0.5, 1, 2, 3, 38.5, 87.4, 88.72283, 89.41598, 89.5]
SPECIAL += [103.9, 104, 3.4e38, math.inf, math.nan]
ACCURATE = {  # The reference, the worst error in ulps, and the VALU instructions.
    "exp": (torch.exp, 0.83, 7),
    "exp10": (lambda x: 10**x, 0.83, 7),
    "log": (torch.log, 1.2, 6),
    "log10": (torch.log10, 1.11, 6),
    "log1p": (torch.log1p, 0.53, 30),
    "rsqrt": (torch.rsqrt, 0.51, 5),
    "tanh": (torch.tanh, 1.32, 11),
    "sigmoid": (torch.sigmoid, 2, 8),
    "erf": (torch.erf, 1.5, 12),
    "sinh": (torch.sinh, 0.51, 26),
    "cosh": (torch.cosh, 0.51, 25),
}


def mapped(functions, x, y=None, chip="gfx942", **options):
    """Gives the kernel, and a row of results for each function of x and y."""
    count, step, dtype = len(x), THREADS * EACH, str(x.dtype).removeprefix("torch.")

    @T.macro
    def row(function, number, X, Y, Z, first):
        for i in T.Parallel(step):
            Z[number, first + i] = function(X[first + i], Y[first + i])

    def rows(*arguments):
        for number, function in enumerate(functions):
            row(function, number, *arguments)

    @T.prim_func
    def main(
        X: T.Tensor((count,), dtype),
        Y: T.Tensor((count,), dtype),
        Z: T.Tensor((len(functions), count), dtype),
    ):
        with T.Kernel(count // step, threads=THREADS) as block:
            rows(X, Y, Z, block * step)

    kernel = tilelang.compile(main, [2], target=target(chip), **options)
    return kernel, kernel(x, x if y is None else y)


def unary(name):
    return lambda x, _: getattr(T, name)(x)


def samples(count=THREADS * EACH * 4):
    """The special values, any bits, and the ranges in which the functions bend or overflow."""
    special = torch.tensor(SPECIAL)
    bits = torch.randint(-(2**31), 2**31, (count // 4,)).int().view(torch.float32)
    ranges = [(torch.rand(count // 4) * 2 - 1) * size for size in (1.5, 5, 110)]
    x = torch.cat([special, -special, bits, *ranges])[:count]
    return torch.where(x.isnan(), torch.nan, x)


def assert_within(ulps, got, exact, name=""):
    assert torch.equal(got.isnan(), exact.isnan()), name
    number = ~exact.isnan()
    got, exact = (x[number].double().clamp(-(2.0**128), 2.0**128) for x in (got, exact))
    assert torch.equal(got.signbit(), exact.signbit()), name
    last_place = (exact.abs().clamp(2.0**-126, 2.0**127).frexp().exponent - 24).double().exp2()
    assert ((got - exact).abs() / last_place).max() <= ulps, name


def valu(kernel):
    return re.findall(r"^\t(v_\w+)", assembly_of(kernel), re.MULTILINE)


def has_a_branch(kernel):
    return bool(re.search("branch|saveexec", assembly_of(kernel)))


@pytest.mark.parametrize(
    ("chip", "compiler"), [*((chip, "zig") for chip in CHIPS), ("gfx942", "hipcc")]
)
def test_functions_are_accurate_and_have_no_branches(monkeypatch, device, chip, compiler):
    if compiler == "hipcc" and not toolchain.find_hipcc():
        pytest.skip("needs hipcc")
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", compiler)
    x, leeway = (
        samples(),
        0 if device == "cpu" else 1.2,
    )  # A chip's own functions may be an ulp off.
    kernel, results = mapped(list(map(unary, ACCURATE)), x, chip=chip)
    for got, (name, (reference, ulps, _)) in zip(results, ACCURATE.items(), strict=True):
        exact = reference(x.double())
        if name == "sigmoid":  # As in torch, it is 0 where exp(-x) overflows.
            exact[(-x).exp().isinf()] = 0
        assert_within(ulps + leeway, got, exact, name)
    assert not has_a_branch(kernel)
    assert len(valu(kernel)) <= EACH * sum(cost for *_, cost in ACCURATE.values()) + 80


def test_pow_rounds_once_and_has_the_special_cases_of_c():
    special = torch.tensor([*SPECIAL, *(-value for value in SPECIAL)])
    x, y = samples(4096), torch.randn(4096) * 4
    y[::2] = y[::2].round()
    x[-(len(special) ** 2) :], y[-(len(special) ** 2) :] = torch.cartesian_prod(special, special).T
    x[100:600], y[100:600] = 1 + torch.randn(500) / 4096, torch.randn(500) * 1e5
    kernel, (got, square) = mapped([T.pow, lambda x, _: T.pow(x, 2.0)], x, y)
    assert_within(0.51, got, x.double() ** y.double())
    assert_within(0.5, square, x.double() ** 2)
    assert not has_a_branch(kernel)


def test_the_bundled_trigonometry_has_no_branches(monkeypatch):
    monkeypatch.setenv("TILELANG_MFMA_COMPILER", "zig")
    names = ("sin", "cos", "atan", "asinh")
    x = samples(2048).clamp(-1e6, 1e6)
    kernel, results = mapped(list(map(unary, names)), x)
    for got, name in zip(results, names, strict=True):
        assert_within(3.5, got, getattr(torch, name)(x.double()), name)
    assert not has_a_branch(kernel)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types_round_the_float32_result(dtype):
    names = ("tanh", "sigmoid", "erf", "rsqrt")
    x = torch.cat([torch.tensor([0, torch.inf, -torch.inf]), torch.randn(2045) * 3]).to(dtype)
    kernel, results = mapped(list(map(unary, names)), x)
    exact = torch.stack([getattr(torch, name)(x.double()) for name in names])
    rtol = torch.finfo(dtype).eps * 0.501
    torch.testing.assert_close(results.double(), exact, rtol=rtol, atol=2**-25, equal_nan=True)
    assert not has_a_branch(kernel)


@pytest.mark.parametrize("options", [FAST, {"compile_flags": ["-ffast-math"]}])
def test_fast_maths_keeps_four_digits_in_a_few_instructions(options):
    costs = {"log": 1.5, "log1p": 6, "sqrt": 1, "rsqrt": 1, "sigmoid": 4, "tanh": 6, "erf": 9}
    x, y = torch.logspace(-12, 2, 2048), torch.randn(2048)
    functions = [*map(unary, costs), lambda x, y: x / y, lambda x, _: T.tanh(-x)]
    kernel, results = mapped(functions, x, y, **options)
    exact = [*(getattr(torch, name)(x.double()) for name in costs), x / y, -x.tanh()]
    torch.testing.assert_close(results.double(), torch.stack(exact), rtol=5e-5, atol=0)
    assert not has_a_branch(kernel) and "v_div_fixup_f32" not in valu(kernel)
    assert len(valu(kernel)) <= EACH * (sum(costs.values()) + 2 + costs["tanh"]) + 40


def test_fast_rcp_is_one_instruction():
    x = torch.randn(THREADS * EACH)
    kernel, (got,) = mapped([unary("fast_rcp")], x)
    assert_within(1, got, 1 / x.double())
    assert [name for name in valu(kernel) if "f32" in name] == ["v_rcp_f32_e32"] * EACH


@pytest.mark.parametrize("options", [{}, FAST])
def test_ieee_operations_are_neither_fused_nor_approximated(options):
    x, y = torch.randn(2, 2048)
    cases = {
        lambda x, y: T.ieee_add(T.ieee_mul(x, y), x): x * y + x,
        lambda x, y: T.ieee_sub(x * x, y): x * x - y,
        lambda x, y: T.ieee_fmaf(x, y, -x * y): x.double() * y - x * y,
        lambda x, y: T.ieee_fdiv(x, y * 1e-39): x / (y * 1e-39),
        lambda x, y: T.ieee_frcp(x * 1e38): 1 / (x * 1e38),
        lambda x, y: T.ieee_fsqrt(x * 1e-39): (x * 1e-39).double().sqrt(),
        lambda x, y: T.ieee_frsqrt(x * 1e-39): (x * 1e-39).double().rsqrt(),
    }
    _, results = mapped(list(cases), x, y, **options)
    expected = torch.stack([exact.float() for exact in cases.values()])
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def test_the_absolute_value_of_an_integer_is_free_as_a_float():
    x, y = (torch.randn(2, 2048) * 1e8).round()
    kernel, (got,) = mapped([lambda x, y: y * T.abs(T.cast(x, "int32") - 7)], x, y)
    assert torch.equal(got, y * (x.int() - 7).abs())
    assert not [name for name in valu(kernel) if re.match("v_(cmp|max)", name)]

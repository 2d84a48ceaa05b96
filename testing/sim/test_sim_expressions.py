"""Random C expressions, compiled with -O3 and simulated, must equal NumPy's value of them.

Whichever instructions and modifiers the compiler picks are thereby checked against the language.
Each thread evaluates two neighbouring elements, which invites packed forms, and some inputs are
the same for a whole wave, which invites scalar ones.

With other seeds a mismatch can be the compiler's: clang 22 gets `x | ~u64(narrow)` wrong.
"""

import random

import ml_dtypes
import numpy as np
import pytest
from sim_kit import CHIPS, kernels, run

INTEGERS = {
    f"{sign}{bits}": np.dtype(f"{sign}{bits // 8}") for sign in "iu" for bits in (8, 16, 32, 64)
}
FLOATS = {f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)}
TYPES = INTEGERS | FLOATS | {"bf16": np.dtype(ml_dtypes.bfloat16)}
GROUPS, THREADS, INPUTS = 8, 64, 3
SHAPE = (GROUPS, THREADS, 2)
HELPERS = """
template <class T> __device__ T quotient(T a, T b) { return b == 0 || b == T(-1) ? a : T(a / b); }
template <class T> __device__ T modulo(T a, T b) { return b == 0 || b == T(-1) ? a : T(a % b); }
template <class T, class F> __device__ T to_int(F a) { return a > 0 && a < 100 ? T(a) : T(7); }
"""


def _bits(a):
    return 8 * a.itemsize


def _divide(a, b):
    """C's quotient and remainder, with the guard that HELPERS has."""
    guarded = (b == 0) | (b == np.array(-1).astype(b.dtype))
    b = np.where(guarded, 1, b)
    remainder = np.fmod(a, b)
    return np.where(guarded, a, (a - remainder) // b), np.where(guarded, a, remainder)


def _exactly(function):
    """An integer function on Python's unbounded integers."""
    return lambda *arrays: np.frompyfunc(function, len(arrays) + 1, 1)(
        *(a.astype(object) for a in arrays), np.iinfo(arrays[0].dtype)
    )


def _clamp(n, limits):
    return min(max(n, limits.min), limits.max)


COMMON = [
    ("{0} + {1}", np.add),
    ("{0} - {1}", np.subtract),
    ("{0} * {1}", np.multiply),
    ("-{0}", lambda a: -a),
    ("{0} < {1} ? {2} : {0}", lambda a, b, c: np.where(a < b, c, a)),
    ("{0} >= {1} ? {2} : {1}", lambda a, b, c: np.where(a >= b, c, b)),
    ("{0} != {1} && !({1} > {2}) ? {2} : {1}", lambda a, b, c: np.where((a != b) & ~(b > c), c, b)),
]
OF_INTEGERS = [
    ("{0} & {1}", np.bitwise_and),
    ("{0} | {1}", np.bitwise_or),
    ("{0} & ~{1}", lambda a, b: a & ~b),
    ("{0} ^ {1}", np.bitwise_xor),
    ("({0} & {1}) | (~{0} & {2})", lambda a, b, c: a & b | ~a & c),
    ("{0} << ({1} & ({bits} - 1))", lambda a, b: a << (b & _bits(a) - 1)),
    ("{0} >> ({1} & ({bits} - 1))", lambda a, b: a >> (b & _bits(a) - 1)),
    ("{0} >> {bits} / 2", lambda a: a >> _bits(a) // 2),
    ("({0} >> 3) & 15", lambda a: a >> 3 & 15),
    ("({0} << 2) + {1}", lambda a, b: (a << 2) + b),
    ("{0} / 7", lambda a: _divide(a, np.full_like(a, 7))[0]),
    ("quotient({0}, {1})", lambda a, b: _divide(a, b)[0]),
    ("modulo({0}, {1})", lambda a, b: _divide(a, b)[1]),
    ("__builtin_elementwise_min({0}, {1})", np.minimum),
    ("__builtin_elementwise_max({0}, {1})", np.maximum),
    ("__builtin_elementwise_add_sat({0}, {1})", _exactly(lambda a, b, t: _clamp(a + b, t))),
    ("__builtin_elementwise_sub_sat({0}, {1})", _exactly(lambda a, b, t: _clamp(a - b, t))),
    ("__builtin_popcountg(u{bits}({0}))", _exactly(lambda a, t: (a % 2**t.bits).bit_count())),
    (
        "__builtin_clzg(u{bits}({0}), {bits})",
        _exactly(lambda a, t: t.bits - (a % 2**t.bits).bit_length()),
    ),
    ("__builtin_ctzg(u{bits}({0}), 0)", _exactly(lambda a, t: max((a & -a).bit_length() - 1, 0))),
    ("__builtin_bswapg({0})", lambda a: a.byteswap()),
]
OF_FLOATS = [
    ("{0} / {1}", np.divide),
    ("__builtin_elementwise_abs({0})", np.abs),
    ("__builtin_elementwise_floor({0})", np.floor),
    ("__builtin_elementwise_trunc({0})", np.trunc),
    ("__builtin_elementwise_rint({0})", np.rint),
    ("__builtin_elementwise_sqrt({0})", np.sqrt),
    (
        "__builtin_elementwise_maxnum({0}, {1}) + {t}(0)",
        lambda a, b: np.fmax(a, b) + np.zeros_like(a),
    ),
    (
        "__builtin_elementwise_minnum({0}, {1}) + {t}(0)",
        lambda a, b: np.fmin(a, b) + np.zeros_like(a),
    ),
    ("__builtin_isfinite({0}) ? {1} : {2}", lambda a, b, c: np.where(np.isfinite(a), b, c)),
    ("__builtin_isnan({0}) ? {1} : {2}", lambda a, b, c: np.where(np.isnan(a), b, c)),
]


def make_inputs(rng):
    """For each type, arrays with every magnitude and the edge cases in them."""
    inputs = {}
    for name, dtype in TYPES.items():
        shape = (INPUTS, *SHAPE)
        values = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
        if name in INTEGERS:
            values = values >> rng.integers(0, _bits(values), shape).astype(dtype) // 2 * 2
            edges = [0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        else:
            usual = (rng.random(shape) < 0.7) | np.isnan(values)
            values = np.where(usual, (rng.normal(size=shape) * 30).astype(dtype), values)
            edges = [0, 1, np.inf, -np.inf, np.nan]
        edge = rng.choice(np.array(edges, dtype), shape)
        inputs[name] = np.where(rng.random(shape) < 0.1, edge, values)
    return inputs


def expression(pick, inputs, name, depth, uniform):
    """C text of type `name`, and its value."""
    dtype = TYPES[name]
    if depth == 0:
        n = pick.randrange(INPUTS)
        if pick.random() < 0.15:
            number = pick.choice([1, 2, 4, 63, 100] if name in INTEGERS else [0.5, -1, 2, 3.25])
            return f"{name}({number})", np.full(SHAPE, number, dtype)
        values = inputs[name][n]
        place, part = pick.choice(
            [("group + j", values[:, :1]), ("group", values[:, :1, :1])]
            + [
                ("own + j", values),
                ("own + 1 - j", values[..., ::-1]),
                ("own + 1", values[..., 1:]),
            ]
            * (not uniform)
        )
        return f"in_{name}[{n * values.size} + {place}]", np.broadcast_to(part, SHAPE)
    if pick.random() < 0.3:
        # NumPy rounds twice from wide types to bf16, so it converts only with f32.
        others = ["f32"] if name == "bf16" else [t for t in TYPES if t != "bf16" or name == "f32"]
        other = pick.choice(others)
        text, value = expression(pick, inputs, other, depth - 1, uniform)
        if name in INTEGERS and other not in INTEGERS:
            return f"to_int<{name}>({text})", np.where(
                (value > 0) & (value < 100), value, 7
            ).astype(dtype)
        return f"{name}({text})", value.astype(dtype)
    template, function = pick.choice(COMMON + (OF_INTEGERS if name in INTEGERS else OF_FLOATS))
    count = sum(f"{{{n}}}" in template for n in range(3))
    parts = [expression(pick, inputs, name, pick.randrange(depth), uniform) for _ in range(count)]
    text = template.format(*(text for text, _ in parts), t=name, bits=8 * dtype.itemsize)
    return f"{name}({text})", function(*(value for _, value in parts)).astype(dtype)


def check(chip, seed, count):
    pick = random.Random(seed)
    with np.errstate(all="ignore"):
        inputs = make_inputs(np.random.default_rng(seed))
        names = pick.choices(list(TYPES), k=count)
        cases = [expression(pick, inputs, name, 3, pick.random() < 0.3) for name in names]
    outputs = {name: np.zeros((count, *SHAPE), dtype) for name, dtype in TYPES.items()}
    parameters = [f"const {t}* __restrict__ in_{t}, {t}* __restrict__ out_{t}" for t in TYPES]
    statements = [
        f"for (int j = 0; j < 2; j++) out_{name}[{n * np.prod(SHAPE)} + own + j] = {text};"
        for n, (name, (text, _)) in enumerate(zip(names, cases, strict=True))
    ]
    source = f"""{HELPERS} KERNEL __launch_bounds__({THREADS}) k({", ".join(parameters)}) {{
        int group = blockIdx.x * {2 * THREADS}, own = group + 2 * threadIdx.x;
        {" ".join(statements)} }}"""
    args = {
        f"{side}_{t}": arrays[t]
        for t in TYPES
        for side, arrays in (("in", inputs), ("out", outputs))
    }
    result = run(
        kernels(source, chip, ("-fwrapv", "-ffp-contract=off"))["k"], GROUPS, THREADS, **args
    )
    for n, (name, (text, expected)) in enumerate(zip(names, cases, strict=True)):
        actual = outputs[name][n]
        if name == "bf16":
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_array_equal(actual, expected, err_msg=text)
    return result


@pytest.mark.parametrize("chip", CHIPS)
def test_random_expressions_match_numpy(chip):
    result = check(chip, seed=CHIPS.index(chip), count=150)
    assert len(result.counts) > 120


@pytest.mark.parametrize(("remark", "is_right"), [("", True), ("// udot", False)])
def test_llvm_is_kept_from_its_wrong_dot_product(remark, is_right):
    """A source that names the `udot` builtins leaves LLVM free, which shows the fault."""
    source = f"""{remark}
    KERNEL dot(const u32 *__restrict words, u32 *__restrict sums) {{
      u32 product = (words[LANE] >> 8 & 255u) * (words[LANE + 64] >> 16 & 255u);
      sums[LANE] = (product & 255u) + product;
    }}"""
    words, sums = np.arange(128, dtype=np.uint32) * np.uint32(0x01234567), np.zeros(64, np.uint32)
    run(kernels(source, "gfx950")["dot"], words=words, sums=sums)
    product = (words[:64] >> 8 & 255) * (words[64:] >> 16 & 255)
    assert np.array_equal(sums, (product & 255) + product) == is_right

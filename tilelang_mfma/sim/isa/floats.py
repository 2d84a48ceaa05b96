"""Floating-point functions that NumPy lacks, and the steps of division and range reduction."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce

import numpy as np

from tilelang_mfma.sim.isa.operands import unsigned

Array = np.ndarray


def double(a: Array) -> Array:
    return a.astype(np.float64, copy=False)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(a: Array) -> tuple[Array, Array]:
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _sum_to_odd(a: Array, b: Array) -> Array:
    """A sum whose last bit records any loss, so that rounding it again is still correct."""
    total, error = _two_sum(a, b)
    nudge = (error != 0) & (total.view(np.int64) & 1 == 0) & np.isfinite(total)
    return np.where(nudge, np.nextafter(total, error * np.inf), total)


def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c as float64, for the caller to round. Narrower products are exact in it.

    A denormal float64 result can be one ulp off.
    """
    if a.dtype != np.float64:
        return double(a) * b + c
    # Boldo and Melquiond's emulation, on mantissas so that no step overflows.
    (x, x_exponent), (y, y_exponent) = np.frexp(a), np.frexp(b)
    exponent = x_exponent + y_exponent
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product = x * y
    error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, lost = _two_sum(product, np.ldexp(c, -exponent))
    exact = np.ldexp(total + _sum_to_odd(lost, error), exponent)
    return np.where(np.isfinite(total) & (product != 0), exact, a * b + c)


def is_denormal(a: Array) -> Array:
    return (np.abs(a) < np.finfo(a.dtype).tiny) & (a != 0)


def flush(a: Array) -> Array:
    denormal = is_denormal(a)
    return np.where(denormal, a * 0, a) if denormal.any() else a


def transcendental(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Correctly rounded, where the chip is within an ulp. The f32 forms flush denormals."""

    def evaluate(a: Array) -> Array:
        if a.dtype == np.float32:
            return flush(function(double(flush(a))).astype(np.float32))
        return function(double(a))

    return evaluate


def minimum(a: Array, b: Array) -> Array:
    """Ignores a NaN, and orders -0 below +0."""
    bits = unsigned(a.dtype)
    return np.where(a == b, (a.view(bits) | b.view(bits)).view(a.dtype), np.fmin(a, b))


def maximum(a: Array, b: Array) -> Array:
    bits = unsigned(a.dtype)
    return np.where(a == b, (a.view(bits) & b.view(bits)).view(a.dtype), np.fmax(a, b))


def median(a: Array, b: Array, c: Array) -> Array:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def fraction(a: Array) -> Array:
    return np.minimum(a - np.floor(a), np.nextafter(a.dtype.type(1), a.dtype.type(0)))


def ldexp(a: Array, n: Array) -> Array:
    return np.ldexp(double(a), np.clip(n, -4096, 4096))


def classify(a: Array, classes: Array) -> Array:
    """Whether `classes` has the bit of a's class: two NaNs, then from -inf up to +inf."""
    info = np.finfo(a.dtype)
    size = np.abs(a)
    rank = (size > 0).astype(np.uint32) + (size >= info.tiny) + (size > info.max)
    quiet = (a.view(unsigned(a.dtype)) >> info.nmant - 1 & 1).astype(np.uint32)
    bit = np.where(a != a, quiet, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return classes >> bit & 1 != 0


def to_integer(dtype: type[np.integer], a: Array) -> Array:
    """Truncates and saturates. NaN gives zero."""
    limits = np.iinfo(dtype)
    return np.clip(np.where(a == a, double(a), 0), limits.min, limits.max).astype(np.int64)


def _division_limits(a: Array) -> tuple[int, int]:
    """The power of two by which division scales, and the exponent gap that calls for it."""
    return (64, 96) if a.dtype == np.float32 else (128, 768)


def _exponent(a: Array) -> Array:
    return (np.abs(a).view(unsigned(a.dtype)) >> np.finfo(a.dtype).nmant).astype(np.int32)


def divide_scale(a: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    """Scales one side of a division away from denormals, and says if the quotient changed."""
    step, gap = _division_limits(a)
    info = np.finfo(a.dtype)
    is_denominator, is_numerator = a == denominator, a == numerator
    tiny_inverse = np.abs(denominator) > 1 / info.tiny
    tiny_quotient = np.abs(numerator / denominator) < info.tiny
    cases = [
        (_exponent(numerator) - _exponent(denominator) >= gap, step * is_denominator, True),
        (is_denormal(denominator), step, False),
        (tiny_inverse & tiny_quotient, -step * is_denominator, True),
        (tiny_inverse, -step, False),
        (tiny_quotient, step * is_numerator, True),
        (_exponent(numerator) <= info.nmant + 1, step, False),
    ]
    conditions, shifts, changed = zip(*cases, strict=True)
    zero = (denominator == 0) | (numerator == 0)
    if not reduce(np.logical_or, conditions, zero).any():
        return a, zero
    scaled = np.where(zero, np.nan, ldexp(a, np.select(conditions, shifts, 0)))
    return scaled, np.select(conditions, changed, False) & ~zero


def divide_fma(a: Array, b: Array, c: Array, scaled: Array) -> Array:
    step, _ = _division_limits(a)
    return np.ldexp(fma(a, b, c), np.where(np.abs(c) >= 1, step, -step) * scaled)


def divide_fixup(quotient: Array, denominator: Array, numerator: Array) -> Array:
    """Gives the quotient its sign, and replaces it where an operand or the result is special."""
    plain = numerator / denominator
    special = ~np.isfinite(plain) | (plain == 0) | ~np.isfinite(quotient)
    return np.where(special, plain, np.copysign(quotient, plain))


@cache
def _two_over_pi(bits: int) -> int:
    """The first `bits` bits of 2/π, by Machin's formula."""
    one = 1 << bits + 64

    def arctan_inverse(n: int) -> int:
        terms = range(bits // 4 + 32)
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in terms)

    return (2 * one << bits) // (16 * arctan_inverse(5) - 4 * arctan_inverse(239))


def trig_preop(a: Array, segment: Array) -> Array:
    """53 bits of 2/π, from the place that reducing the argument `a` needs."""
    bits = 1200
    exponent = _exponent(a)
    shift = (segment & 31).astype(np.int32) * 53 + np.maximum(exponent - 1077, 0)
    places, which = np.unique(shift, return_inverse=True)
    chunks = [(_two_over_pi(bits) << int(n) + 53 >> bits) % 2**53 for n in places]
    return np.ldexp(np.array(chunks, np.float64)[which], 128 * (exponent >= 1968) - 53 - shift)

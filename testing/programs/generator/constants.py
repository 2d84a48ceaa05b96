"""Constants that need every digit, used in ways that round nothing."""

import math

import ml_dtypes
import numpy as np

from ..reference import numpy_type
from . import tiles
from .draft import weighted
from .values import domain

_TYPES = {"float32": 5, "float64": 4, "float16": 2, "bfloat16": 2, "int32": 1, "int64": 1.5}
_RARE_TYPES = ("uint32", "uint64", "int16", "int8", "float8_e4m3fn", "float8_e5m2")


def statement(block):
    for _ in range(2):
        dtype = weighted(block.rng, _TYPES | dict.fromkeys(_RARE_TYPES, 0.4))
        target = tiles.output(block, tiles.any_shape(block, block.rng.randint(1, 2)), dtype)
        if "float" in dtype:
            block.draft.notes["BITWISE"].append(target.name)
        uses = {_in_arithmetic: 4, _in_fill: 2, _as_padding: 2}
        weighted(block.rng, {_stored: 1} if dtype == "uint64" else uses)(block, target)


def _number(rng, dtype):
    if "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return rng.choice(
            (int(low), int(low) + 1, int(high), int(high) - 1, rng.randint(low, high))
        )
    info = ml_dtypes.finfo(numpy_type(dtype))
    digits = 1 + rng.getrandbits(info.nmant) / 2**info.nmant
    numbers = {
        digits * 2.0 ** rng.randint(-4, 4): 5,
        digits * 2.0 ** rng.randint(info.minexp, info.maxexp - 3): 3,
        rng.choice((math.pi, math.log2(math.e), 0.1, 1 / 3)): 3,
        1 + float(info.eps): 1,
        1.5 * 2.0**info.nmant + 1: 1,
        float(info.max): 1,
        float(info.smallest_subnormal) * rng.choice((1, 3)): 1,
    }
    return -0.0 if rng.random() < 0.2 else weighted(rng, numbers) * rng.choice((1, 1, -1))


def _constant(block, dtype):
    number = _number(block.rng, dtype)
    if dtype in ("float32", "float64", "int64") and block.chance(0.1):
        held = float(np.float32(number)) if dtype == "float32" else number
        return block.draft.scalar(held, dtype)
    if dtype == "float64" and abs(number) > 1e38:  # `T.float64` takes only float32's range.
        return f'T.FloatImm("float64", {number!r})'
    return f"T.{dtype}({number!r})"


def _stored(block, target):
    header, at = domain(block, target.shape)
    with block.nested(header) as body:
        body.add(f"{target.at(*at)} = {_constant(block, target.dtype)}")


def _in_arithmetic(block, target):
    """Uses the constant in arithmetic with a number from -2 to 2."""
    dtype, (header, at) = target.dtype, domain(block, target.shape)
    x, c = tiles.window(block, target.shape, dtype).at(*at), _constant(block, dtype)
    forms = [f"T.if_then_else({x} > 0, {c}, {_constant(block, dtype)})"]
    if "int" in dtype:
        forms += [f"{x} ^ {c}", f"T.{block.rng.choice(('max', 'min'))}({x}, {c})", f"{x} & {c}"]
    else:
        magic = 1.5 * 2.0 ** ml_dtypes.finfo(numpy_type(dtype)).nmant
        forms += [f"{x} * {c}", f"{x} * {c}", f"{x} + T.{dtype}({magic!r})"]
    with block.nested(header) as body:
        body.add(f"{target.at(*at)} = {block.rng.choice(forms)}")


def _in_fill(block, target):
    scope = block.rng.choice(("fragment", "shared"))
    tile = tiles.allocate(block, scope, target.shape, target.dtype)
    block.add(f"T.fill({tile.name}, {_constant(block, tile.dtype)})")
    block.add(f"T.copy({tile.name}, {target.corner})")


def _as_padding(block, target):
    """Pads a masked load with the constant. Only a 0 may be left to the hardware's zeros."""
    tile = tiles.allocate(block, "shared", target.shape, target.dtype)
    source, (header, at) = tiles.window(block, tile.shape, tile.dtype), domain(block, tile.shape)
    mask = f"{at[0]} < {block.draft.scalar(at[0].reach // 2)}"
    value = f"T.if_then_else({mask}, {source.at(*at)}, {_constant(block, tile.dtype)})"
    with block.nested(header) as body:
        body.add(f"{tile.at(*at)} = {value}")
    block.add(f"T.copy({tile.name}, {target.corner})")

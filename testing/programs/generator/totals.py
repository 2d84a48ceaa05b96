"""Reductions to one element, and the scalars that gather them."""

from . import fills, operations, tiles
from .draft import weighted


def statement(block):
    _gather(block, operations.matrix(block))


def beside_gemm(block):
    """A statistic of the A that a loop streams."""
    operations.plain_gemm(block, meanwhile=lambda a: _gather(block, a))


def _gather(block, matrix):
    rng = block.rng
    kind = weighted(rng, {"sum": 4 * (matrix.contents.size <= 100), "max": 1, "min": 0.5})
    dtype = "int32" if matrix.dtype.startswith("int") else "float32"
    if (matrix.scope, matrix.dtype) != ("fragment", dtype):
        source, matrix = matrix, tiles.allocate(block, "fragment", matrix.shape, dtype)
        block.add(f"T.copy({source.region}, {matrix.name})")
        matrix.wrote(source.read())
    dim = weighted(rng, {1: 3, 0: 1})
    line = tiles.allocate(block, "fragment", (matrix.shape[1 - dim],), dtype)
    block.add(f"T.reduce_{kind}({matrix.name}, {line.name}, dim={dim})")

    scope = weighted(rng, {"fragment": 3, "shared": 4, "global": 2})
    total, home = tiles.allocate(block, scope, (1,), dtype), block.outer()
    if scope != "global":
        fills.constant(home, total)
    if scope != "global" and block.chance(0.8 if scope == "fragment" else 0.2):
        block.add(f"T.reduce_{kind}({line.name}, {total.name}, dim=0, clear=False)")
    else:
        part = tiles.allocate(block, "fragment", (1,), dtype)
        block.add(f"T.reduce_{kind}({line.name}, {part.name}, dim=0)")
        old, new = total.at(0), part.at(0)
        block.add(f"{old} = {old} + {new}" if kind == "sum" else f"{old} = T.{kind}({old}, {new})")
    growth = (matrix.shape[0] * matrix.shape[1] * block.runs) ** 0.5 if kind == "sum" else 1
    total.wrote(matrix.read() * growth)
    home.own_tiles.append(total)

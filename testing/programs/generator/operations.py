"""Statements on whole tiles."""

from dataclasses import replace
from math import prod

from . import elementwise, fills, tiles
from .draft import size_of, tupled, weighted

_LARGEST_OPERAND = 40


def gemm(block, streamed=False, fed=None):
    """A `streamed` GEMM loads its operands in this block, and adds to a result from further out.

    `fed` is a tile to take as one operand.
    """
    m, n, k = tiles.gemm_sizes(block)
    if fed is None and not streamed and block.chance(0.7):
        fed = tiles.pick(block, lambda tile: len(tile.shape) == 2)
    flips, side = [block.chance(0.25), block.chance(0.6)], int(block.chance(0.25))
    if fed:
        rows, columns = fed.shape[:: -1 if flips[side] else 1]
        m, k, n = (m, rows, columns) if side else (rows, columns, n)

    afterwards = []
    a, b = (
        as_operand(block, fed) if fed and at == side else _operand(block, shape, afterwards)
        for at, shape in enumerate(_shapes(m, n, k, flips))
    )
    c = multiply(block, a, b, (m, n, k), flips, streamed)
    for tile in afterwards:
        fills.fill(block, tile)
    return c


def plain_gemm(block, meanwhile=lambda a: None):
    """Two fills and a GEMM, which is the body that a compiler can do most with.

    `meanwhile` may add statements on A between those.
    """
    setting = block.draft.setting
    m, n, k = tiles.gemm_sizes(block)
    flips = block.chance(0.25), block.chance(0.6)
    a, b = (tiles.allocate(block, "shared", s, setting.operand) for s in _shapes(m, n, k, flips))
    for tile in (a, b):
        ways = {fills.copied: 5, fills.by_elements: 1, fills.as_served: 1}
        weighted(block.rng, ways)(block, tile)
        block.own_tiles.append(tile)
    meanwhile(a)
    multiply(block, a, b, (m, n, k), flips, streamed=True)


def _shapes(m, n, k, flips):
    return (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)


def multiply(block, a, b, sizes, flips, streamed):
    m, n, k = sizes
    c, options = _accumulator(block, (m, n), (a, b), streamed)
    options += [f"transpose_{name}=True" for name, flip in zip("AB", flips, strict=True) if flip]
    if block.chance(0.15):
        options.append(f"policy=T.GemmWarpPolicy.{block.rng.choice(('FullRow', 'FullCol'))}")
    if k > 3 and block.chance(0.6 if block.draft.setting.theme == "slices" else 0.02):
        depth = block.rng.choice((k // 2, k // 2, block.rng.randint(2, k - 1)))
        a = a.part(int(not flips[0]), block.rng.choice((0, k - depth)), depth)
        b = b.part(int(flips[1]), block.rng.choice((0, k - depth)), depth)
    operands = [tiles.named(block, tile) for tile in (a, b, c)]
    block.add(f"T.gemm({', '.join([*operands, *options])})")
    c.wrote(c.contents.size + a.read() * b.read() * (k * block.runs) ** 0.5)
    return c


def _is_operand(block, tile):
    return (
        tile.scope != "global"
        and tile.dtype == block.draft.setting.operand
        and tile.contents.size <= _LARGEST_OPERAND
    )


def as_operand(block, source):
    if _is_operand(block, source):
        return source
    scope = weighted(block.rng, {"fragment": 3, "shared": 2})
    tile = tiles.allocate(block, scope, source.shape, block.draft.setting.operand)
    if source.contents.size <= min(tile.room, _LARGEST_OPERAND):
        _copy(block, source, tile)
    else:
        elementwise.define(block, tile, source)
    block.own_tiles.append(tile)
    return tile


def _operand(block, shape, afterwards):
    """Adds to `afterwards` a tile that is to be filled for the next iteration."""
    setting, looped = block.draft.setting, block.in_loop
    scope = "fragment" if not setting.large and block.chance(0.12) else "shared"
    known = tiles.pick(block, lambda tile: tile.shape == shape and _is_operand(block, tile))
    ways = {"new": 10, "known": 4 * bool(known), "overwritten": bool(known), "outer": 1.5 * looped}
    match weighted(block.rng, ways | {"stale": 0.7 * looped, "multi-buffered": looped}):
        case "known":
            return known
        case "overwritten":
            fills.fill(block, known)
            return known
        case "outer":
            return fills.fresh(block.outer(), scope, shape, setting.operand)
        case "stale":
            afterwards.append(fills.fresh(block.outer(), scope, shape, setting.operand))
            return afterwards[-1]
        case "multi-buffered":
            tile = tiles.multi_buffered(block, shape, setting.operand)
            fills.fill(block, tile)
            block.own_tiles.append(tile)
            return tile if block.chance(0.7) else block.own_tiles[-2]
    return fills.fresh(block, scope, shape, setting.operand)


def _accumulator(block, shape, operands, streamed):
    """Picks a GEMM's accumulator, and the options that say whether the GEMM clears it."""
    dtype = block.draft.setting.accumulator

    def suits(tile):
        apart = all(tile.contents is not operand.contents for operand in operands)
        return apart and (tile.scope, tile.shape, tile.dtype) == ("fragment", shape, dtype)

    if not streamed and block.chance(0.4) and (known := tiles.pick(block, suits)):
        return known, []
    tile = tiles.allocate(block, "fragment", shape, dtype)
    if not streamed and block.chance(0.4 if block.in_loop else 0.85):
        block.own_tiles.append(tile)
        return tile, ["clear_accum=True"]
    home = block.outer()
    weighted(block.rng, {fills.constant: 8, fills.fill: 1})(home, tile)
    home.own_tiles.append(tile)
    restarts = block.in_loop and block.chance(0.12)
    return tile, [f"clear_accum={block.indices[0]} == {block.rng.choice((0, 0, 1))}"] * restarts


def matrix(block):
    """One that is in registers or in LDS."""
    found = tiles.pick(block, lambda tile: len(tile.shape) == 2 and _is_local(tile))
    return found or fills.fresh(block, "fragment", tiles.any_shape(block), tiles.any_type(block))


def _is_local(tile):
    return tile.scope != "global" and tile.is_whole


def _some_of(block, tile):
    """Most often all of it, and otherwise half."""
    axis, often = block.rng.randrange(2), block.draft.setting.theme == "slices"
    half = tile.shape[axis] // 2
    if half < 2 or not block.chance(0.7 if often else 0.03):
        return tile
    return tile.part(axis, block.rng.choice((0, half)), half)


def reduce(block, source=None, kind=None, dim=None):
    rng = block.rng
    source = source or _some_of(block, matrix(block))
    dim = weighted(rng, {1: 2, 0: 1}) if dim is None else dim
    growth = source.shape[dim] ** 0.5
    summable = source.contents.size * source.shape[dim] <= source.room * 100
    summable &= size_of((), source.dtype) == 4 or source.dtype == "float16"
    kinds = {"max": 3, "min": 1, "absmax": 0.5, "sum": 4 * summable, "abssum": 0.5 * summable}
    kind = kind or weighted(rng, kinds | {"bitxor": source.dtype == "int32"})
    shape, scope = (source.shape[1 - dim],), weighted(rng, {"fragment": 8, "shared": 1})
    if keeps := not kind.startswith("abs") and block.chance(0.5 if block.in_loop else 0.15):
        target = fills.fresh(block.outer(), scope, shape, source.dtype)
    else:
        block.own_tiles.append(target := tiles.allocate(block, scope, shape, source.dtype))
    regions = f"{tiles.named(block, source)}, {tiles.named(block, target)}"
    block.add(f"T.reduce_{kind}({regions}, dim={dim}{', clear=False' * keeps})")
    target.wrote(source.read() * (growth if "sum" in kind else 1))
    return target


def any_of(block):
    """A reduction of booleans."""
    source = matrix(block)
    rows, columns = source.shape
    flags, some = (tiles.allocate(block, "fragment", s, "bool") for s in (source.shape, (rows,)))
    target = tiles.output(block, (rows,), "int32")
    with block.nested(f"for i, j in T.Parallel({rows}, {columns})") as body:
        body.add(f"{flags.at('i', 'j')} = {source.at('i', 'j')} > {int(source.read() * 0.7)}")
    block.add(f"T.reduce_max({flags.name}, {some.name}, dim=1)")
    with block.nested(f"for i in T.Parallel({rows})") as body:
        body.add(f"{target.at('i')} += T.if_then_else({some.at('i')}, 1, 0)")


def softmax(block):
    """Draws attention: scores, their powers below each row's maximum, and GEMMs on those."""
    scores = gemm(block)
    to_powers(block, scores)
    gemm(block, streamed=block.in_loop, fed=scores)


def to_powers(block, scores):
    largest = reduce(block, scores, "max", dim=1)
    score = scores.at("i", "j")
    power = f'T.exp2(T.cast(T.max({score} - {largest.at("i")}, -3) + 3, "float32"))'
    if block.chance(0.4):
        power = f"T.if_then_else(j <= i + {block.early(block.indices)}, {power}, 0)"
    with block.nested(f"for i, j in T.Parallel{scores.shape}") as body:
        body.add(f"{score} = {power}")
    largest.read()
    scores.contents.size = 8
    if block.chance(0.5):
        reduce(block, scores, "sum", dim=1)


def scan(block):
    def suits(tile):
        return _is_local(tile) and size_of((), tile.dtype) == 4 and len(tile.shape) < 3

    tile = tiles.pick(block, suits)
    tile = tile or fills.fresh(block, "fragment", tiles.any_shape(block), "float32")
    dim = block.rng.randrange(len(tile.shape))
    block.draft.lds_bytes += size_of(tile.shape, tile.dtype) * (tile.scope == "fragment")
    block.add(f"T.cumsum({tile.name}, dim={dim}{', reverse=True' * block.chance(0.3)})")
    tile.wrote(tile.read() * tile.shape[dim] ** 0.5)


def view(block):
    """The same memory with another shape or, for integers in LDS, another type."""
    tile = tiles.pick(block, lambda tile: _is_local(tile) and not tile.laid_out)
    if tile is None:
        return
    name, count, (*rows, columns) = block.draft.name("w"), prod(tile.shape), tile.shape
    if tile.scope == "shared" and tile.dtype == "int32":
        dtype = block.rng.choice(("int8", "int16"))
        shape = (*rows, columns * 4 // size_of((), dtype))
        block.add(f'{name} = T.view({tile.name}, {tupled(shape)}, "{dtype}")')
    else:
        widths = [w for w in (columns // 2, columns * 2, 4, *rows) if w > 1 and count % w == 0]
        dtype, shape = tile.dtype, block.rng.choice([(count,), *((count // w, w) for w in widths)])
        block.add(
            f"{name} = T.{block.rng.choice(('reshape', 'view'))}({tile.name}, {tupled(shape)})"
        )
    block.own_tiles.append(replace(tile, name=name, shape=shape, dtype=dtype))
    tile.contents.unread = True
    weighted(block.rng, {elementwise.parallel: 2, elementwise.new_tile: 1})(block)


def _copy(block, source, target):
    block.add(f"T.copy({tiles.named(block, source)}, {tiles.named(block, target)})")
    target.wrote(source.read())


def copy(block):
    """A tile, or a part of one, to a new tile or over one of the pool."""
    source = tiles.pick(block) or matrix(block)
    if source.shape[0] > 3 and block.chance(0.25):
        half = source.shape[0] // 2
        source = source.part(0, block.rng.choice((0, half)), half)

    def suits(tile):
        apart = tile.contents is not source.contents
        return apart and tile.shape == source.shape and source.contents.size <= tile.room

    if block.chance(0.5) or (target := tiles.pick(block, suits)) is None:
        scope = block.rng.choice(("fragment", "shared", "global"))
        block.own_tiles.append(target := tiles.allocate(block, scope, source.shape, source.dtype))
    _copy(block, source, target)


def overwrite(block):
    """Fills all or some of a tile that has been used."""
    tile = tiles.pick(block, lambda tile: tile.scope != "global" and not tile.contents.unread)
    if tile is None:
        return
    if tile.scope == "shared" and tile.shape[0] > 3 and block.chance(0.4):
        tile = tile.part(0, block.rng.randint(0, 2), tile.shape[0] // 2)
    fills.fill(block, tile)


def atomic_tile(block):
    """Updates a tensor that all workgroups share from a whole tile, atomically."""
    if tile := tiles.pick(block, lambda tile: _is_local(tile) and size_of((), tile.dtype) == 4):
        block.add(f"T.atomic_add({block.draft.tensor('Sum', tile.shape, tile.dtype)}, {tile.name})")
        tile.read()

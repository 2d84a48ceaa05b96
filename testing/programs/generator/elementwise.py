"""`T.Parallel` loops with bodies of several statements."""

from dataclasses import replace
from math import prod

from . import fills, tiles
from .draft import Index, weighted
from .values import Lane, Value, arithmetic, domain, spread


def define(block, tile, source=None):
    """Writes all of a tile from the pool, and first of all from `source`."""
    header, coordinates = domain(block, tile.shape)
    lane = Lane(block, coordinates, arithmetic(block, tile.dtype), written=[tile], favourite=source)
    value = lane.fitted(lane.value(block.rng.choice((0, 1, 1, 2))), min(tile.room, 40))
    with block.nested(header) as body:
        body.add(f"{tile.at(*coordinates)} = {value}")
    tile.wrote(value.size)


def new_tile(block):
    source = tiles.pick(block)
    scope = weighted(block.rng, {"fragment": 3, "shared": 2, "global": 1})
    tile = tiles.allocate(block, scope, _shape_near(block, source), tiles.any_type(block))
    define(block, tile, source)
    block.own_tiles.append(tile)


def _shape_near(block, tile):
    if tile is None:
        return tiles.any_shape(block)
    *rows, columns = shape = tile.shape
    half = (*rows, max(columns // 2, 1))
    return weighted(block.rng, {shape[::-1]: 1, half: 2.5, shape[:1]: 1} | {shape: 10})


def parallel(block):
    source = tiles.pick(block)
    header, coordinates = domain(block, _shape_near(block, source))
    dtype = arithmetic(block, source.dtype if source else "float32")
    lane = Lane(block, coordinates, dtype, favourite=source)
    for _ in range(weighted(block.rng, {1: 3, 2: 2.5})):
        _claim(lane)
    with block.nested(header) as body:
        if block.chance(0.18):
            _skip(lane, body)
        for target in lane.own:
            for _ in range(weighted(block.rng, {0: 6, 1: 3, 2: 0.5})):
                weighted(block.rng, _EXTRAS)(lane, body)
            weighted(block.rng, _UPDATES)(lane, body, target)
            lane.stored = target if block.chance(0.5) else None


def _claim(lane):
    """Gives each iteration an element of its own, in a tile of the pool or in a new tensor."""
    block, axes = lane.block, list(lane.coordinates)
    if block.chance(0.12):
        axes.reverse()

    def has_space(tile):
        return (
            len(tile.shape) == len(axes)
            and all(at.reach <= extent for at, extent in zip(axes, tile.shape, strict=True))
            and all(tile.contents is not other.contents for other in lane.written)
        )

    found = list(filter(has_space, block.tiles))
    if found and block.chance(0.65):
        tile = block.rng.choice(found)
    else:
        tile = fills.fresh(block, "global", tuple(at.reach for at in axes), lane.dtype)
    subscripts = (spread(block, at, extent) for at, extent in zip(axes, tile.shape, strict=True))
    lane.written.append(tile)
    lane.own.append((tile, tile.at(*subscripts)))


def _assign(lane, body, target):
    tile, element = target
    value = lane.fitted(lane.value(lane.block.rng.choice((1, 1, 2))), tile.room)
    body.add(f"{element} = {value}")
    tile.wrote(value.size)


def _accumulate(lane, body, target):
    tile, element = target
    value = lane.fitted(lane.value(1), tile.room / body.runs)
    term = value if tile.dtype == lane.dtype else f'T.cast({value}, "{tile.dtype}")'
    body.add(f"{element} {lane.block.rng.choice('++-')}= {term}")
    tile.wrote(tile.contents.size + value.size * body.runs**0.5)


def _branch(lane, body, target):
    with body.nested(f"if {lane.condition()}") as inner:
        _assign(lane, inner, target)
    if body.chance(0.4):
        with body.nested("else") as inner:
            _accumulate(lane, inner, target)


def _inner_loop(lane, body, target):
    rng, iterations = body.rng, body.rng.randint(2, 4)
    counts = {iterations: 5, f"{lane.coordinates[0].term} % {iterations + 1}": 1, None: 1}
    count = weighted(rng, counts) or body.draft.scalar(iterations)
    kind = "unroll" if count == iterations and body.chance(0.2) else "serial"
    with body.nested(f"for r in T.{kind}({count})", iterations=iterations) as inner:
        inside = replace(lane, coordinates=[*lane.coordinates, Index("r", iterations)])
        if body.chance(0.2):
            _skip(inside, inner, rng.choice(("break", "continue")))
        _accumulate(inside, inner, target)


def _skip(lane, body, jump="continue"):
    with body.nested(f"if {lane.condition()}") as inner:
        inner.add(jump)


def _binding(lane, body):
    value, name = lane.value(1), body.draft.name("t")
    body.add(f"{name} = {value}")
    lane.locals.append(Value(name, value.size))


def _temporary(lane, body):
    first, second, name = lane.value(0), lane.value(0), body.draft.variable(lane.dtype, 0)
    body.add(f"{name} = {first}")
    with body.nested(f"if {lane.condition()}") as inner:
        inner.add(f"{name} += {second}")
    lane.locals.append(Value(name, first.size + second.size))


def _local_array(lane, body):
    """A temporary of two elements. TileLang lets no coordinate pick one."""
    first, second = lane.value(0), lane.value(0)
    name = body.draft.declare("l", "local", (2,), lane.dtype)
    body.add(f"{name}[0] = {first}", f"{name}[1] = {second}")
    step = body.early(lane.block.indices).term
    which = body.rng.choice((f"{name}[{step} % 2]", f"({name}[0] + {name}[1])"))
    lane.locals.append(Value(which, first.size + second.size))


def _atomic(lane, body):
    """Draws an atomic update of a tensor that all workgroups share."""
    rng = body.rng
    axes = rng.sample(lane.coordinates, rng.randint(1, len(lane.coordinates)))
    shape = [rng.choice((at.reach, at.reach, 4)) for at in axes]
    name = body.draft.tensor("Sum", shape, lane.dtype)
    element = f"{name}[{', '.join(map(str, lane.subscripts(shape)))}]"
    kind = weighted(rng, {"add": 4, "max": 1, "min": 1})
    body.add(f"T.atomic_{kind}({element}, {lane.fitted(lane.value(1), 300)})")


def _fetch(lane, body):
    """An atomic that no other iteration meets, and the value that it found."""
    tile = tiles.output(lane.block, tuple(at.reach for at in lane.coordinates), lane.dtype)
    value, name = lane.fitted(lane.value(0), 300), body.draft.name("t")
    body.add(f"{name} = T.atomic_add({tile.at(*lane.coordinates)}, {value}, return_prev=True)")
    lane.locals.append(Value(name, value.size * body.runs))


_UPDATES = {_assign: 6, _accumulate: 2, _branch: 1.5, _inner_loop: 2}
_EXTRAS = {_binding: 3, _temporary: 1.5, _local_array: 0.7, _atomic: 1.5, _fetch: 0.7, _skip: 0.7}


def _over_pool(block):
    """A loop over one of the tiles."""
    source = tiles.pick(block) or fills.fresh(block, "fragment", tiles.any_shape(block), "float32")
    header, coordinates = domain(block, source.shape)
    return header, Lane(block, coordinates, arithmetic(block, source.dtype), favourite=source)


def one_for_each_row(block):
    """Only one iteration of each row stores, as for a diagonal."""
    header, lane = _over_pool(block)
    row, column = lane.coordinates[0], lane.coordinates[-1]
    scope = weighted(block.rng, {"fragment": 3, "shared": 1})
    tile = tiles.pick(block, lambda tile: tile.shape == (row.reach,))
    tile = tile or fills.fresh(block, scope, (row.reach,), lane.dtype)
    lane.written.append(tile)
    which = block.rng.choice((row, f"{row.term} * 3 % {column.reach}", column.reach - 1))
    with block.nested(header) as body, body.nested(f"if {column} == {which}") as inner:
        _assign(lane, inner, (tile, tile.at(row)))


def atomics(block):
    """Draws atomic updates of global memory, or of a histogram in LDS."""
    header, lane = _over_pool(block)
    if block.chance(0.6):
        with block.nested(header) as body:
            _atomic(lane, body)
        return
    bins = fills.fresh(block, "shared", (block.rng.choice((4, 16)),), lane.dtype)
    lane.written.append(bins)
    place = f'T.cast({lane.value(0)}, "int32") % {bins.shape[0]}'
    with block.nested(header) as body:
        body.add(f"T.atomic_add({bins.at(place)}, {lane.fitted(lane.value(0), 8)})")
    bins.wrote(1000)


def compaction(block):
    """Iterations take numbers from a counter, and so fill a list in some order."""
    draft, (header, lane) = block.draft, _over_pool(block)
    length = prod(at.reach for at in lane.coordinates) * block.runs * draft.group.reach
    count, kept = draft.table([0]), draft.tensor("Kept", (length,), lane.dtype)
    draft.notes["UNORDERED"].append(kept)
    place, wanted = draft.name("t"), f"{lane.value(0)} > {block.rng.randint(-1, 1)}"
    with block.nested(header) as body, body.nested(f"if {wanted}") as inner:
        inner.add(f"{place} = T.atomic_add({count}[0], 1, return_prev=True)")
        inner.add(f"{kept}[{place}] = {lane.value(1)}")


def partial_sums(block):
    """Each thread adds up its own iterations, and then all add their sums."""
    draft, (header, lane) = block.draft, _over_pool(block)
    own, total = draft.variable(lane.dtype, 0), draft.tensor("Sum", (1,), lane.dtype)
    if block.runs > 1:
        block.add(f"{own} = 0")
    with block.nested(header) as body:
        body.add(f"{own} += {lane.fitted(lane.value(1), 100)}")
    block.add(f"T.atomic_add({total}[0], {own})")

"""Ways to bring global memory into a tile, and to take a tile out to where it is compared."""

from dataclasses import replace
from math import prod

from . import indices, tiles
from .draft import tupled, weighted
from .values import Lane, domain


def fresh(block, scope, shape, dtype):
    """A new tile of the pool, with all of its elements written."""
    if scope == "shared" and block.draft.setting.theme == "dynamic tiles" and block.chance(0.4):
        tile = tiles.of_dynamic_size(block, shape, dtype)
    else:
        tile = tiles.allocate(block, scope, shape, dtype)
    if scope != "global":
        fill(block, tile)
    block.own_tiles.append(tile)
    return tile


def constant(block, tile):
    value = weighted(block.rng, {0: 3, 1: 1, -2: 1})
    region = tiles.named(block, tile)
    block.add(f"T.fill({region}, {value})" if value else f"T.clear({region})")
    tile.wrote(2)


def fill(block, tile):
    divisible = tile.scope == "shared" and min(tile.shape) > 3
    ways = {copied: 14, by_elements: 5, constant: 0.5, _either: 0.5}
    ways[_parts] = (8 if block.draft.setting.theme == "slices" else 1.2) * divisible
    weighted(block.rng, ways | {as_served: 4})(block, tile)


def as_served(block, tile):
    """Fills a tile in one of the ways that kernels with a paged KV cache do."""
    viewed = tile.scope == "shared" and tile.is_whole and not tile.laid_out
    ways = {_gathered: 3, _whole_or_masked: 3, _through_view: 2 * viewed, _spread: 2}
    weighted(block.rng, ways)(block, tile)


def copied(block, tile):
    dtype = tile.dtype if block.chance(0.92) else tiles.any_type(block)
    source = tiles.window(block, tile.shape, dtype)
    origin = source.corner if tile.is_whole and block.chance(0.7) else tiles.named(block, source)
    block.add(f"T.copy({origin}, {tiles.named(block, tile)})")
    tile.wrote(2)


def by_elements(block, tile):
    """Fills a tile by a loop, which may transpose, gather rows through a table, scale and mask."""
    header, coordinates = domain(block, tile.shape, plain=block.chance(0.8))
    axes = coordinates[:: -1 if block.chance(0.35) else 1]
    source = tiles.window(block, tuple(at.reach for at in axes), tile.dtype)
    if block.chance(0.2):
        axes[0] = f"{_row_numbers(block, axes[0].reach)}[{axes[0]}]"
    value = source.at(*axes) + " * 2" * block.chance(0.1)
    if block.chance(0.7):
        mask = Lane(block, coordinates, "float32", written=[tile]).condition()
        value = f"T.if_then_else({mask}, {value}, {block.rng.choice((0, 0, 0, 1))})"
    with block.nested(header) as body:
        body.add(f"{tile.at(*coordinates)} = {value}")
    tile.wrote(3)


def _row_numbers(block, count):
    """A table, or a copy of a part of one. A few of its rows may be past the end."""
    rows = [block.rng.randrange(min(count + 4, 120)) for _ in range(count + 12)]
    if block.chance(0.5):
        return indices.table(block, rows[:count])
    staged = tiles.allocate(block, block.rng.choice(("shared", "fragment")), (count,), "int32")
    start = f"{block.early(block.indices).term} % 12"
    block.add(f"T.copy({block.draft.table(rows)}[{start} : {start} + {count}], {staged.name})")
    return staged.name


def _gathered(block, tile):
    """Each row may be converted, scaled or masked, and each column scaled by a line in LDS."""
    header, (first, *rest) = domain(block, tile.shape, plain=True)
    source = tiles.window(block, tile.shape, tile.dtype if block.chance(0.8) else "int8")
    row = f"{_row_numbers(block, first.reach)}[{first}]"
    value = f'T.cast({source.at(row, *rest)}, "{tile.dtype}")'
    match weighted(block.rng, {"plain": 3, "masked": 2, "rows": 1, "line": 1}):
        case "masked":
            value = f"T.if_then_else({row} % 4 != 1, {value}, {block.rng.choice((0, 0, 1))})"
        case "rows":
            value += f" * {tiles.window(block, tile.shape[:1], tile.dtype).at(row)}"
        case "line":
            copied(block, line := tiles.allocate(block, "shared", tile.shape[-1:], tile.dtype))
            value += f" * {line.at([first, *rest][-1])}"
    with block.nested(header) as body:
        body.add(f"{tile.at(first, *rest)} = {value}")
    tile.wrote(4)


def _spread(block, tile):
    """Each element of the source serves several columns, as packed weights and their scales do."""
    header, (*rows, column) = domain(block, tile.shape, plain=True)
    group = block.rng.choice((2, 4, 8, 32))
    source = tiles.window(block, (*tile.shape[:-1], -(-column.reach // group)), tile.dtype)
    value = source.at(*rows, f"{column.term} // {group}")
    if block.chance(0.5):
        value += f" * {tiles.window(block, tile.shape, tile.dtype).at(*rows, column)}"
    with block.nested(header) as body:
        body.add(f"{tile.at(*rows, column)} = {value}")
    tile.wrote(4)


def together(block, pair):
    """Fills two tiles of one shape in one loop, which may be the edge's side of a branch."""
    sources = [tiles.window(block, tile.shape, tile.dtype) for tile in pair]
    header, at = domain(block, pair[0].shape, plain=True)
    edge = block.rng.choice(at)
    mask = f"{edge} < {indices.scalar(block, block.rng.randrange(edge.reach))}"

    def masked(outer):
        with outer.nested(header) as body:
            with body.nested(f"if {mask}") as inside:
                inside.add(
                    *(f"{t.at(*at)} = {s.at(*at)}" for t, s in zip(pair, sources, strict=True))
                )
            with body.nested("else") as outside:
                outside.add(*(f"{tile.at(*at)} = 0" for tile in pair))

    if block.chance(0.6):
        with block.nested(f"if {indices.condition(block)}") as branch:
            branch.add(
                *(f"T.copy({s.region}, {t.region})" for t, s in zip(pair, sources, strict=True))
            )
        with block.nested("else") as branch:
            masked(branch)
    else:
        masked(block)
    for tile in pair:
        tile.wrote(2)


def _whole_or_masked(block, tile):
    source = tiles.window(block, tile.shape, tile.dtype)
    header, at = domain(block, tile.shape, plain=True)
    edge = block.rng.choice(at)
    mask = f"{edge} < {indices.scalar(block, block.rng.randrange(edge.reach))}"
    with block.nested(f"if {indices.condition(block)}") as branch:
        branch.add(f"T.copy({source.region}, {tile.region})")
    with block.nested("else") as branch:
        if first := block.chance(0.3):
            constant(branch, tile)
        with branch.nested(header) as body:
            if first:
                with body.nested(f"if {mask}") as some:
                    some.add(f"{tile.at(*at)} = {source.at(*at)}")
            else:
                body.add(f"{tile.at(*at)} = T.if_then_else({mask}, {source.at(*at)}, 0)")
    tile.wrote(2)


def _through_view(block, tile):
    """Fills a tile through a view of another shape or, for integers, of the unsigned type."""
    shape = block.rng.choice((tile.shape, (prod(tile.shape),), tile.shape[::-1]))
    dtype = "u" * tile.dtype.startswith("int") + tile.dtype
    view = replace(tile, name=block.draft.name("w"), shape=shape, dtype=dtype)
    block.add(f'{view.name} = T.view({tile.name}, {tupled(shape)}, "{dtype}")')
    block.add(f"T.copy({tiles.window(block, shape, tile.dtype).region}, {view.name})")
    tile.wrote(2)


def _parts(block, tile):
    axis = block.rng.randrange(len(tile.shape))
    extent = tile.shape[axis]
    cut = block.rng.choice((extent // 2, block.rng.randint(2, extent - 2)))
    if block.chance(0.4):
        constant(block, tile)
    else:
        weighted(block.rng, {copied: 3, constant: 1})(block, tile.part(axis, cut, extent - cut))
    copied(block, tile.part(axis, 0, cut))


def _either(block, tile):
    with block.nested(f"if {indices.condition(block)}") as branch:
        copied(branch, tile)
    with block.nested("else") as branch:
        weighted(block.rng, {by_elements: 2, constant: 1})(branch, tile)


def publish(block):
    """Stores the block's own tiles that nothing has read, and a few that something has."""
    for tile in block.own_tiles:
        again = not block.parent and block.chance(0.1)
        if tile.scope != "global" and (tile.contents.unread or again):
            store(block, tile)


def store(block, tile):
    """Stores a tile to an output. In a loop, each iteration leaves its own trace."""
    wide = "int32" if tile.dtype.startswith("int") else "float32"
    dtype = tile.dtype if block.chance(0.6) else wide
    tile.read()
    if block.runs > 1 and block.chance(0.5):
        header, coordinates = domain(block, tile.shape)
        target = tiles.output(block, tile.shape, wide)
        with block.nested(header) as body:
            body.add(f"{target.at(*coordinates)} += {tile.at(*coordinates)}")
    else:
        each = block.indices[0] if block.runs > 1 else None
        target = tiles.output(block, tile.shape, dtype, each)
        place = target.corner if tile.is_whole else tiles.named(block, target)
        block.add(f"T.copy({tiles.named(block, tile)}, {place})")

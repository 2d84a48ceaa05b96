"""Buffers of vector types. torch has none, so a tensor of them is a view of one of scalars."""

from math import prod

from . import fills, threads, tiles
from .draft import tupled, weighted
from .values import domain

_TYPES = {
    ("float32", 2): 4,
    ("float32", 4): 3,
    ("float16", 2): 2,
    ("float16", 4): 2,
    ("float16", 8): 1,
    ("bfloat16", 2): 1,
    ("int32", 2): 1,
    ("int32", 4): 1,
}


def statement(block):
    kinds = {_in_registers: 3, _in_lds: 2, _viewed_tile: 1.5, _in_tensors: 1.5}
    weighted(block.rng, kinds)(block, *weighted(block.rng, _TYPES))


def _tensor(block, stem, shape, scalar, width):
    """This workgroup's own box of a view of a new tensor."""
    draft, dtype = block.draft, f"{scalar}x{width}"
    sizes = (shape[0] * draft.group.reach, *shape[1:])
    whole, name = draft.tensor(stem, (*sizes[:-1], sizes[-1] * width), scalar), draft.name("w")
    draft.declarations.append(f'{name} = T.view({whole}, {tupled(sizes)}, "{dtype}")')
    origin = (f"{draft.group.term} * {shape[0]}", *[0] * (len(shape) - 1))
    return tiles.Tile(name, "global", dtype, shape, tiles.Contents(2), origin)


def _ranges(block, stem, scalar, width):
    """Each thread's own range of a new tensor of scalars."""
    count, group = block.draft.setting.threads * width, block.draft.group
    name = block.draft.tensor(stem, (count * group.reach,), scalar)
    return f"{name}[T.Ramp({group.term} * {count} + tx * {width}, 1, {width})]"


def _changed(block, value, other, scalar, width):
    constant = f"T.Broadcast(T.{scalar}({block.rng.randint(2, 3)}), {width})"
    return block.rng.choice((value, f"{value} + {other}", f"{value} * {constant} - {other}"))


def _in_registers(block, scalar, width):
    rng, count = block.rng, block.draft.setting.threads
    name, lane = (
        block.draft.declare("l", "local", (2,), f"{scalar}x{width}"),
        threads.own_lane(block),
    )

    def each_thread(stem):
        if block.chance(0.5):
            return _ranges(block, stem, scalar, width)
        return _tensor(block, stem, (count,), scalar, width).at("tx")

    own = f'T.cast({lane.fitted(lane.value(1), 8)}, "{scalar}")'
    block.add(f"{name}[0] = {each_thread('In')}", f"{name}[1] = T.Broadcast({own}, {width})")
    block.add(f"{name}[0] = {_changed(block, f'{name}[0]', f'{name}[1]', scalar, width)}")
    result = f"{name}[{rng.choice((0, 0, 'tx % 2'))}]"
    if block.chance(0.3):
        part = f'T.cast(T.Shuffle([{result}], [{rng.randrange(width)}]), "float32")'
        threads.report(block, lane, part)
    else:
        block.add(f"{each_thread('Out')} = {result}")


def _shape(block, width):
    rows, columns = tiles.any_shape(block)
    shape = (min(rows, 32), max(min(columns, 64) // width, 2))
    return shape if block.chance(0.6) else (prod(shape),)


def _mirrored(block, source, target, scalar, width):
    """Each element of the target is made from two of the source, so threads must exchange them."""
    header, at = domain(block, source.shape, plain=True)
    far = source.at(*(f"{each.reach - 1} - {each}" for each in at))
    with block.nested(header) as body:
        body.add(f"{target.at(*at)} = {_changed(block, far, source.at(*at), scalar, width)}")


def _in_lds(block, scalar, width):
    shape, dtype = _shape(block, width), f"{scalar}x{width}"
    name = block.draft.declare("s", "shared", shape, dtype)
    tile = tiles.Tile(name, "shared", dtype, shape, tiles.Contents())
    source = _tensor(block, "In", shape, scalar, width)
    if block.chance(0.5):
        block.add(f"T.copy({source.region}, {name})")
    else:
        _mirrored(block, source, tile, scalar, width)
    _mirrored(block, tile, _tensor(block, "Out", shape, scalar, width), scalar, width)


def _viewed_tile(block, scalar, width):
    """A tile of scalars in LDS is read, or written, a vector at a time."""
    *rows, columns = shape = _shape(block, width)
    draft, dtype, wide = block.draft, f"{scalar}x{width}", (*rows, columns * width)
    tile = tiles.Tile(
        draft.declare("s", "shared", wide, scalar), "shared", scalar, wide, tiles.Contents()
    )
    view = tiles.Tile(draft.name("w"), "shared", dtype, shape, tile.contents)
    draft.declarations.append(f'{view.name} = T.view({tile.name}, {tupled(shape)}, "{dtype}")')
    if block.chance(0.5):
        fills.copied(block, tile)
        _mirrored(block, view, _tensor(block, "Out", shape, scalar, width), scalar, width)
    else:
        _mirrored(block, _tensor(block, "In", shape, scalar, width), view, scalar, width)
        tile.wrote(8)
    block.own_tiles.append(tile)


def _in_tensors(block, scalar, width):
    shape = _shape(block, width)
    source, target = (_tensor(block, stem, shape, scalar, width) for stem in ("In", "Out"))
    _mirrored(block, source, target, scalar, width)

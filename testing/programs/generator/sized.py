"""Tiles in LDS whose size is an argument, or whose elements change size in a view."""

from dataclasses import replace

from . import fills, tiles
from .draft import size_of, tupled, weighted

_VIEWS = {
    ("int32", "int8"): 2,
    ("int32", "int16"): 2,
    ("int16", "int8"): 1,
    ("int8", "int32"): 1.5,
    ("int16", "int32"): 1,
    ("float16", "int16"): 1,
    ("float16", "int32"): 1,
}


def dynamic_tile(block):
    """It is filled and read whole, by loops of run-time length."""
    draft, shape = block.draft, tiles.any_shape(block, block.rng.randint(1, 2))
    dtype, sizes = block.rng.choice(("float32", "float16", "int32")), list(shape)
    axis = block.rng.randrange(len(shape))
    size = shape[axis] - block.rng.choice((0, 1, shape[axis] // 2))
    is_the_tensors = block.chance(0.5)
    sizes[axis] = draft.dynamic(size) if is_the_tensors else draft.scalar(size)
    source = draft.tensor("In", sizes if is_the_tensors else shape, dtype)
    name = draft.declare("s", "shared", sizes, dtype)
    at = "ij"[: len(shape)]
    header = f"for {', '.join(at)} in T.Parallel({', '.join(map(str, sizes))})"
    if is_the_tensors and block.chance(0.7):
        block.add(f"T.copy({source}, {name})")
    else:
        with block.nested(header) as body:
            body.add(f"{name}[{', '.join(at)}] = {source}[{', '.join(at)}] + 1")
    far = ", ".join(f"{extent} - 1 - {index}" for extent, index in zip(sizes, at, strict=True))
    target = tiles.output(block, shape, dtype)
    with block.nested(header) as body:
        body.add(f"{target.at(*at)} += {name}[{far}]")


def laid_out_view(block):
    """A tile with a layout is written in one type and read in another. Wider elements lie whole."""
    draft, (dtype, other) = block.draft, weighted(block.rng, _VIEWS)
    shape = rows, columns = min(tiles.any_shape(block)[0], 32), block.rng.choice((16, 32, 64))
    layouts = tiles.shared_layouts(block, rows, columns)
    if size_of((), other) > size_of((), dtype):
        layouts = [layout for layout in layouts if "[j, i]" not in layout]
    name = draft.declare("s", "shared", shape, dtype)
    tile = tiles.Tile(name, "shared", dtype, shape, tiles.Contents(), laid_out=True)
    seen = (rows, size_of((columns,), dtype) // size_of((), other))
    view = replace(tile, name=draft.name("w"), shape=seen, dtype=other)
    draft.lds_bytes += size_of((rows, 8), dtype)
    draft.declarations += [
        f"T.annotate_layout({{{name}: {block.rng.choice(layouts)}}})",
        f'{view.name} = T.view({name}, {tupled(seen)}, "{other}")',
    ]
    written, read = (tile, view) if "float" in dtype or block.chance(0.6) else (view, tile)
    weighted(block.rng, {fills.copied: 2, fills.by_elements: 1})(block, written)
    block.add(f"T.copy({read.name}, {tiles.output(block, read.shape, read.dtype).corner})")

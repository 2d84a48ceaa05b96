"""Boxes of elements in registers, LDS or global memory, and how new ones are made."""

from dataclasses import dataclass, replace

from ..program import END_ROWS
from . import indices
from .draft import Index, listed, size_of, tupled, weighted

_ROOM = {"int8": 12, "int16": 200, "bfloat16": 24, "float16": 100, "float32": 3000, "int32": 3000}
_ROOM |= {"float8_e4m3fn": 8, "float8_e4m3fnuz": 8, "float8_e5m2": 4, "float8_e5m2fnuz": 4}


@dataclass(eq=False)
class Contents:
    """What is known of a buffer, through whichever tile it is seen."""

    size: float = 0
    """About the largest magnitude in it."""
    unread: bool = False


@dataclass(frozen=True)
class Tile:
    name: str
    scope: str
    dtype: str
    shape: tuple
    contents: Contents
    origin: tuple = ()
    """Empty for a whole buffer."""
    buffer_index: str = ""
    """The subscript that picks it from the buffers of a multi-buffered tile."""
    laid_out: bool = False

    @property
    def room(self):
        """The size of values that leaves space for a few more additions."""
        return _ROOM[self.dtype]

    @property
    def is_whole(self):
        return not (self.origin or self.buffer_index)

    def at(self, *subscripts):
        origin = self.origin or [0] * len(self.shape)
        return self._subscripted(map(plus, origin, subscripts))

    @property
    def corner(self):
        return self.at(*[0] * len(self.shape))

    @property
    def region(self):
        if self.is_whole:
            return self.name
        ranges = zip(self.origin or [0] * len(self.shape), self.shape, strict=True)
        return self._subscripted(f"{start} : {plus(start, extent)}" for start, extent in ranges)

    def _subscripted(self, subscripts):
        leading = [self.buffer_index] if self.buffer_index else []
        return f"{self.name}[{listed([*leading, *subscripts])}]"

    def part(self, axis, start, extent):
        origin, shape = list(self.origin or [0] * len(self.shape)), list(self.shape)
        origin[axis], shape[axis] = plus(origin[axis], start), extent
        return replace(self, origin=tuple(origin), shape=tuple(shape))

    def read(self):
        """Notes that a statement reads it, and gives the size of its values."""
        self.contents.unread = False
        return self.contents.size

    def wrote(self, size):
        self.contents.size, self.contents.unread = max(size, self.contents.size), True


def plus(a, b):
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return " + ".join(str(term) for term in (a, b) if term != 0)


def any_shape(block, rank=2):
    extents = block.draft.setting.extents
    return tuple(block.rng.sample(extents, rank))


def gemm_sizes(block):
    setting = block.draft.setting
    m, n, k = setting.extents if setting.large else any_shape(block, 3)
    return m, n, setting.depth or k


def named(block, tile):
    """Its region or, now and then, a name that is given to that slice just ahead of its use."""
    often = block.draft.setting.theme == "slices"
    if tile.is_whole or min(tile.shape) < 2 or not block.chance(0.6 if often else 0.01):
        return tile.region
    name = block.draft.name("h")
    block.lines.append(f"{name} = {tile.region}")
    return name


def any_type(block):
    setting = block.draft.setting
    weights = {"float32": 4, "int32": 1.5, "float16": 1, "bfloat16": 0.3, "int8": 0.3}
    weights[setting.operand] = weights.get(setting.operand, 0) + 3
    return weighted(block.rng, weights)


def pick(block, suits=lambda tile: True):
    """A tile in the pool, or None. Those that nothing has read yet come first."""
    found = sorted(filter(suits, block.tiles), key=lambda tile: not tile.contents.unread)
    return block.early(found) if found else None


def allocate(block, scope, shape, dtype):
    """A tile with nothing in it, which is not in the pool yet."""
    draft = block.draft
    if scope == "global":
        return output(block, shape, dtype)
    if scope == "fragment" and (tile := _unnamed(block, shape, dtype)):
        return tile
    name = draft.declare(scope[0], scope, shape, dtype)
    layouts = shared_layouts if scope == "shared" else _fragment_layouts
    options = layouts(block, *shape) if len(shape) == 2 and block.chance(0.07) else None
    if options:
        draft.declarations.append(f"T.annotate_layout({{{name}: {block.rng.choice(options)}}})")
        draft.lds_bytes += size_of((shape[0], 8), dtype) * (scope == "shared")
    return Tile(name, scope, dtype, shape, Contents(), laid_out=bool(options))


def of_dynamic_size(block, shape, dtype):
    """The first rows, or all, of a tile in LDS whose number of rows is an argument."""
    rows = block.draft.scalar(shape[0] + block.rng.choice((0, 0, 1, 8)))
    name = block.draft.declare("s", "shared", (rows, *shape[1:]), dtype)
    return Tile(name, "shared", dtype, shape, Contents(), origin=(0,) * len(shape))


def _unnamed(block, shape, dtype):
    draft = block.draft
    for tile in draft.spare_fragments:
        if (tile.shape, tile.dtype) == (shape, dtype):
            draft.spare_fragments.remove(tile)
            return tile
    if not block.chance(0.12):
        return None
    name = draft.name("fs")
    draft.declarations.append(f'{name} = fragments(2, {tupled(shape)}, "{dtype}")')
    first, second = (Tile(f"{name}[{n}]", "fragment", dtype, shape, Contents()) for n in (0, 1))
    draft.spare_fragments.append(second)
    return first


def shared_layouts(block, rows, columns):
    maps = ["[j, i]", f"i * {columns + 8} + j", f"[i, (j + i * 8) % {columns}]"]
    if columns % 8 == 0:
        maps.append("[j // 8, i, j % 8]")
    return [f"T.Layout(({rows}, {columns}), lambda i, j: {place})" for place in maps]


def _fragment_layouts(block, rows, columns):
    """Runs of elements are dealt out to all threads or to each half of them, or with a skew."""
    threads = block.draft.setting.threads
    skewed = [skewed_layout(block, rows, columns)] if rows * columns % threads == 0 else []
    return skewed * block.everyone + [
        f"T.Fragment(({rows}, {columns}), forward_fn=lambda i, j{', copy' * (copies > 1)}: "
        f"({flat} // {run} % {holders}{f' + copy * {holders}' * (copies > 1)}, "
        f"{flat} // {run * holders} * {run} + {flat} % {run}), replicate={copies})"
        for flat in (f"(i * {columns} + j)", f"(j * {rows} + i)")
        for run, copies in ((1, 1), (4, 1), (2, 2))
        if block.everyone and rows * columns % (run * (holders := threads // copies)) == 0
    ]


def skewed_layout(block, rows, columns):
    """Each round of threads starts one further on, which no choice of digits describes."""
    flat, threads = f"(a * {columns} + b)", block.draft.setting.threads
    place = f"({flat} + {flat} // {threads}) % {threads}, {flat} // {threads}"
    return f"T.Fragment(({rows}, {columns}), forward_fn=lambda a, b: ({place}))"


def multi_buffered(block, shape, dtype):
    """One buffer of several, picked by an index. All are cleared in a block further out."""
    draft, buffers = block.draft, block.rng.choice((2, 2, 3))
    whole = allocate(block, "shared", (buffers, *shape), dtype)
    block.outer().add(f"T.clear({whole.name})")
    turn = indices.counter(block) if draft.chance(0.6) else block.early(block.indices)
    buffer_index = indices.bound(block, Index(f"{turn.term} % {buffers}", buffers))
    current = replace(whole, shape=shape, buffer_index=buffer_index.text)
    block.own_tiles.append(replace(current, buffer_index=f"({buffer_index} + 1) % {buffers}"))
    return current


def window(block, shape, dtype):
    """A box of a new tensor that is only read. It moves with some index, and may cross the edge."""
    rng = block.rng
    origin, sizes, needed = [0] * len(shape), list(shape), list(shape)
    for rank, axis in enumerate(rng.sample(range(len(shape)), len(shape))):
        if block.chance(0.3 if rank else 0.9):
            at = rng.choice(block.indices) if rank else indices.index(block)
            step = weighted(rng, {8: 1, 1: 1, 3: 0.3} | {shape[axis]: 10})
            origin[axis] = f"{at.term} * {step}" if step > 1 else at.text
            sizes[axis] += (at.reach - 1) * step
        needed[axis] = sizes[axis]
        if block.chance(0.6 if block.draft.setting.theme == "scopes" else 0.25):
            cut = rng.choice((8, 8, rng.randint(1, shape[axis]), shape[axis] + 8))
            sizes[axis] -= cut * (cut < sizes[axis])
    return _in_tensor(block, "In", shape, dtype, origin, sizes, needed)


def output(block, shape, dtype, each=None):
    """This workgroup's own box of a new tensor, or one for `each` value of an index."""
    group = block.draft.group
    origin, sizes = [0] * len(shape), list(shape)
    if group.reach > 1:
        axis = block.rng.randrange(len(shape)) if each is None else 0
        origin[axis], sizes[axis] = f"{group.term} * {shape[axis]}", shape[axis] * group.reach
    if each is not None:
        origin[-1] = plus(origin[-1], f"{each.term} * {sizes[-1]}")
        sizes[-1] *= each.reach
    needed = list(sizes)
    for axis, extent in enumerate(shape):
        if extent > 2 and block.chance(0.15):
            sizes[axis] -= block.rng.randint(1, extent // 2)
    return _in_tensor(block, "Out", shape, dtype, origin, sizes, needed)


def _in_tensor(block, stem, shape, dtype, origin, sizes, needed):
    """`needed` are the sizes with which the box would never cross the edge."""
    draft, row_bytes = block.draft, size_of(sizes[1:], dtype)
    if row_bytes >= 16 and sizes[0] <= END_ROWS and block.chance(0.02):
        skipped = block.rng.choice((1 << 31, 1 << 32, 5 << 30)) // row_bytes + 1
        origin[0] = plus(indices.scalar(block, skipped), origin[0])
        sizes[0] += skipped
    for axis, size in enumerate(sizes):
        ragged = size < needed[axis]
        if block.chance(0.8 if ragged and draft.setting.theme == "scopes" else 0.12):
            sizes[axis] = draft.dynamic(size)
            draft.falsehoods += [f"{sizes[axis]} >= {needed[axis]}"] * ragged
            draft.falsehoods += [f"{sizes[axis]} % {shape[axis]} == 0"] * (size % shape[axis] > 0)
    name = draft.tensor(stem, sizes, dtype)
    return Tile(name, "global", dtype, shape, Contents(size=2), tuple(origin))

"""Corners of the language that the compiler may refuse, but must not get wrong."""

from . import fills, threads, tiles
from .draft import size_of, weighted
from .values import domain


def statement(block):
    block.draft.notes["MAY_REFUSE"].append("kernel")
    kinds = {_copy_async: 2, _all_reduce: 2 * (len(block.draft.threads) == 1), _pointer: 2}
    kinds[_meeting_sides] = block.draft.setting.threads in (128, 256, 512)
    weighted(block.rng, kinds | {_loop_layout: 1, _owner_reads: 1, _gather: 1, _float4: 1})(block)


def _plain_tile(block, shape, dtype):
    name = block.draft.declare("s", "shared", shape, dtype)
    return tiles.Tile(name, "shared", dtype, shape, tiles.Contents())


def _copy_async(block):
    count, dtype = block.draft.setting.threads, block.rng.choice(("float16", "float32"))
    run = block.rng.choice((4, 8, 16, 16)) // size_of((), dtype)
    tile = _plain_tile(block, (count * run,), dtype)
    source = block.draft.tensor("In", tile.shape, dtype)
    pointers = (
        f'T.access_ptr({name}[tx * {run}], "{use}", {run})'
        for name, use in ((tile.name, "w"), (source, "r"))
    )
    block.add("T.sync_threads()", f"T.ptx_cp_async({', '.join(pointers)}, {run})")
    block.add("T.ptx_commit_group()", "T.ptx_wait_group(0)", "T.sync_threads()")
    threads.report(block, value=tile.at(f"{count * run - 1} - tx"))


def _all_reduce(block):
    lane = threads.own_lane(block)
    term, result = (block.draft.declare("l", "local", (1,), "float32") for _ in range(2))
    combined, neutral = block.rng.choice((("a + b", 0), ("T.max(a, b)", -1024)))
    reducer = f"T.comm_reducer(lambda a, b: {combined}, [T.float32({neutral})])"
    arguments = f'T.uint32(1), {term}[0], True, {result}[0], tx, dtype="handle"'
    block.add(f"{term}[0] = {lane.fitted(lane.value(1), 100)}")
    with block.nested(
        f'with T.attr({reducer}, "reduce_scope", T.reinterpret(T.uint64(0), "handle"))'
    ) as scope:
        scope.add(f"T.evaluate(T.tvm_thread_allreduce({arguments}))")
    threads.report(block, lane, f"{result}[0]")


def _pointer(block):
    """A row of a tile is read through a pointer that was given a name."""
    draft, (rows, columns) = block.draft, tiles.any_shape(block)
    tile, pointer, row = _plain_tile(block, (rows, columns), "float32"), *map(draft.name, "pw")
    fills.copied(block, tile)
    block.add(
        f"{pointer} = T.address_of({tile.at(block.rng.randrange(rows), 0)})",
        f'{row} = T.make_tensor_from_addr({pointer}, ({columns},), "float32")',
    )
    threads.report(block, value=f"{row}[tx % {columns}]")


def _whole_rounds(block):
    """A shape that gives all threads the same number of elements."""
    return block.draft.setting.threads // 8, block.rng.choice((24, 40))


def _layout(block, rows, columns):
    """Draws a fragment layout that no `Distribution` describes: its threads wrap within rows."""
    if block.chance(0.3):
        return tiles.skewed_layout(block, rows, columns)
    flat, count = f"(a * {columns} + b)", block.draft.setting.threads
    place = f"{flat} % {count}, {flat} // {count}"
    return f"T.Fragment(({rows}, {columns}), forward_fn=lambda a, b: ({place}))"


def _loop_layout(block):
    rows, columns = shape = _whole_rounds(block)
    source, target = tiles.window(block, shape, "float32"), tiles.output(block, shape, "float32")
    layout = _layout(block, rows, columns)
    with block.nested(f"for i, j in T.Parallel({rows}, {columns}, loop_layout={layout})") as body:
        body.add(f"{target.at('i', 'j')} += {source.at('i', 'j')}")


def _owner_reads(block):
    """A thread reads the element that its layout gives it."""
    draft, shape = block.draft, _whole_rounds(block)
    name = draft.declare("f", "fragment", shape, "float32")
    layout = _layout(block, *shape)
    draft.declarations.append(f"T.annotate_layout({{{name}: {layout}}})")
    block.add(f"T.copy({tiles.window(block, shape, 'float32').region}, {name})")
    with block.nested("if tx == 0") as inner:
        threads.report(inner, threads.own_lane(block), f"{name}[0, 0]")


def _meeting_sides(block):
    """Two groups of waves meet at a barrier of the user's, and the first needs more of them."""
    count, shape = block.draft.setting.threads, tiles.any_shape(block)
    with block.nested(f"if tx < {count // 2}", thread_group=range(count // 2)) as side:
        tile, target = _plain_tile(block, shape, "float32"), tiles.output(side, shape, "float32")
        fills.copied(side, tile)
        with side.nested(f"for i, j in T.Parallel{shape}") as body:
            body.add(f"{target.at('i', 'j')} = {tile.at(f'{shape[0] - 1} - i', 'j')}")
        side.add("T.sync_threads()")
    with block.nested("else", thread_group=range(count // 2, count)) as side:
        side.add("T.sync_threads()")


def _gather(block):
    """A tensor is indexed by a vector that is no range."""
    draft, count = block.draft, block.draft.setting.threads
    source = draft.tensor("In", (count,), "float32")
    target = draft.tensor("Out", (draft.group.reach, count * 2), "float32")
    places = f"T.Ramp(tx, 3, 2) % T.Broadcast({count}, 2)"
    block.add(f"{target}[{draft.group}, T.Ramp(tx * 2, 1, 2)] = {source}[{places}]")


def _float4(block):
    """Values pass through a fragment of `float4_e2m1fn`, and are computed with."""
    shape = _whole_rounds(block)
    name = block.draft.declare("f", "fragment", shape, "float4_e2m1fn")
    source, target = tiles.window(block, shape, "float32"), tiles.output(block, shape, "float32")
    header, (i, j) = domain(block, shape, plain=True)
    with block.nested(header) as body:
        body.add(f'{name}[i, j] = T.cast({source.at(i, j)}, "float4_e2m1fn")')
    with block.nested(header) as body:
        body.add(f'{target.at(i, j)} += T.cast(-{name}[i, j], "float32")')

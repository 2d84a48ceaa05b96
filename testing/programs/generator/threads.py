"""Statements that each thread runs for itself."""

from . import indices, tiles
from .draft import Index, weighted
from .values import Lane, Value, spread


def own_lane(block):
    thread = Index("tx", block.draft.setting.threads)
    shared = tiles.pick(block, lambda tile: tile.scope == "shared")
    return Lane(block, [thread], "float32", has_fragments=False, favourite=shared)


def condition(block):
    """Draws a condition that may diverge within a wave."""
    rng, thread_group = block.rng, block.thread_group
    edge = rng.choice((rng.choice(thread_group), thread_group[len(thread_group) // 2], 64))
    return rng.choice((f"tx < {edge}", f"tx >= {edge}", f"tx % {rng.randint(2, 4)} == 1"))


def report(block, lane=None, value=None):
    """Each thread adds a value to an element of its own."""
    lane = lane or own_lane(block)
    target = tiles.output(lane.block, (block.draft.setting.threads,), "float32")
    block.add(f"{target.at('tx')} += {value or lane.value(1)}")


def statement(block):
    weighted(block.rng, {report: 2, _guarded: 1, _poke: 3, _own_loop: 1, local_array: 1})(block)


def _guarded(block):
    with block.nested(f"if {condition(block)}") as inner:
        report(inner, own_lane(block))


def _poke(block):
    """Each of the first threads changes one element of a tile."""
    tile = tiles.pick(block, lambda tile: tile.scope != "fragment")
    if tile is None:
        return report(block)
    lane, axis = own_lane(block), block.rng.randrange(len(tile.shape))
    thread = Index("tx", min(tile.shape[axis], block.draft.setting.threads))
    subscripts = [f"tx * {block.rng.randint(0, 3)} % {extent}" for extent in tile.shape]
    subscripts[axis] = spread(block, thread, tile.shape[axis])
    lane.coordinates, lane.written = [thread], [tile]
    lane.own.append((tile, element := tile.at(*subscripts)))
    value = lane.fitted(lane.value(1), min(tile.room, 40))
    with block.nested(f"if tx < {thread.reach}") as inner:
        inner.add(f"{element} = {value}")
    tile.wrote(value.size)


def _own_loop(block):
    """Draws a loop whose trip count differs between threads."""
    lane, total = own_lane(block), block.draft.variable("float32", 1)
    with block.nested("for r in T.serial(tx % 4)", iterations=3) as inner:
        lane.coordinates.append(Index("r", 3))
        inner.add(f"{total} += {lane.value(1)}")
        if block.chance(0.4):
            with inner.nested(f"if {total} > 2") as leaving:
                leaving.add("break")
    lane.coordinates.pop()
    report(block, lane, Value(total, 0))


def local_array(block):
    """Each thread fills, changes and reads an array of its own, at run-time subscripts too."""
    rng, lane, count = block.rng, own_lane(block), block.rng.choice((1, 2, 3, 4, 8))
    dtype = weighted(rng, {"float32": 3, "int32": 1, block.draft.setting.operand: 2})
    name, home = block.draft.declare("l", "local", (count,), dtype), block.outer()
    match weighted(rng, {"cleared": 1, "copied": 2, "loop": 3}):
        case "cleared":
            home.add(f"T.clear({name})")
        case "copied":
            source = tiles.window(home, (block.draft.setting.threads * count,), dtype)
            home.add(f"T.copy({source.part(0, f'tx * {count}', count).region}, {name})")
        case "loop":
            source = tiles.window(home, (block.draft.setting.threads, count), dtype)
            kind = rng.choice(("serial", "unroll", *["vectorized"] * (count in (2, 4, 8))))
            with home.nested(f"for r in T.{kind}({count})") as body:
                body.add(f"{name}[r] = {source.at('tx', 'r')}")

    def element():
        moving = f"(tx + {block.early(block.indices)}) % {count}"
        return f"{name}[{rng.choice((rng.randrange(count), f'tx % {count}', moving))}]"

    sign = rng.choice(("=", "+=")) if dtype.endswith("32") else "="
    block.add(f"{element()} {sign} {lane.fitted(lane.value(1), 4)}")
    report(block, lane, f'T.cast({element()}, "float32") * 2 + T.cast({element()}, "float32")')


def some_continue(block):
    """To end a loop's body: some threads skip what little is left of it."""
    wanted = condition(block) + f" and {indices.condition(block)}" * block.chance(0.2)
    with block.nested(f"if {wanted}") as inner:
        inner.add("continue")
    report(block)

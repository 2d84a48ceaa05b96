"""Two arguments that are the same memory, wholly or in part."""

from itertools import permutations
from math import prod

from . import operations, tiles
from .draft import Index, size_of, weighted
from .values import Lane, domain

_LARGEST = 1 << 24


def settle(draft):
    """Makes two tensors of a finished program overlap, if it is meant to. Says whether it could."""
    if draft.setting.theme != "overlap":
        return True
    small = {name: tensor for name, tensor in draft.tensors.items() if prod(tensor[0]) < _LARGEST}
    pairs = {
        (a, b): 4 if a.startswith("In") != b.startswith("In") else 1
        for a, b in permutations(small, 2)
        if small[a][1] == small[b][1] and not any(name.startswith("Kept") for name in (a, b))
    }
    if not pairs:
        return False
    first, second = weighted(draft.rng, pairs)
    shape = small[first][0]
    row = prod(shape[1:])
    distance = draft.rng.choice((0, 0, 1, 8, row, row * (shape[0] // 2))) % prod(shape)
    _overlap(draft, first, second, distance)
    return True


def _overlap(draft, first, second, distance):
    """The call may be refused, unless both are only read or the kernel says that they overlap."""
    draft.notes["OVERLAP"] = first, second, distance
    if draft.chance(0.25):
        draft.declarations.append(f"T.annotate_restrict_buffers({first}, {second})")
    elif not (first.startswith("In") and second.startswith("In")):
        draft.notes["MAY_REFUSE"].append("call")


def _pair(block, sizes, shape, dtype, row, shift=0):
    """A box from some `row` on in each of two new tensors, the second `shift` rows further on."""
    boxes = []
    for stem, start in (("In", row), ("Out", tiles.plus(row, shift))):
        name = block.draft.tensor(stem, sizes, dtype)
        boxes.append(tiles.Tile(name, "global", dtype, shape, tiles.Contents(2), (start, 0)))
    return boxes


def recurrence(block):
    """Each iteration loads, through one argument, what the last one stored through the other."""
    draft, setting, iterations = block.draft, block.draft.setting, block.rng.randint(3, 4)
    (m, _, k), dtype = tiles.gemm_sizes(block), setting.operand
    step = Index(draft.name("k"), iterations)
    shift = block.rng.choice((0, m))
    row = f"({draft.group.term} * {iterations + 1} + {step}) * {m}"
    sizes = (draft.group.reach * (iterations + 1) * m, k)
    source, target = _pair(block, sizes, (m, k), dtype, row, shift)
    _overlap(draft, source.name, target.name, (m - shift) * k)

    a = tiles.allocate(block, "shared", (m, k), dtype)
    if multiplies := setting.multiplies and size_of((k, k), dtype) <= 16 << 10:
        b = tiles.allocate(block, "shared", (k, k), dtype)
        with block.nested(f"for i, j in T.Parallel({k}, {k})") as body:
            body.add(f"{b.at('i', 'j')} = T.if_then_else((i + 1) % {k} == j, -1, 0)")
    stages = block.rng.randint(2, 3)
    kind = weighted(
        block.rng, {f"Pipelined({iterations}, num_stages={stages})": 4, f"serial({iterations})": 1}
    )
    with block.nested(f"for {step} in T.{kind}", iterations=iterations) as body:
        body.add(f"T.copy({source.corner}, {a.name})")
        if multiplies:
            a = operations.multiply(body, a, b, (m, k, k), (False, False), streamed=False)
        body.add(f"T.copy({a.name}, {target.corner})")


def in_place(block):
    """A whole kernel that changes each element of a tensor, which is passed as its result too."""
    draft, rng, shape = block.draft, block.rng, tiles.any_shape(block)
    dtype = rng.choice(("float32", "float32", "float16", "bfloat16", "int32"))
    rows = shape[0] * draft.group.reach - rng.choice((0, rng.randrange(shape[0])))
    sizes = (draft.dynamic(rows) if block.chance(0.4) else rows, shape[1])
    source, target = _pair(block, sizes, shape, dtype, f"{draft.group.term} * {shape[0]}")
    draft.notes["OVERLAP"] = source.name, target.name, 0

    before, after = source, target
    if block.chance(0.5):
        before = tiles.allocate(block, rng.choice(("fragment", "shared")), shape, dtype)
        block.add(f"T.copy({source.corner}, {before.name})")
    if block.chance(0.5):
        after = tiles.allocate(block, "fragment", shape, dtype)
    header, at = domain(block, shape)
    lane = Lane(block, at, "int32" if dtype == "int32" else "float32")
    term = lane.fitted(lane.value(1), 20)
    with block.nested(header) as body:
        body.add(f'{after.at(*at)} = T.cast({before.at(*at)}, "{lane.dtype}") * 2 + {term}')
    if after is not target:
        block.add(f"T.copy({after.name}, {target.corner})")

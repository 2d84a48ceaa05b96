"""Loop bodies with more than a GEMM: those that the scheduler takes apart."""

from . import elementwise, fills, indices, operations, tiles
from .draft import weighted


def body(block):
    setting = block.draft.setting
    m, n, k = tiles.gemm_sizes(block)
    kinds = {_gated: 2, _scaled: 3, _chain: 2.5, _latent: 1.5, _unpacked: 2, _paired: 2}
    kinds[_in_slices] = 1.5 * (k % 2 == 0)
    weighted(block.rng, kinds)(block, m, n, k)
    if block.chance(0.25):
        with block.nested(f"if {indices.condition(block)}") as taken:
            elementwise.parallel(taken)
    if not setting.large and block.chance(0.4):
        extras = {elementwise.parallel: 3, operations.reduce: 2, operations.copy: 1}
        weighted(block.rng, extras | {operations.atomic_tile: 0.5})(block)


def _loaded(block, shape, scope="shared", dtype=None):
    tile = tiles.allocate(block, scope, shape, dtype or block.draft.setting.operand)
    weighted(block.rng, {fills.copied: 8, fills.by_elements: 1})(block, tile)
    block.own_tiles.append(tile)
    return tile


def _times(block, a, n, streamed):
    """Multiplies a tile by one that is loaded for it."""
    (m, k), flip = a.shape, block.chance(0.6)
    b = _loaded(block, (n, k) if flip else (k, n))
    return operations.multiply(block, a, b, (m, n, k), (False, flip), streamed)


def _gated(block, m, n, k):
    a = _loaded(block, (m, k))
    for _ in range(2):
        _times(block, a, max(n // 2, 1), streamed=True)


def _paired(block, m, n, k):
    """Two tiles that one statement fills."""
    a, shape = _loaded(block, (m, k)), (max(n // 2, 1), k)
    pair = [tiles.allocate(block, "shared", shape, a.dtype) for _ in range(2)]
    fills.together(block, pair)
    block.own_tiles += pair
    for b in pair:
        operations.multiply(block, a, b, (m, shape[0], k), (False, True), streamed=True)


def _in_slices(block, m, n, k):
    """An inner loop multiplies each half of K in turn."""
    a, b = _loaded(block, (m, k)), _loaded(block, (n, k))
    c = fills.fresh(block.outer(), "fragment", (m, n), block.draft.setting.accumulator)
    half, name = k // 2, block.draft.name("k")
    along = f"{name} * {half} : {name} * {half} + {half}"
    with block.nested(f"for {name} in T.serial(2)") as inner:
        inner.add(f"T.gemm({a.name}[:, {along}], {b.name}[:, {along}], {c.name}, transpose_B=True)")
    c.wrote(c.contents.size + a.read() * b.read() * (k * block.runs) ** 0.5)


def _scaled(block, m, n, k):
    part = _times(block, _loaded(block, (m, k)), n, streamed=False)
    total = fills.fresh(block.outer(), "fragment", part.shape, part.dtype)
    scope = block.rng.choice(("fragment", "shared", "global"))
    rows = tiles.window(block, (m,), part.dtype)
    rows = rows if scope == "global" else _loaded(block, (m,), scope, part.dtype)
    scale = rows.at("i") + f" * {tiles.window(block, (1,), part.dtype).corner}" * block.chance(0.5)
    with block.nested(f"for i, j in T.Parallel{part.shape}") as inner:
        inner.add(f"{total.at('i', 'j')} += {part.at('i', 'j')} * ({scale})")
    total.wrote(total.contents.size + part.read() * 4 * block.runs**0.5)


def _chain(block, m, n, k):
    scope, operand = block.rng.choice(("fragment", "shared")), block.draft.setting.operand
    queries = fills.fresh(block.outer(), scope, (m, k), operand)
    scores = _times(block, queries, n, streamed=False)
    operations.to_powers(block, scores)
    _times(block, operations.as_operand(block, scores), k, streamed=True)


def _latent(block, m, n, k):
    """A chain whose keys are its values too, so that one tile is read along both axes."""
    queries = fills.fresh(block.outer(), "fragment", (m, k), block.draft.setting.operand)
    keys = _loaded(block, (n, k))
    scores = operations.multiply(block, queries, keys, (m, n, k), (False, True), streamed=False)
    operations.to_powers(block, scores)
    weights = operations.as_operand(block, scores)
    operations.multiply(block, weights, keys, (m, k, n), (False, False), streamed=True)


def _unpacked(block, m, n, k):
    stored = _loaded(block, (m, k), block.rng.choice(("fragment", "shared")), "int8")
    _times(block, operations.as_operand(block, stored), n, streamed=True)

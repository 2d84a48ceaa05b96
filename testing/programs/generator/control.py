"""Loops and branches, and the choice of each next statement."""

from . import (
    constants,
    corners,
    elementwise,
    fills,
    fused,
    indices,
    operations,
    overlaps,
    scopes,
    sized,
    threads,
    tiles,
    totals,
    vectors,
)
from .draft import Block, Index, weighted

_WAVE = 64
_MOST_RUNS = 12
"""How often a statement may run in one workgroup, which is what the simulator's time goes on."""


def whole_kernel(draft):
    block, setting = Block(draft), draft.setting
    if draft.chance(0.35):  # The grid then fills the chip, so the plan weighs its occupancy.
        draft.notes["COMPUTE_UNITS"] = 1
    if setting.theme == "rows":
        return _by_rows(draft)
    block.own_indices.append(draft.group)
    if setting.theme == "in place":
        overlaps.in_place(block)
        return block
    if setting.theme == "recurrence":
        overlaps.recurrence(block)
    elif setting.large or (setting.multiplies and draft.chance(0.55)):
        loop(block, streams=True)
    elif setting.multiplies:
        weighted(draft.rng, {operations.gemm: 8, operations.softmax: 1})(block)
    else:
        scope = draft.rng.choice(("fragment", "shared"))
        fills.fresh(block, scope, tiles.any_shape(block), tiles.any_type(block))
    length = draft.statements + (2 if setting.large else draft.rng.randint(1, 5))
    while draft.statements < length and not (setting.large and draft.chance(0.4)):
        _statement(block)
    _theme(block)
    fills.publish(block)
    if setting.theme == "scopes":
        scopes.preamble(block)
    if setting.theme == "pictures":
        draft.notes["PASS_CONFIGS"] = {"tl.layout_visualization_enable": True}
    return block


def _by_rows(draft):
    """`threadIdx.y` picks the tiles, which are all fragments."""
    draft.split_into_rows(draft.rng.choice((2, 4)))
    setting, row = draft.setting, draft.threads[0]
    if row % _WAVE and _WAVE % row:
        draft.notes["MAY_REFUSE"].append("kernel")
    block, (m, n, k) = Block(draft, thread_group=range(row)), setting.extents
    block.own_indices.append(draft.group)
    a = fills.fresh(block, "fragment", (m, k), setting.operand)
    if setting.multiplies and row % _WAVE == 0:
        b = fills.fresh(block, "fragment", (n, k), setting.operand)
        operations.multiply(block, a, b, (m, n, k), (False, True), streamed=False)
    for _ in range(draft.rng.randint(1, 3)):
        weighted(draft.rng, {elementwise.parallel: 3, operations.reduce: 2})(block)
    fills.store(block, a)
    fills.publish(block)
    return block


def _theme(block):
    """The statement that the setting promises, unless the program has it already."""
    kinds = {
        "constants": constants.statement,
        "totals": totals.statement,
        "slices": _reduction,
        "locals": threads.local_array,
        "vectors": vectors.statement,
        "dynamic tiles": sized.dynamic_tile,
        "laid-out views": sized.laid_out_view,
        "corners": corners.statement,
    }
    draft = block.draft
    if draft.owes_theme and block.everyone and draft.setting.theme in kinds:
        draft.owes_theme = False
        kinds[draft.setting.theme](block)


def _statement(block):
    setting, depth = block.draft.setting, len(block.chain) - 1
    multiplies, nests = setting.multiplies and not setting.large, 0.4**depth * (depth < 3)
    kinds = {
        elementwise.parallel: 9,
        elementwise.new_tile: 2,
        elementwise.one_for_each_row: 1,
        elementwise.atomics: 0.8,
        elementwise.compaction: 0.8,
        elementwise.partial_sums: 0.7,
        operations.gemm: 3 * multiplies,
        operations.softmax: 0.3 * multiplies,
        _reduction: 4,
        operations.any_of: 0.2,
        operations.scan: 0.8,
        operations.view: 1.2,
        operations.copy: 1.5,
        operations.overwrite: 0.5 + block.in_loop,
        operations.atomic_tile: 0.5,
        threads.statement: 1.5,
        indices.counter: 0.7 * (block.in_loop and block.everyone),
        _jump: 3 * (block.in_loop and block.everyone),
        loop: 3 * nests * (block.runs * 2 <= _MOST_RUNS),
        _branch: 1.5 * nests,
        _attribute: (6 if setting.theme == "scopes" else 0.3) * nests,
        totals.statement: 0.4,
        _theme: 25 * (block.draft.owes_theme and setting.theme is not None),
        _some_waves: nests * (block.everyone and setting.threads > _WAVE),
    }
    weighted(block.rng, kinds)(block)


def _statements(block, count):
    for _ in range(count):
        _statement(block)
    fills.publish(block)


def _reduction(block):
    """Draws a reduction, most often with a loop over its replicated result."""
    operations.reduce(block)
    if block.chance(0.7):
        uses = {elementwise.parallel: 5, elementwise.compaction: 1.5, elementwise.atomics: 1}
        weighted(block.rng, uses | {elementwise.partial_sums: 0.5})(block)


def _jump(block):
    with block.nested(f"if {indices.condition(block)}") as inner:
        inner.add(block.rng.choice(("break", "continue")))


def _branch(block):
    with block.nested(f"if {indices.condition(block)}") as inner:
        _statements(inner, 1)
    if block.chance(0.35):
        with block.nested("else") as inner:
            _statements(inner, 1)


def _attribute(block):
    with block.nested(scopes.header(block)) as inner:
        if block.chance(0.6):
            scopes.guarded(inner)
        else:
            _statements(inner, 1)


def _some_waves(block):
    count = len(block.thread_group)
    edge = block.rng.randrange(_WAVE, count, _WAVE)
    sides = [(f"tx < {edge}", range(edge))]
    if count - edge >= _WAVE:
        sides.append((f"tx >= {edge}", range(edge, count)))
    condition, thread_group = block.rng.choice(sides)
    with block.nested(f"if {condition}", thread_group=thread_group) as inner:
        _statements(inner, block.rng.choice((1, 1, 2)))


def loop(block, streams=False):
    """Draws a loop. With `streams`, it or a loop inside it has a GEMM on tiles that it loads."""
    rng, setting = block.rng, block.draft.setting
    wraps = streams and block.runs == 1 and block.chance(0.15)
    lengths = {2: 2, 3: 3, 4: 3, 5: 2, 8: 0.7 * streams, 12: 0.5 * streams}
    iterations = 2 if wraps else weighted(rng, lengths)
    iterations = max(min(iterations, (5 if setting.large else _MOST_RUNS) // block.runs), 2)
    pipelined = 3 if wraps or not streams else 60 if setting.large else 18
    kinds = {_pipelined: pipelined, _serial: 2, _while: 0.8}
    kinds[_persistent] = (2 if wraps else 0.5) * (block.parent is None)
    header, variables, first = weighted(rng, kinds)(block, iterations)

    with block.nested(header, iterations=iterations) as body:
        body.add(*first)
        body.own_indices += variables
        if wraps:
            loop(body, streams=True)
            _statements(body, rng.randint(0, 1))
        elif streams and block.chance(0.15):
            with body.nested(f"if {indices.condition(body)}") as taken:
                _stream(taken)
            _statements(body, int(block.chance(0.3)))
        elif streams:
            _stream(body)
        else:
            _statements(body, rng.randint(1, 2))
        if block.everyone and block.chance(0.08):
            threads.some_continue(body)


def _stream(body):
    if body.draft.setting.theme == "totals" and body.chance(0.8):
        body.draft.owes_theme = False
        return totals.beside_gemm(body)
    if body.chance(0.5 if body.draft.setting.large else 0.25):
        return fused.body(body)
    if body.chance(0.85 if body.draft.setting.large else 0.4):
        return operations.plain_gemm(body)
    if body.chance(0.25):
        weighted(body.rng, {_jump: 2, indices.counter: 2, _statement: 1})(body)
    if body.chance(0.2) and not body.draft.setting.large:
        operations.softmax(body)
        return _statements(body, 0)
    operations.gemm(body, streamed=body.chance(0.6))
    _statements(body, weighted(body.rng, {0: 4, 1: 4, 2: 1}))


# Each kind of loop gives its header, its variables, and the statements that start its body.


def _pipelined(block, iterations):
    name, (bounds, reach) = block.draft.name("k"), indices.loop_bounds(block, iterations)
    stages = weighted(block.rng, {1: 1, 2: 4, 3: 3, 4: 2})
    return f"for {name} in T.Pipelined({bounds}, num_stages={stages})", [Index(name, reach)], []


def _serial(block, iterations):
    name = block.draft.name("k")
    if block.chance(0.25):
        end = block.draft.scalar(iterations * 2) if block.chance(0.5) else iterations * 2
        bounds, reach = block.rng.choice((f"0, {end}, 2", f"{end}, 0, -2")), iterations * 2 + 1
    else:
        bounds, reach = indices.loop_bounds(block, iterations)
    return f"for {name} in T.serial({bounds})", [Index(name, reach)], []


def _while(block, iterations):
    draft = block.draft
    count, name = draft.variable("int32", 0), draft.name("k")
    limits = (iterations, iterations, iterations, 0)
    limit = draft.scalar(block.rng.choice(limits)) if block.chance(0.6) else iterations
    if block.runs > 1:
        block.add(f"{count} = 0")
    first = [f"{name} = {count}", f"{count} += 1"]
    return f"while {count} < {limit}", [Index(name, iterations)], first


def _persistent(block, iterations):
    draft, group = block.draft, block.draft.group
    columns = block.rng.randint(1, 3)
    rows = max(iterations * group.reach // columns, 1)
    row, column = Index(draft.name("k"), rows), Index(draft.name("k"), columns)
    count = draft.scalar(rows) if block.chance(0.3) else rows
    work = f"T.Persistent([{count}, {columns}], {group.reach}, {group})"
    return f"for {row}, {column} in {work}", [column, row], []

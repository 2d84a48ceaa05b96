"""Integers and conditions on which all threads agree."""

from .draft import Index, weighted

_INTEGERS = {"int32": 6, "uint32": 2.5, "int64": 1.5, "uint8": 0.3, "int16": 0.3, "uint64": 0.2}


def table(block, entries):
    """Its name. A signed table may have -1 for an entry."""
    dtype = weighted(block.rng, _INTEGERS)
    if dtype.startswith("int") and block.chance(0.15):
        entries[block.rng.randrange(len(entries))] = -1
    return block.draft.table(entries, dtype)


def scalar(block, value):
    dtype = weighted(block.rng, {"int32": 8, "int64": 1, "uint32": value >= 0})
    return block.draft.scalar(value, dtype)


def index(block):
    """Most often the innermost loop's variable."""
    rng, base = block.rng, block.early(block.indices)
    forms = {"plain": 12, "table": 4, "reversed": 1, "shifted": 1, "wrapped": 1, "cast": 0.7}
    match weighted(rng, forms):
        case "table":
            reach = rng.randint(2, 6)
            name = table(block, [rng.randrange(reach) for _ in range(base.reach)])
            found = Index(f"{name}[{base}]", reach)
        case "reversed":
            found = Index(f"{block.draft.scalar(base.reach - 1)} - {base.term}", base.reach)
        case "shifted":
            shift = rng.randint(-1, 2)
            found = Index(f"{base} + {scalar(block, shift)}", base.reach + max(shift, 0))
        case "wrapped":
            found = Index(f"{base.term} % {(reach := rng.randint(2, 3))}", reach)
        case "cast":
            found = Index(f'T.cast({base}, "{rng.choice(("int64", "uint32"))}")', base.reach)
        case _:
            return base
    return bound(block, found) if block.chance(0.3) else found


def bound(block, value):
    """Gives an index a name, which keeps the value that it has now."""
    name = block.draft.name("x")
    block.add(f"{name} = {value}")
    return Index(name, value.reach)


def counter(block):
    """A variable that changes each time the block runs, as it was before or after the change."""
    name, step = block.draft.variable("int32", 0), block.rng.choice((1, 1, 2))
    value = Index(name, min(block.runs * step + 1, 12))
    if block.chance(0.6):
        value = bound(block, value)
    if block.chance(0.2):
        with block.nested(f"if {condition(block)}") as inner:
            inner.add(f"{name} += {step}")
    else:
        block.add(f"{name} += {step}")
    block.own_indices.append(value)
    return value


def condition(block):
    rng, value = block.rng, block.early(block.indices)
    limit = rng.randrange(value.reach)
    match weighted(rng, {"parity": 2, "constant": 2, "scalar": 3, "table": 2}):
        case "parity" if value.reach > 1:
            return f"{value.term} % 2 == {rng.randrange(2)}"
        case "constant" if value.reach > 1:
            return f"{value} {rng.choice(('==', '!=', '>', '<='))} {limit}"
        case "table":
            flags = [int(block.chance(0.6)) for _ in range(value.reach)]
            return f"{table(block, flags)}[{value}] > 0"
    return f"{value} {rng.choice(('<=', '>='))} {scalar(block, limit)}"


def loop_bounds(block, iterations):
    """Draws a loop's arguments, and its variable's reach. It may run fewer iterations, or none."""
    rng, draft = block.rng, block.draft
    start = rng.randint(0, 3)
    made = weighted(rng, {1: 0.7, 0: 1, -rng.randint(1, 3): 1.3} | {iterations: 6})
    forms = {"constant": 8, "range": 1, "count": 2, "ceiling": 1, "ends": 3, "table": 3, "outer": 1}
    match weighted(rng, forms | {"at most one": 0.7}):
        case "at most one":
            rest = draft.scalar(rng.choice((0, 16, 21)))
            return rng.choice((f"T.min({rest}, 1)", f"{rest} // 16, T.ceildiv({rest}, 16)")), 2
        case "range":
            return f"{start}, {start + iterations}", start + iterations
        case "count":
            return scalar(block, made), iterations
        case "ceiling":
            length = draft.scalar(max(made * 16 - rng.randrange(16), 0))
            return f"T.ceildiv({length}, 16)", iterations
        case "ends":
            first, end = draft.scalar(start + 2), draft.scalar(start + 2 + made)
            return f"{first}, {end}", start + 2 + iterations
        case "table":
            which, ends = rng.choice(block.indices), [rng.choice((0, start))]
            for _ in range(which.reach):
                steps = (made, 0 if which.reach > 1 else iterations, rng.randint(1, iterations))
                ends.append(max(ends[-1] + rng.choice(steps), 0) % 12)
            name = draft.table(ends, weighted(rng, {"int32": 5, "int64": 1}))
            which = bound(block, which) if which.text.startswith("v") else which
            return f"{name}[{which}], {name}[{which} + 1]", max(*ends, 1)
        case "outer":
            limit = bound(block, block.early(block.indices))
            forms = f"T.min({limit} + 1, {iterations})", f"{limit}, {iterations}"
            return rng.choice(forms), iterations
    return str(iterations), iterations

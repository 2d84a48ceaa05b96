"""Attribute scopes, and conditions that hold only inside their own statement."""

from . import indices, tiles
from .draft import Block


def header(block):
    return f'with T.attr(0, "note", {block.rng.randint(0, 2)})'


def guarded(block):
    """A branch that is most often not taken, on a fact that the other statements must not use."""
    draft = block.draft
    if draft.falsehoods and block.chance(0.85):
        fact = block.rng.choice(draft.falsehoods)
    else:
        fact = indices.condition(block)
    assumes = block.chance(0.25)
    with block.nested(f"if {draft.scalar(0)} > 0" if assumes else f"if {fact}") as inner:
        inner.add(*[f"T.assume({fact})"] * assumes)
        inner.add(f"T.fill({tiles.output(block, (2,), 'int32').region}, 3)")


def preamble(block):
    """Puts a guarded statement ahead of all others, where it looks most like a precondition."""
    first = Block(block.draft)
    first.own_indices.append(block.draft.group)
    if block.chance(0.8):
        with first.nested(header(block)) as inner:
            guarded(inner)
    else:
        guarded(first)
    block.draft.declarations[:0] = first.lines

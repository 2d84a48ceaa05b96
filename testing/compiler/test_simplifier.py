"""TVM's simplifier, as the compiler uses it, against plain arithmetic."""

import random

import numpy as np
import tilelang  # noqa: F401  It makes `tvm` importable.
from tvm import tirx

from tilelang_mfma.layout.tir import as_expr, evaluate
from tilelang_mfma.program.facts import Facts

X = tirx.Var("x", "int32")
STEPS = (
    lambda e, c: e // c,
    lambda e, c: e % c,
    lambda e, c: e * c,
    lambda e, c: e * -c,
    lambda e, c: e + c,
    lambda e, c: c - e,
)


def test_simplifying_keeps_the_value_of_signed_quotients_and_remainders():
    rng, facts, values = random.Random(0), Facts().with_loops([X], [256]), {X: np.arange(256)}
    for _ in range(2000):
        expression = X
        for step in rng.choices(STEPS, k=4):
            expression = step(expression, rng.choice([1, 2, 3, 4, 8, 16]))
        simple = as_expr(facts.simplify(expression))
        assert np.all(evaluate(simple, values) == evaluate(expression, values)), expression


def test_extending_facts_leaves_the_original_as_it_was():
    y = tirx.Var("y", "int32")
    outer = Facts([X % 2 == 0]).with_loops([X], [8])
    inner = outer.with_code(tirx.For(y, X, 4, tirx.ForKind.SERIAL, tirx.Evaluate(0)))
    assert inner.bounds(y) == (0, 10)
    assert not inner.unproved(X < 8, X % 2 == 0)
    assert outer.unproved(y <= 10)

"""Grids past HIP's limits, and strides past int32. Memory that is never touched is never taken."""

import functools

import pytest
import torch
from ops_kit import assert_near, dense, gradients, on
from test_as_torch_operators import CASES

from tilelang_mfma import ops
from tilelang_mfma.ops import launching
from tilelang_mfma.ops.kernels import grids
from tilelang_mfma.runtime import executable_of


def untouched(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def launches(operator, *inputs):
    kernel, arguments = launching.call_of(operator, inputs)
    return executable_of(kernel).launches(arguments), arguments[-1]


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


MANY = 70_000
LONG_GRIDS = {
    "rows": (ops.linear, lambda: (untouched(2**24 + 1, 16), untouched(16, 16))),
    "split K": (ops.linear, lambda: (untouched(262148, 7168), untouched(256, 7168))),
    "batch": (ops.attention, lambda: [untouched(MANY, 1, 2, 16)] * 3),
    "sequences": (
        functools.partial(ops.attention, cu_seqlens_q=torch.arange(MANY + 1)),
        lambda: [untouched(MANY, 1, 16)] * 3,
    ),
    "decoding": (
        functools.partial(ops.mla_decode, scale=1, value_size=16),
        lambda: (untouched(MANY, 1, 16), untouched(1, 8, 16), integers(MANY, 1), integers(MANY)),
    ),
    "value heads": (ops.chunk_kkt, lambda: (untouched(1, 1, 1, 16), untouched(1, 1, MANY))),
}


@on("gfx950")
@pytest.mark.parametrize(("operator", "inputs"), LONG_GRIDS.values(), ids=LONG_GRIDS)
def test_no_launch_is_too_long_for_hip(chip, operator, inputs):
    found, _ = launches(operator, *inputs())
    assert max(max(launch.grid[1:]) for launch in found) <= 65535


@pytest.mark.parametrize("name", ["linear", "attention", "paged_attention", "moe", "chunk_kkt"])
def test_pieces_give_the_whole_grids_result(name, monkeypatch):
    operator, inputs = CASES[name]
    given = inputs({"attention": 70, "chunk_kkt": 70, "moe": 17}.get(name, 5))
    if name == "linear":  # Several tiles of rows, and a split K.
        given = dense((40, 4096))[0], dense((8, 4096))[0]

    def results():
        return gradients(operator, given) if name == "attention" else [operator(*given)]

    expected, sizes = results(), []
    monkeypatch.setattr(grids, "MOST_ALONG_Y_OR_Z", 1)
    monkeypatch.setattr(grids, "MOST_THREADS_ALONG_X", 256)
    fresh = launching.compiled.__wrapped__

    def watched(*parameters):
        def call(*arguments):
            sizes.extend(launch.grid for launch in executable_of(kernel).launches(arguments))
            kernel(*arguments)

        kernel = fresh(*parameters)
        return call

    monkeypatch.setattr(launching, "compiled", watched)
    assert all(map(torch.equal, results(), expected))
    assert len(sizes) > 1 and set(sizes) == {(1, 1, 1)}


FAR = 2**31 + 64


def far(x, axis):
    """A copy with that stride along one axis, of two elements."""
    strides = [FAR if at == axis else step for at, step in enumerate(x.stride())]
    return untouched(FAR + x.numel()).as_strided(x.shape, strides).copy_(x)


def _moe(w):
    ids = torch.tensor([[0, 1], [1, 1]])
    return ops.moe(torch.ones(2, 16).bfloat16(), w, w, w, ids, torch.ones(2, 2))


def _paged(cache):
    q, table = torch.ones(1, 2, 16).bfloat16(), torch.tensor([[1, 0]])
    return ops.paged_attention(q, cache, cache.contiguous(), table, torch.tensor([4]))


def _mla(cache):
    q, indices = torch.ones(1, 2, 16).bfloat16(), torch.tensor([[3, 0]])
    return ops.mla_decode(q, cache, scale=1, indices=indices, value_size=8)


STRIDES = {
    "rows of a weight": (lambda w: ops.linear(torch.ones(3, 16).bfloat16(), w), (2, 16), 0),
    "its columns": (lambda w: ops.linear(torch.ones(3, 2).bfloat16(), w.T), (2, 16), 0),
    "experts": (_moe, (2, 16, 16), 0),
    "heads of a cache": (_paged, (2, 2, 2, 16), 2),
    "pages": (_mla, (2, 2, 16), 0),
    "tokens": (lambda x: ops.attention(x, x, x), (1, 2, 16), 1),
}


@pytest.mark.parametrize(("function", "shape", "axis"), STRIDES.values(), ids=STRIDES)
def test_a_stride_past_int32(function, shape, axis):
    x, _ = dense(shape)
    assert_near(function(far(x, axis)), function(x).double())


def test_a_sequence_of_over_int32_elements():
    k, beta = untouched(2, 2**17 + 16, 1, 2**14), untouched(2, 2**17 + 16, 1)
    (k[1, -16:, 0], wide), beta[1, -16:] = dense((16, 2**14)), 1
    (*_, last), a = launches(functools.partial(ops.chunk_kkt, chunk_size=16), k, beta)
    last.run(workgroups=[tuple(size - 1 for size in last.grid)], sanitize=False)
    assert_near(a[1, -16:, 0], (wide @ wide.T).tril(-1), 1000)

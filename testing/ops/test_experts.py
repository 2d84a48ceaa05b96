import functools

import pytest
import torch
from kernels import CHIPS
from ops_kit import assert_near, awq, dense, fp8, gptq, mxfp4, on

from tilelang_mfma import ops


def reference(x, gate, up, down, ids, shares):
    gated, raised = (torch.einsum("tk,enk->ten", x, w) for w in (gate, up))
    every = torch.einsum("tek,enk->ten", torch.nn.functional.silu(gated) * raised, down)
    chosen = ids[..., None] == torch.arange(len(gate))
    return torch.einsum("tce,tc,ten->tn", chosen.double(), shares.double(), every)


@on(*CHIPS[1:])
@pytest.mark.parametrize(
    ("make", "tokens", "experts", "inner", "outer"),
    [
        (dense, 7, 5, 70, 200),
        (dense, 170, 2, 72, 136),
        (awq, 9, 3, 128, 256),
        (functools.partial(gptq, act_order=True), 3, 2, 72, 136),
        (fp8, 40, 3, 130, 140),
        (mxfp4, 1, 6, 96, 160),
    ],
)
def test_moe(chip, make, tokens, experts, inner, outer):
    shapes = (experts, inner, outer), (experts, inner, outer), (experts, outer, inner)
    weights, matrices = zip(*map(make, shapes), strict=True)
    ids, shares = torch.randint(-1, experts, (tokens, 2)), torch.rand(tokens, 2)
    ids[0, 0], x = experts - 1, torch.randn(tokens, outer).bfloat16()
    expected = reference(x.double(), *matrices, ids, shares)
    assert_near(ops.moe(x, *weights, ids, shares), expected, 3)


def test_gate_and_up_may_be_halves_of_one_tensor():
    (fused, wide), (down, wide_down) = (
        dense((3, 64, 40), torch.half),
        dense((3, 40, 32), torch.half),
    )
    x, shares = torch.randn(2, 3, 40).half(), torch.rand(2, 3, 1).half()
    ids = torch.tensor([0, 2, 2, 1 << 32, 3, 0]).view(2, 3, 1)
    flat = x.double().flatten(0, 1), *wide.chunk(2, 1), wide_down, ids.view(6, 1), shares.view(6, 1)
    result = ops.moe(x, *fused.chunk(2, 1), down, ids, shares)
    assert_near(result, reference(*flat).view(2, 3, 40), 3)


@pytest.mark.parametrize(("tokens", "top_k"), [(0, 2), (3, 0)])
def test_empty_sizes(tokens, top_k):
    x, w, shares = dense((tokens, 8))[0], dense((2, 8, 8))[0], torch.ones(tokens, top_k)
    assert torch.equal(ops.moe(x, w, w, w, shares.long(), shares), torch.zeros_like(x))


def test_a_wrong_weight_is_named():
    x, w, shares = dense((1, 8))[0], dense((2, 16, 8))[0], torch.ones(1, 1)
    with pytest.raises(
        ValueError, match=r"down has shape \(2, 16, 8\): pass \(2, out_features, 16"
    ):
        ops.moe(x, w, w, w, shares.long(), shares)

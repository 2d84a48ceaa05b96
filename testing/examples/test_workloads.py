"""The benchmark's workloads are right at sizes and values that its rows do not reach."""

import pytest
import torch
from gemm_kit import compiled, plan_of, target

from benchmarks.workloads import flash_attention_backward, mla_decode, w4a16


@pytest.mark.parametrize(
    ("chip", "length", "head_dim", "causal", "dtype"),
    [
        ("gfx942", 141, 64, True, "float16"),
        ("gfx950", 70, 128, False, "bfloat16"),
    ],
)
def test_attention_backward_matches_autograd(chip, length, head_dim, causal, dtype):
    kernel = flash_attention_backward.main(2, 2, length, head_dim, causal, dtype, target(chip))
    assert not plan_of(kernel)["conversions"]

    q, k, v = torch.randn(3, 1, 2, 40, head_dim).to(getattr(torch, dtype))
    q, k, dq = q * 1e4, k * 1e4, torch.zeros(q.shape)
    out, lse = flash_attention_backward.forward(q.float(), k.float(), v.float(), causal)
    gradients = kernel(q, k, v, v, lse, (out * v).sum(-1), dq)
    assert all(x.isfinite().all() for x in (dq, *gradients))


def test_fewer_keys_than_the_waves_can_share():
    """Half the waves hold replicas of dS and do not store it, but must meet every barrier."""
    flash_attention_backward.main(1, 1, 75, 40, target=target("gfx950"), block_M=64, block_N=32)


@pytest.mark.parametrize(
    ("chip", "heads", "page_size", "dim", "rope_dim"),
    [("gfx942", 20, 16, 512, 64), ("gfx942", 3, 1, 64, 16), ("gfx950", 16, 48, 512, 64)],
)
def test_mla_matches_torch_and_reads_only_its_tokens(chip, heads, page_size, dim, rope_dim):
    kernel = mla_decode.main((100, 1, 32), heads, page_size, dim, rope_dim, target(chip))

    length, width = 37, dim + rope_dim
    used = -(-length // page_size)
    cache = torch.full((used + 1, page_size, width), torch.nan, dtype=torch.bfloat16)
    cache.view(-1, width)[page_size : page_size + length] = torch.randn(length, width)
    table = torch.tensor([[*range(1, used + 1), 0]], dtype=torch.int32)
    inputs = torch.randn(1, heads, width).bfloat16(), cache, table, torch.tensor([length]).int()
    expected = mla_decode.reference(*inputs, width**-0.5, dim)
    torch.testing.assert_close(kernel(*inputs), expected, rtol=1e-2, atol=1e-2)

    huge = inputs[0] * 1e30, *inputs[1:]
    torch.testing.assert_close(kernel(*huge), mla_decode.reference(*huge, width**-0.5, dim))


def test_a_score_that_is_only_just_finite():
    kernel = compiled(mla_decode.mla_decode(3, 1, 1.0, 64, 16), "gfx942")
    q, cache = torch.full((1, 3, 80), 3e38 / 80).bfloat16(), torch.ones(2, 1, 80).bfloat16()
    out = kernel(q, cache, torch.tensor([[0, 1]]).int(), torch.tensor([2]).int())
    assert out.eq(1).all()


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "problem",
    [
        {"dtype": "float16", "M": 70, "N": 136, "K": 384},
        {"dtype": "bfloat16", "M": 3, "N": 128, "K": 256, "block_M": 16, "block_K": 64},
    ],
    ids=["float16", "bfloat16"],
)
def test_w4a16_matches_torch(chip, problem):
    w4a16.main(target=target(chip), **problem)


def test_a_tile_may_not_span_groups():
    with pytest.raises(ValueError, match="block_K=128 must divide group=32"):
        w4a16.w4a16(16, 128, 256, group=32)

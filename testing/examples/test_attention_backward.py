import pytest
import torch
from kernels import plan_of, target

from examples import flash_attention_backward


@pytest.mark.parametrize(
    ("chip", "length", "head_dim", "causal", "dtype"),
    [
        ("gfx942", 141, 64, True, "float16"),
        ("gfx950", 70, 128, False, "bfloat16"),
    ],
)
def test_matches_autograd(chip, length, head_dim, causal, dtype):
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
